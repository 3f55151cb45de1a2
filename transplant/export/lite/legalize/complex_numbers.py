"""Complex tensors as their real and imaginary parts, and Fourier transforms as products with their matrices.

Each rule ends in a `Complex` operator, which the next rule takes apart again. None is left if the outputs are real.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from transplant._support.trees import as_list
from transplant.export.ir.graph import OpNode, OpValue, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import call_op, trace

COMPLEX = Pass("complex", "Mul(z, w) -> four Mul of real and imaginary parts")
LONGEST = 4096  # the matrices of a longer transform would outweigh most models

# Operators that treat both parts alike.
PARTWISE = (
    *("AddV2", "Sub", "Neg", "Sum", "Mean", "SelectV2", "ZerosLike", "Reshape", "Squeeze", "ExpandDims", "Transpose"),
    *("Slice", "StridedSlice", "GatherV2", "GatherNd", "ConcatV2", "Pack", "Unpack", "Split", "SplitV", "Pad", "PadV2"),
    *("ReverseV2", "Roll", "Tile", "BroadcastTo", "Fill"),
)
PRODUCTS = ("Mul", "MatMul", "BatchMatMulV2", "Einsum")
FORMULAS: dict[str, Callable[..., Any]] = {
    "Real": lambda a, b: a,
    "Imag": lambda a, b: b,
    "ComplexAbs": lambda a, b: tf.sqrt(a * a + b * b),
    "Angle": lambda a, b: tf.atan2(b, a),
    "Conj": lambda a, b: tf.complex(a, -b),
    "Square": lambda a, b: tf.complex(a * a - b * b, 2 * a * b),
    "Exp": lambda a, b: tf.complex(tf.exp(a) * tf.cos(b), tf.exp(a) * tf.sin(b)),
    "RealDiv": lambda a, b, c, d: tf.complex((a * c + b * d) / (c * c + d * d), (b * c - a * d) / (c * c + d * d)),
}


def _parts(value: OpValue) -> list[OpValue] | None:
    if value.dtype != "complex64":
        return None
    if value.is_constant:
        return [constant(value.array.real.copy()), constant(value.array.imag.copy())]
    if value.op != "Complex":
        return None
    real, imaginary = value.node.inputs
    if value.node.attrs.get("is_broadcast") or (real.is_static and real.shape == imaginary.shape):
        return [real, imaginary]
    shape = trace(lambda *pair: tf.broadcast_dynamic_shape(*map(tf.shape, pair)), real, imaginary)
    return [trace(tf.broadcast_to, part, shape) for part in (real, imaginary)]


def _joined(real: OpValue, imaginary: OpValue) -> OpValue:
    """For parts of one shape."""
    joined = trace(tf.complex, real, imaginary)
    return joined.node.but(is_broadcast=True) if joined.node else joined


@COMPLEX.on(*PARTWISE, *PRODUCTS, *FORMULAS, "Shape")
def by_parts(node: OpNode) -> Replacement:
    found = {x: _parts(x) for x in node.inputs if x.dtype == "complex64"}
    parts = {x: pair for x, pair in found.items() if pair}
    if not found or len(parts) < len(found) or node.attrs.get("adj_x") or node.attrs.get("adj_y"):
        return None

    def real_op(*inputs: OpValue) -> list[OpValue]:
        return as_list(trace(lambda *tensors: call_op(node.op, tensors, node.attrs), *inputs))

    if node.op in FORMULAS:
        return trace(FORMULAS[node.op], *(part for x in node.inputs for part in parts[x]))
    if node.op in PRODUCTS and len(node.inputs) == 2:
        (a, b), (c, d) = (parts[x] for x in node.inputs)
        real = trace(tf.subtract, *real_op(a, c), *real_op(b, d))
        return _joined(real, trace(tf.add, *real_op(a, d), *real_op(b, c)))
    reals, imaginaries = (real_op(*(parts[x][side] if x in parts else x for x in node.inputs)) for side in (0, 1))
    return reals if node.op == "Shape" else [_joined(*pair) for pair in zip(reals, imaginaries, strict=True)]


@COMPLEX.on("Pow")
def whole_power(node: OpNode) -> Replacement:
    x, exponent = node.inputs
    if x.dtype != "complex64" or not exponent.is_constant or exponent.rank or exponent.array not in range(2, 9):
        return None
    return trace(lambda x: functools.reduce(tf.multiply, [x] * int(exponent.array.real)), x)


@COMPLEX.on("Cast")
def real_as_complex(node: OpNode) -> Replacement:
    (x,) = node.inputs
    if x.dtype != "float32" or node.output.dtype != "complex64":
        return None
    return _joined(x, trace(tf.zeros_like, x))


@COMPLEX.on("FFT", "IFFT", "RFFT", "IRFFT")
def fourier_transform(node: OpNode) -> Replacement:
    x, *length = node.inputs
    parts = [x] if x.dtype == "float32" else _parts(x)
    if not parts or not x.rank or not x.shape[-1] or not all(value.is_constant for value in length):
        return None
    size = length[0].array.item() if length else x.shape[-1]
    if size > LONGEST:
        return None
    transform = getattr(np.fft, node.op.lower())
    # The transform is linear over the reals, so each part's matrix is the transform of its unit vectors.
    matrices = [transform(np.eye(x.shape[-1]) * unit, size) for unit in (1, 1j)[: len(parts)]]

    def side(take: Callable[[tf.Tensor], tf.Tensor]) -> OpValue:
        def product(part: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
            return tf.matmul(part, matrix) if x.rank > 1 else tf.matmul(part[None], matrix)[0]

        terms = [trace(product, part, constant(take(m), "float32")) for part, m in zip(parts, matrices, strict=True)]
        return trace(tf.add_n, terms)

    return side(np.real) if node.op == "IRFFT" else _joined(side(np.real), side(np.imag))
