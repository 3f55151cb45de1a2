"""Keeps infinities, NaNs and the largest numbers right where a builtin's fast kernel gives them up.

Every form runs in XNNPACK, and is left out where the operand's bounds show that the builtin alone is right.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue
from transplant.export.ir.passes import Pass, Replacement, RewriteRule
from transplant.export.ir.tracing import call_op, tensor_of, trace, value_of
from transplant.layers.kernels.table import Tensor

EXTREMES = Pass("extremes", "Rsqrt(x) -> 1 / Sqrt(x), where x may be 0")
Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)
SMALLEST = float(np.finfo("float32").tiny)  # the kernels read less than this as zero
LARGE = 2.0**64  # XNNPACK's roots are wrong from 2**126, and its logarithm from 2**127.5
LARGEST_EXPONENT = 88.0  # its exponential overflows at 88.38, and the true one at 88.72


def _product(x: Bounds, y: Bounds) -> Bounds:
    corners = [a * b if a and b else 0.0 for a in x for b in y]
    return min(corners), max(corners)


def _size(x: Bounds) -> Bounds:
    return max(x[0], -x[1], 0.0), max(-x[0], x[1])


BOUNDS: dict[str, Callable[..., Bounds]] = {
    **dict.fromkeys(("Reshape", "Squeeze", "ExpandDims", "Transpose", "Mean", "Max", "Min"), lambda x, *_: x),
    **dict.fromkeys(("AvgPool", "MaxPool"), lambda x: x),
    "Pad": lambda x, amounts: (min(x[0], 0.0), max(x[1], 0.0)),
    **dict.fromkeys(("Sigmoid", "Softmax"), lambda x: (0.0, 1.0)),
    **dict.fromkeys(("Sin", "Cos", "Tanh"), lambda x: (-1.0, 1.0)),
    "Abs": _size,
    "Square": lambda x: _product(_size(x), _size(x)),
    "Sqrt": lambda x: (math.sqrt(max(x[0], 0.0)), math.sqrt(max(x[1], 0.0))),
    "Neg": lambda x: (-x[1], -x[0]),
    "Exp": lambda x: (0.0, math.exp(x[1]) if x[1] <= LARGEST_EXPONENT else math.inf),
    "Relu": lambda x: (max(x[0], 0.0), max(x[1], 0.0)),
    "Relu6": lambda x: (0.0, 6.0),
    "Sum": lambda x, axes: (0.0 if x[0] >= 0 else -math.inf, math.inf),
    "AddV2": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "Sub": lambda x, y: (x[0] - y[1], x[1] - y[0]),
    "Mul": _product,
    "ClipByValue": lambda x, low, high: (max(min(x[0], high[0]), low[0]), max(min(x[1], high[1]), low[1])),
    "Maximum": lambda x, y: (max(x[0], y[0]), max(x[1], y[1])),
    "Minimum": lambda x, y: (min(x[0], y[0]), min(x[1], y[1])),
}


def bounds(value: OpValue, depth: int = 8) -> Bounds:
    """What the value cannot leave, unless it is NaN, as far as the last few operators show."""
    if value.is_constant:
        return (float(value.array.min()), float(value.array.max())) if value.array.size else UNBOUNDED
    if value.op == "Cast" and "int" in (source := value.node.inputs[0].dtype):
        return float(np.iinfo(source).min), float(np.iinfo(source).max)
    if value.op not in BOUNDS or not depth:
        activation = value.node.attrs.get("activation") if value.node else None
        return BOUNDS[activation](UNBOUNDED) if activation else UNBOUNDED
    node = value.node
    is_square = node.op == "Mul" and node.inputs[0] is node.inputs[1]
    op, inputs = ("Square", node.inputs[:1]) if is_square else (node.op, node.inputs)
    found = BOUNDS[op](*(bounds(x, depth - 1) for x in inputs))
    found = BOUNDS[node.attrs["activation"]](found) if "activation" in node.attrs else found
    return found if found[0] <= found[1] else UNBOUNDED


def _guards(*ops: str) -> Callable[[RewriteRule], RewriteRule]:
    """Registers a rule for float32 operators, other than those that `_bare` has made."""

    def register(rule: RewriteRule) -> RewriteRule:
        @functools.wraps(rule)
        def once(node: OpNode) -> Replacement:
            return rule(node) if node.output.dtype == "float32" and "is_guarded" not in node.attrs else None

        return EXTREMES.on(*ops)(once)

    return register


def _bare(op: str, *operands: Tensor) -> Tensor:
    result = value_of(call_op(op, operands, {})[0])
    return tensor_of(result.node.but(is_guarded=True) if result.node else result)


def _with_nans_of(result: Tensor, *operands: Tensor) -> Tensor:
    """ReLU6 keeps a NaN and makes all else finite, so what is subtracted is NaN or zero."""
    return result - functools.reduce(tf.add, map(tf.nn.relu6, operands)) * 0.0


def _excess(x: Tensor) -> Tensor:
    """A divisor that is exactly 1 for ordinary numbers, and 4 for the largest."""
    return tf.minimum(tf.maximum(x * (1 / LARGE), 1.0), 4.0)


@_guards("Rsqrt")
def reciprocal_root_of_zero(node: OpNode) -> Replacement:
    """XNNPACK gives NaN for it. A norm's epsilon rules it out."""
    return None if bounds(node.inputs[0])[0] >= SMALLEST else trace(lambda x: 1 / tf.sqrt(x), *node.inputs)


