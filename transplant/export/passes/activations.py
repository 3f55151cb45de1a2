"""Fuses activations that TensorFlow computes with several operators into one Gelu or HardSwish node.

The patterns are not written out as graphs. Each known decomposition is traced once into a template, and the inference
graph is compared with the templates. The pass runs before `folding.py`, which would move the patterns' constants into
neighbouring weights.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.ir.passes import Pass, Replacement, Rewriter
from transplant.export.ir.tracing import OperatorTracer, trace
from transplant.export.passes.simplify import SIMPLIFY
from transplant.layers.kernels.elementwise import gelu_tanh

ACTIVATIONS = Pass("activations", "x * Relu6(x + 3) / 6 -> HardSwish(x)")


class _ActivationPattern(NamedTuple):
    """A fused operator with its attributes, and one way in which TensorFlow code computes it."""

    op: str
    attrs: dict[str, object]
    decomposition: Callable[[tf.Tensor], tf.Tensor]


_PATTERNS = [
    _ActivationPattern("Gelu", {"approximate": False}, tf.nn.gelu),
    _ActivationPattern("Gelu", {"approximate": False}, keras.activations.gelu),
    _ActivationPattern("Gelu", {"approximate": False}, lambda x: 0.5 * x * (1 + tf.math.erf(x / math.sqrt(2)))),
    _ActivationPattern("Gelu", {"approximate": True}, lambda x: tf.nn.gelu(x, approximate=True)),
    _ActivationPattern("Gelu", {"approximate": True}, gelu_tanh),
    _ActivationPattern("HardSwish", {}, keras.activations.hard_silu),
    _ActivationPattern("HardSwish", {}, lambda x: x * tf.nn.relu6(x + 3) / 6),
    _ActivationPattern("HardSwish", {}, lambda x: x * (tf.nn.relu6(x + 3) / 6)),
]


@functools.cache
def _templates() -> list[OpValue]:
    """Traces each pattern on a placeholder, and returns its result.

    The templates are simplified as the inference graph has been, so that both use the same operators and operand order.
    """
    with OperatorTracer().as_default():
        x = OpValue("float32", (None,))
        graph = InferenceGraph([x], [trace(pattern.decomposition, x) for pattern in _PATTERNS])
        Rewriter().run_to_fixed_point(graph, [SIMPLIFY])
    return graph.outputs


@ACTIVATIONS.on("Mul", "RealDiv")
def fuse_activation(node: OpNode) -> Replacement:
    """Replaces the last operator of a known decomposition by the fused activation.

    The operators and constants must equal the template's, and every use of the template's placeholder must be the same
    value. So `x * Relu6(y + 3) / 6` does not match.

    Example:
        x * Relu6(x + 3) / 6  ->  HardSwish(x)
    """
    if node.output.dtype != "float32":
        return None
    for pattern, template in zip(_PATTERNS, _templates(), strict=True):
        arguments: set[OpValue] = set()
        if _matches(template, node.output, arguments) and len(arguments) == 1:
            return node.becomes(pattern.op, list(arguments), **pattern.attrs)
    return None


def _matches(template: OpValue, value: OpValue, arguments: set[OpValue]) -> bool:
    """Returns whether `value` is computed by the same tree of operators and constants as `template`.

    Each value that stands where the template has its placeholder is added to `arguments`.
    """
    if template.is_constant:
        return value.is_constant and np.array_equal(template.array, value.array)
    if template.node is None:
        arguments.add(value)
        return True
    return template.op == value.op and all(
        _matches(template_input, value_input, arguments)
        for template_input, value_input in zip(template.node.inputs, value.node.inputs, strict=True)
    )
