"""Attention reads and writes a fixed cache without copying it, and lookalikes are left alone."""

import numpy as np
import pytest
import tensorflow as tf
from helpers.pass_checks import becomes, cases, removes, unchanged

from transplant.export.passes.attention_cache import GROUPED_HEADS, SLICE_UPDATES
from transplant.export.passes.simplify import SIMPLIFY
from transplant.layers.kernels.indexing import update_slice

pytestmark = pytest.mark.unit


def written(axis):
    return lambda x, values, start: update_slice(x, values, start, axis)


def without_the_check(x, values, start):
    """The builtin would move this slice back where it does not fit."""
    offsets = tf.range(7) - start
    nearest = tf.minimum(tf.maximum(offsets, 0), 2)
    return tf.where(tf.equal(offsets, nearest), tf.gather(values, nearest), x)


@cases(
    first_axis=removes("SelectV2", written(0), (7, 3), (2, 3), np.array(5, "int32")),
    inner_axis=removes("SelectV2", written(2), (1, 3, 7, 5), (1, 3, 3, 5), np.array(2)),
    one_column=removes("SelectV2", written(3), (1, 3, 5, 7), (1, 3, 5, 1), np.array(0)),
    unchecked=unchanged(without_the_check, (7,), (3,), np.array(6, "int32")),
)
def test_slice_updates(case):
    case.check(SLICE_UPDATES)


def broadcast_heads(k):
    return tf.reshape(tf.broadcast_to(k[:, :, None], [2, 2, 3, 7, 5]), [2, 6, 7, 5])


def scores_with(repeat):
    return lambda q, k: tf.matmul(q, repeat(k), transpose_b=True)


QUERIES, KEYS = (2, 6, 3, 5), (2, 2, 7, 5)
STACKED = "Reshape BatchMatMulV2 Reshape"


@cases(
    gathered=becomes(STACKED, scores_with(lambda k: tf.gather(k, [0, 0, 0, 1, 1, 1], axis=1)), QUERIES, KEYS),
    broadcast=removes("BroadcastTo", scores_with(broadcast_heads), QUERIES, KEYS),
    transposed=removes("Transpose", lambda q, k: q @ tf.transpose(broadcast_heads(k), [0, 1, 3, 2]), QUERIES, KEYS),
    interleaved=unchanged(scores_with(lambda k: tf.gather(k, [0, 1, 0, 1, 0, 1], axis=1)), QUERIES, KEYS),
)
def test_grouped_heads(case):
    case.check(GROUPED_HEADS)


def test_a_transposed_cache_is_read_as_it_is_stored():
    def attend(q, cache, k, start):
        return tf.matmul(q, tf.transpose(update_slice(cache, k, start, 3), [0, 1, 3, 2]), transpose_b=True)

    case = removes("Transpose", attend, (1, 2, 3, 5), (1, 2, 5, 7), (1, 2, 5, 3), np.array(4))
    graph = case.check(SIMPLIFY, GROUPED_HEADS, prepare=[SLICE_UPDATES])
    assert not graph.outputs[0].node.attrs["adj_y"]
