"""Computes complex tensors as their real and imaginary parts, and Fourier transforms as matrix products.

Each rule takes operands that come from a `Complex(real, imaginary)` node, and ends in such a node, which the next rule
takes apart again. So the Complex nodes move towards the outputs, and none is left if the outputs are real. Where a
complex tensor enters or leaves a graph, `COMPLEX_PORTS` reads its bytes as pairs of floats.
"""

import functools
from collections.abc import Callable
from typing import cast

import numpy as np
import tensorflow as tf

from transplant._support.trees import as_list
from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import call_op, trace, tracer
from transplant.export.lite.legalize import fourier
from transplant.layers.kernels.table import dim

COMPLEX = Pass("complex", "Mul(z, w) -> four Mul of real and imaginary parts")
MAX_STORED_TRANSFORM_LENGTH = 4096  # The matrices of a longer transform would be larger than most models.

PART_DTYPES = {"complex64": "float32", "complex128": "float64"}

# Operators that treat both parts alike.
PARTWISE = (
    *("AddV2", "Sub", "Neg", "Sum", "Mean", "SelectV2", "ZerosLike", "Reshape", "Squeeze", "ExpandDims", "Transpose"),
    *("Slice", "StridedSlice", "GatherV2", "GatherNd", "ConcatV2", "Pack", "Unpack", "Split", "SplitV", "Pad", "PadV2"),
    *("ReverseV2", "Roll", "Tile", "BroadcastTo", "Fill", "UnsortedSegmentSum", "Cumsum"),
)
PRODUCTS = ("Mul", "MatMul", "BatchMatMulV2", "Einsum")