@_guards("Sqrt")
def root_of_the_largest(node: OpNode) -> Replacement:
    def scaled(x: Tensor) -> Tensor:
        excess = _excess(x)
        return _bare("Sqrt", x / tf.square(excess)) * excess

    return None if bounds(node.inputs[0])[1] <= LARGE else trace(scaled, *node.inputs)


@_guards("Log")
def logarithm(node: OpNode) -> Replacement:
    """XNNPACK's is wrong for the largest numbers, and reads a NaN as one of them. Bounds never rule out a NaN."""

    def scaled(x: Tensor) -> Tensor:
        excess = _excess(x)
        infinite = tf.nn.relu(x / excess - 2.0**127)  # some processors' kernel gives a finite logarithm of that
        return _bare("Log", x / excess) + _bare("Log", excess) + infinite

    is_moderate = bounds(node.inputs[0])[1] <= LARGE
    return trace(lambda x: _with_nans_of(_bare("Log", x), x) if is_moderate else scaled(x), *node.inputs)


@_guards("Exp")
def exponential(node: OpNode) -> Replacement:
    """XNNPACK's overflows early, and is 0 for NaN."""
    is_moderate = bounds(node.inputs[0])[1] <= LARGEST_EXPONENT

    def guarded(x: Tensor) -> Tensor:
        return _with_nans_of(_bare("Exp", x) if is_moderate else tf.square(_bare("Exp", x * 0.5)), x)

    return trace(guarded, *node.inputs)


@_guards("Maximum", "Minimum")
def nan_wins(node: OpNode) -> Replacement:
    """Against one fixed number, XNNPACK runs a clamp, which keeps a NaN. Between tensors it may pick the other."""
    if node.inputs[1].is_constant and not node.inputs[1].rank:
        return None
    return trace(lambda x, y: _with_nans_of(_bare(node.op, x, y), x, y), *node.inputs)


@_guards("Pow")
def power_that_overflows(node: OpNode) -> Replacement:
    """For a single whole exponent, the kernel takes a short cut that stops at the largest finite number."""
    exponent = node.inputs[1]
    if exponent.is_constant and exponent.array.size == 1:
        count = exponent.array.item()
        if count < 1 or not count.is_integer():
            return None
        if not exponent.rank:
            return trace(lambda x: _by_squaring(x, int(count)), node.inputs[0])
    if exponent.shape is None or any(size not in (1, None) for size in exponent.shape):
        return None
    return trace(lambda x, y: _bare("Pow", x, tf.broadcast_to(y, tf.shape(x + y))), *node.inputs)


def _by_squaring(x: Tensor, count: int) -> Tensor:
    if count == 1:
        return x
    even = tf.square(_by_squaring(x, count // 2))
    return even * x if count % 2 else even
