"""A convolution as Winograd's transforms around fewer products, in operators that every runtime has."""

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpValue, constant
from transplant.export.ir.tracing import fused, trace
from transplant.export.passes.winograd.tiles import Axis, Tiling


def _times(matrix: np.ndarray, x: OpValue, *shape: int) -> OpValue:
    """`shape` is that of each of x's many parts."""
    return trace(lambda matrix, x: tf.matmul(matrix, tf.reshape(x, [-1, *shape])), constant(matrix, "float32"), x)


def along_rows(x: OpValue, kernel: np.ndarray, bias: np.ndarray, rows: Axis, columns: Tiling) -> OpValue:
    """The products are one grouped convolution down the columns."""
    (_, height, width, inputs), outputs = x.shape, len(bias)
    after = (rows.outputs - 1) * rows.stride + rows.taps - rows.before - height
    margins = [[0, 0], [rows.before, max(after, 0)], [0, 0], [0, 0]]
    read = _times(columns.band().reshape(1, -1, width), x, width, inputs)
    read = trace(lambda x: tf.pad(tf.reshape(x, [-1, height, columns.tiles, columns.products * inputs]), margins), read)
    weights = np.tensordot(columns.weighing, kernel, (1, 1)).transpose(1, 2, 0, 3).reshape(rows.taps, 1, inputs, -1)
    shares = np.linalg.pinv(columns.writing).sum(1)  # of the bias, which `writing` adds up to one
    products = fused(
        "Conv",
        [read, constant(weights, "float32"), constant(np.outer(shares, bias).ravel(), "float32")],
        (x.shape[0], rows.outputs, columns.tiles, columns.products * outputs),
        strides=(rows.stride, 1),
        dilations=(1, 1),
        padding="VALID",
    )
    y = _times(columns.writing[None], products, columns.products, outputs)
    return trace(tf.reshape, y, [-1, rows.outputs, columns.tiles * columns.size, outputs])


def _weights(kernel: np.ndarray, rows: Tiling, columns: Tiling) -> np.ndarray:
    """(products, inputs, outputs)"""
    return np.tensordot(np.kron(rows.weighing, columns.weighing), kernel.reshape(-1, *kernel.shape[2:]), 1)


def in_both(x: OpValue, kernel: np.ndarray, bias: OpValue, rows: Tiling, columns: Tiling) -> OpValue:
    """Banded matrices cut the tiles, since XNNPACK gathers nothing."""
    (_, height, width, inputs), outputs = x.shape, bias.shape[0]
    tiles, products = rows.tiles * columns.tiles, rows.products * columns.products
    read = _times(rows.band().swapaxes(0, 1).reshape(1, -1, height), x, height, width * inputs)
    # Broadcast both ways, it comes out as (the products of both axes, the tiles of both, channels).
    read = _times(columns.band().swapaxes(0, 1)[None, :, None], read, 1, rows.tiles, width, inputs)
    y = trace(
        lambda x, weights: tf.matmul(tf.reshape(x, [-1, products, tiles, inputs]), weights),
        read,
        constant(_weights(kernel, rows, columns)[None], "float32"),
    )
    y = _times(np.kron(rows.writing, columns.writing)[None], y, products, tiles * outputs)

    def as_image(y: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        y = tf.reshape(y, [-1, rows.size, columns.size, rows.tiles, columns.tiles, outputs])
        y = tf.transpose(y, [0, 3, 1, 4, 2, 5])
        return tf.reshape(y, [-1, rows.tiles * rows.size, columns.tiles * columns.size, outputs]) + bias

    return trace(as_image, y, bias)


def gathered(x: OpValue, kernel: np.ndarray, bias: OpValue, rows: Tiling, columns: Tiling) -> OpValue:
    """For TensorFlow, which is quickest with the tiles of the whole batch in one matrix."""
    inputs, outputs = kernel.shape[2:]
    down, across = rows.places(), columns.places()
    sizes = [max(int(one.places().max()) + 1, one.axis.before + one.axis.length) for one in (rows, columns)]
    margins = [
        [one.axis.before, size - one.axis.before - one.axis.length]
        for one, size in zip((rows, columns), sizes, strict=True)
    ]
    places = (down[:, None, :, None] * sizes[1] + across[:, None]).reshape(len(down) * len(across), 1, -1)

    def convolve(x: tf.Tensor, places: tf.Tensor, bias: tf.Tensor, *matrices: tf.Tensor) -> tf.Tensor:
        reading, weights, writing = matrices
        pixels = tf.reshape(tf.pad(x, [[0, 0], *margins, [0, 0]]), [-1, inputs])
        seen = tf.gather(pixels, places + tf.range(tf.shape(x)[0])[:, None] * (sizes[0] * sizes[1]))
        y = tf.reshape(reading @ tf.reshape(seen, [reading.shape[1], -1]), [reading.shape[0], -1, inputs]) @ weights
        y = tf.reshape(
            writing @ tf.reshape(y, [reading.shape[0], -1]), [rows.size, columns.size, -1, columns.tiles, outputs]
        )
        y = tf.transpose(y, [2, 0, 3, 1, 4])
        return tf.reshape(y, [-1, rows.tiles * rows.size, columns.tiles * columns.size, outputs]) + bias

    matrices = (
        np.kron(rows.reading, columns.reading),
        _weights(kernel, rows, columns),
        np.kron(rows.writing, columns.writing),
    )
    return trace(convolve, x, constant(places, "int32"), bias, *(constant(one, "float32") for one in matrices))
