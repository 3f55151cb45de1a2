"""Neither target computes in int64."""

import numpy as np
import tensorflow as tf

from transplant.errors import UnsupportedError
from transplant.export.ir.graph import InferenceGraph, constant
from transplant.export.ir.passes import Pass
from transplant.export.lite.builtin_ops import BUILTINS

_LIMITS = np.iinfo("int32")


def _narrow(graph: InferenceGraph) -> None:
    for node in graph.nodes():
        bounds = {index % len(node.inputs) for index in BUILTINS[node.op].indices} if node.op in BUILTINS else set()
        for place, x in enumerate(node.inputs):
            if x.is_constant and x.dtype == "int64":
                clipped = x.array.clip(_LIMITS.min, _LIMITS.max)
                if place not in bounds and node.op not in ("Maximum", "Minimum") and (clipped != x.array).any():
                    raise UnsupportedError(
                        f"'{node.layer}' computes with integers beyond 32 bits, and this target has none."
                    )
                node.inputs[place] = constant(clipped, "int32")
        node.attrs = {name: tf.int32 if attr is tf.int64 else attr for name, attr in node.attrs.items()}
        for y in (y for y in node.outputs if y.dtype == "int64"):
            y.dtype, y.stand_in = "int32", None
        for body in node.bodies:
            _narrow(body)
    for x in (x for x in graph.inputs if x.dtype == "int64"):
        x.dtype, x.stand_in = "int32", None


NARROW = Pass("narrow", "AddV2(x in int64, 1) -> AddV2(x in int32, 1)", _narrow)