def _square_root(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Emits the principal root of a + bi. The smaller part comes from a division, which avoids a cancellation."""
    larger = tf.sqrt((tf.sqrt(a * a + b * b) + tf.abs(a)) / 2)
    smaller = tf.abs(b) / tf.where(larger > 0, 2 * larger, 1.0)
    sign = tf.cast(1 / b < 0, b.dtype) * -2 + 1  # This tells -0 from 0.
    return tf.complex(tf.where(a < 0, smaller, larger), tf.where(a < 0, larger, smaller) * sign)


# In these, the first operand is a + bi and the second is c + di.
DECOMPOSITIONS: dict[str, Callable[..., tf.Tensor]] = {
    "Real": lambda a, b: a,
    "Imag": lambda a, b: b,
    "ComplexAbs": lambda a, b: tf.sqrt(a * a + b * b),
    "Angle": lambda a, b: tf.atan2(b, a),
    "Conj": lambda a, b: tf.complex(a, -b),
    "Square": lambda a, b: tf.complex(a * a - b * b, 2 * a * b),
    "Reciprocal": lambda a, b: tf.complex(a / (a * a + b * b), -b / (a * a + b * b)),
    "Sqrt": _square_root,
    "Log": lambda a, b: tf.complex(tf.math.log(a * a + b * b) / 2, tf.atan2(b, a)),
    "Equal": lambda a, b, c, d: tf.equal(a, c) & tf.equal(b, d),
    "NotEqual": lambda a, b, c, d: tf.not_equal(a, c) | tf.not_equal(b, d),
    "Exp": lambda a, b: tf.complex(tf.exp(a) * tf.cos(b), tf.exp(a) * tf.sin(b)),
    "RealDiv": lambda a, b, c, d: tf.complex((a * c + b * d) / (c * c + d * d), (b * c - a * d) / (c * c + d * d)),
}


def _split_complex(value: OpValue) -> list[OpValue] | None:
    """Returns the real and imaginary parts of a complex value, both with the value's full shape.

    Returns None unless the value is a constant or comes from a Complex node.
    """
    if value.dtype not in PART_DTYPES:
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


def _make_complex(real: OpValue, imaginary: OpValue) -> OpValue:
    """Joins two parts of one shape. The node is marked, so that `_split_complex` need not broadcast them."""
    joined = trace(tf.complex, real, imaginary)
    return joined.node.output_with(is_broadcast=True) if joined.node else joined


def _split_at_ports(graph: InferenceGraph) -> None:
    """Gives parts to each complex64 input, and packs the parts of each such output, in the graph and in its bodies.

    The operands and results of a branch or a loop count too. No builtin joins two parts, but a complex64 number has the
    bytes of two float32 numbers, so BITCAST converts in both directions.

    Example:
        return z * z  ->  p = Bitcast(z); w = Complex(p[..., 0], p[..., 1]) ** 2; return Bitcast(Pack(Real(w), Imag(w)))
    """

    def unpacked(z: OpValue) -> OpValue:
        pairs = trace(tf.bitcast, z, tf.float32)
        return _make_complex(*as_list(trace(lambda pairs: [pairs[..., 0], pairs[..., 1]], pairs)))

    def packed(z: OpValue) -> OpValue:
        if z.dtype != "complex64" or z.is_constant or z in split:
            return z
        return trace(lambda z: tf.bitcast(tf.stack([tf.math.real(z), tf.math.imag(z)], -1), tf.complex64), z)

    nodes = graph.nodes()
    split = {z: unpacked(z) for z in graph.inputs if z.dtype == "complex64"}
    for node in nodes:
        tracer().layer = node.layer
        node.inputs = [packed(x) if node.bodies else split.get(x, x) for x in node.inputs]
        if node.bodies:
            split |= {z: unpacked(z) for z in node.outputs if z.dtype == "complex64"}
        for body in node.bodies:
            _split_at_ports(body)
    graph.outputs = [packed(y) for y in graph.outputs]


COMPLEX_PORTS = Pass("complex-ports", "return Complex(a, b) -> return Bitcast(Pack(a, b))", _split_at_ports)


@COMPLEX.on(*PARTWISE, *PRODUCTS, *DECOMPOSITIONS, "Shape")
def compute_by_parts(node: OpNode) -> Replacement:
    """Computes an operator on complex tensors with real operators on their parts.

    It applies once the parts of all complex operands are known. An operator that is linear or only moves elements runs
    on each part. A product is multiplied out. Any other has an entry in DECOMPOSITIONS.

    Example:
        Transpose(Complex(a, b))           ->  Complex(Transpose(a), Transpose(b))
        Mul(Complex(a, b), Complex(c, d))  ->  Complex(a * c - b * d, a * d + b * c)
        ComplexAbs(Complex(a, b))          ->  Sqrt(a * a + b * b)
    """
    parts: dict[OpValue, list[OpValue]] = {}
    for x in node.inputs:
        if x.dtype in PART_DTYPES:
            pair = _split_complex(x)
            if pair is None:
                return None
            parts[x] = pair
    if not parts:
        return None

    def real_op(*inputs: OpValue) -> list[OpValue]:
        return as_list(trace(lambda *tensors: call_op(node.op, tensors, node.attrs), *inputs))

    if node.op in DECOMPOSITIONS:
        return trace(DECOMPOSITIONS[node.op], *(part for x in node.inputs for part in parts[x]))
    if node.op in PRODUCTS and len(node.inputs) == 2:
        (a, b), (c, d) = (parts[x] for x in node.inputs)
        # An adjoint is also conjugated. On the real parts, the same attribute only transposes.
        b = trace(tf.negative, b) if node.attrs.get("adj_x") else b
        d = trace(tf.negative, d) if node.attrs.get("adj_y") else d
        real = trace(tf.subtract, *real_op(a, c), *real_op(b, d))
        imaginary = trace(tf.add, *real_op(a, d), *real_op(b, c))
        return _make_complex(real, imaginary)
    reals = real_op(*(parts[x][0] if x in parts else x for x in node.inputs))
    if node.op == "Shape":
        return reals
    imaginaries = real_op(*(parts[x][1] if x in parts else x for x in node.inputs))
    return [_make_complex(*pair) for pair in zip(reals, imaginaries, strict=True)]


@COMPLEX.on("Pow")
def complex_power_as_product(node: OpNode) -> Replacement:
    """Replaces a complex power with a constant whole exponent from 2 to 8 by products, which can be split into parts.

    Example:
        Pow(z, 3)  ->  z * z * z
    """
    x, exponent = node.inputs
    if x.dtype not in PART_DTYPES or not exponent.is_constant or exponent.rank or exponent.array not in range(2, 9):
        return None
    return trace(lambda x: functools.reduce(tf.multiply, [x] * int(exponent.array.real)), x)


@COMPLEX.on("Cast")
def cast_as_complex_node(node: OpNode) -> Replacement:
    """Replaces a cast to or from a complex dtype by casts of the parts. A cast to a real dtype keeps the real part.

    Example:
        Cast(x, complex64)  ->  Complex(x, zeros)
    """
    (x,) = node.inputs
    parts = _split_complex(x)
    if node.output.dtype not in PART_DTYPES:
        return trace(tf.cast, parts[0], node.output.dtype) if parts and "float" in node.output.dtype else None
    if x.dtype in PART_DTYPES and not parts:
        return None
    real, *imaginary = (trace(tf.cast, part, PART_DTYPES[node.output.dtype]) for part in parts or [x])
    return _make_complex(real, imaginary[0] if imaginary else trace(tf.zeros_like, real))


def _fixed_signal_length(transform: OpNode) -> int | None:
    """Returns the length of the signal that a Fourier transform reads or gives, or None if it is dynamic."""
    x, *length = transform.inputs
    if not length:
        return cast(int | None, x.shape[-1])
    return int(length[0].array.item()) if length[0].is_constant else None


@COMPLEX.on("FFT", "IFFT", "RFFT", "IRFFT")
def fourier_transform_as_matmul(node: OpNode) -> Replacement:
    """Replaces a 1-D Fourier transform by matrix products. For a fixed, moderate length the matrices are constants.

    The transform is linear over the real numbers. So the matrix for each part of the input is NumPy's transform of that
    part's unit vectors, which also covers the scaling, padding and truncation. `fourier.py` handles the other lengths.

    Example:
        RFFT(x)  ->  Complex(x @ cosines, x @ -sines)
    """
    x, *length = node.inputs  # Only RFFT and IRFFT have a length input.
    parts = [x] if node.op == "RFFT" else _split_complex(x)
    if not parts or not x.rank or parts[0].dtype != "float32":
        return None
    size = _fixed_signal_length(node)
    if not size or not x.shape[-1] or size > MAX_STORED_TRANSFORM_LENGTH:

        def compute(parts: list[tf.Tensor], length: list[tf.Tensor]) -> list[tf.Tensor]:
            return fourier.transform(node.op, parts, size or (length[0][0] if length else dim(parts[0], -1)))

        results = as_list(trace(compute, parts, length))
        return results if node.op == "IRFFT" else _make_complex(*results)
    transform = getattr(np.fft, node.op.lower())
    matrices = [transform(np.eye(x.shape[-1]) * unit, size) for unit in (1, 1j)[: len(parts)]]

    def multiply(part: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
        return tf.matmul(part, matrix) if x.rank > 1 else tf.matmul(part[None], matrix)[0]

    def result_part(take: Callable[[np.ndarray], np.ndarray]) -> OpValue:
        """Emits the real or the imaginary part of the result. `take` is `np.real` or `np.imag`."""
        pairs = zip(parts, matrices, strict=True)
        return trace(tf.add_n, [trace(multiply, part, constant(take(matrix), "float32")) for part, matrix in pairs])

    if node.op == "IRFFT":
        return result_part(np.real)
    return _make_complex(result_part(np.real), result_part(np.imag))
