"""Activations that TensorFlow spells as several operators. They are found by comparison with each spelling's trace."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.ir.passes import Pass, Replacement, Rewriting
from transplant.export.ir.tracing import OperatorTracer, trace
from transplant.export.passes.simplify import SIMPLIFY
from transplant.layers.kernels.elementwise import gelu_tanh

SPELLINGS: list[tuple[str, dict[str, Any], Callable[[Any], Any]]] = [
    ("Gelu", {"approximate": False}, tf.nn.gelu),
    ("Gelu", {"approximate": False}, keras.activations.gelu),
    ("Gelu", {"approximate": False}, lambda x: 0.5 * x * (1 + tf.math.erf(x / math.sqrt(2)))),
    ("Gelu", {"approximate": True}, lambda x: tf.nn.gelu(x, approximate=True)),
    ("Gelu", {"approximate": True}, gelu_tanh),
    ("HardSwish", {}, keras.activations.hard_silu),
    ("HardSwish", {}, lambda x: x * tf.nn.relu6(x + 3) / 6),
    ("HardSwish", {}, lambda x: x * (tf.nn.relu6(x + 3) / 6)),
]


ACTIVATIONS = Pass("activations", "x * Relu6(x + 3) / 6 -> HardSwish(x)")


@functools.cache
def _templates() -> list[OpValue]:
    with OperatorTracer().as_default():
        graph = InferenceGraph([x := OpValue("float32", (None,))], [trace(spelling, x) for _, _, spelling in SPELLINGS])
        Rewriting().settle(graph, [SIMPLIFY])
    return graph.outputs


@ACTIVATIONS.on("Mul", "RealDiv")
def known_spelling(node: OpNode) -> Replacement:
    for (op, attrs, _), template in zip(SPELLINGS, _templates(), strict=True):
        arguments: set[OpValue] = set()
        if node.output.dtype == "float32" and _matches(template, node.output, arguments) and len(arguments) == 1:
            return node.becomes(op, list(arguments), **attrs)
    return None


def _matches(template: OpValue, value: OpValue, arguments: set[OpValue]) -> bool:
    if template.is_constant:
        return value.is_constant and np.array_equal(template.array, value.array)
    if template.node is None:
        arguments.add(value)
        return True
    return template.op == value.op and all(
        _matches(wanted, found, arguments)
        for wanted, found in zip(template.node.inputs, value.node.inputs, strict=True)
    )
