"""Unpooling without a scatter: where the indices come from known windows, each pixel has few possible sources."""

import ast
import math

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import OpValue, constant
from transplant.export.ir.tracing import trace, tracer, value_of
from transplant.layers import Formula, MaxPool, MaxUnpool
from transplant.layers.kernels.pooling import pooling_slides, sliding_windows
from transplant.layers.kernels.pooling_windows import window_positions
from transplant.layers.kernels.spatial import precomputed

_MAX_SOURCES = 9  # of one pixel


def noting_windows(layer: MaxPool, inputs: tf.Tensor) -> list[OpValue] | None:
    (x,) = layer.unpack(inputs, ["x"])
    if not layer.return_indices or not x.shape[1:].is_fully_defined():
        return None
    maxima, indices = map(value_of, layer(x))
    places = np.zeros((1, 1), "int32")  # (windows, taps), flat over the spatial axes
    for slide in pooling_slides(x, layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode):
        own = precomputed(window_positions, precomputed(sliding_windows, slide), None)
        places = (places[:, None, :, None] * slide.n + own[:, None]).reshape(len(places) * len(own), -1)
    tracer().windows[indices] = places
    return [maxima, indices]


def _sources(places: np.ndarray, area: int) -> np.ndarray:
    """(turns, pixels): the windows that hold each pixel, in order. Window 0 fills a shorter list up, in front."""
    pixels, windows = np.divmod(
        np.unique(places.astype("int64") * len(places) + np.arange(len(places))[:, None]), len(places)
    )
    turns = np.arange(len(pixels)) - np.searchsorted(pixels, pixels, "right")  # the last is -1
    sources = np.zeros((-turns.min(), area), "int32")
    sources[turns, pixels] = windows
    return sources


def _is_unpooling(layer: Formula) -> bool:
    first, second, *_ = *layer.arguments, "", ""
    if not layer.expression.startswith(f"max_unpool({first}, {second}, "):
        return False
    return isinstance(ast.parse(layer.expression, mode="eval").body, ast.Call)


def by_gathers(layer: MaxUnpool | Formula, inputs: list[tf.Tensor]) -> OpValue | None:
    """A formula is what a model gets whose output size was dynamic until it was saved."""
    if isinstance(layer, Formula) and not _is_unpooling(layer):
        return None
    x, indices = inputs[:2]
    places = tracer().windows.get(value_of(indices))
    if places is None or not x.shape[1:].is_fully_defined():
        return None
    if not (shape := layer(inputs).shape)[1:].is_fully_defined():
        return None
    area = math.prod(shape[1:-1])
    if places.max() >= area or len(sources := _sources(places, area)) > _MAX_SOURCES:
        return None

    def unpooled(x: tf.Tensor, indices: tf.Tensor, pixels: tf.Tensor, *turns: tf.Tensor) -> tf.Tensor:
        x, indices = (tf.reshape(one, [-1, 1, len(places), shape[-1]]) for one in (x, tf.cast(indices, tf.int32)))
        y = tf.zeros((), x.dtype)
        for windows in turns:  # the last write wins
            y = tf.where(tf.equal(tf.gather(indices, windows, axis=2), pixels), tf.gather(x, windows, axis=2), y)
        return tf.reshape(y, [-1, *shape[1:]])

    pixels = constant(np.arange(area).reshape(1, 1, area, 1), "int32")
    return trace(unpooled, x, indices, pixels, *map(constant, sources))
