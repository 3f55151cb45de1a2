"""The rules of the passes for the GPU and for TFLite Micro, each on a small graph. No driver is needed."""

import math

import numpy as np
import pytest
import tensorflow as tf
from helpers.pass_checks import Random, adds, becomes, cases, fused_op, removes, rewrite, unchanged, weights

from transplant.errors import UnsupportedError
from transplant.export.lite.targets import demote_int64, four_axes, gpu_lowering, half_precision, micro_kernels
from transplant.export.passes import linear, simplify
from transplant.layers.kernels.elementwise import root_of_sum

pytestmark = pytest.mark.unit

IMAGE = (1, 4, 5, 2)
RANK_5 = (2, 3, 4, 2, 3)
MASK = Random((2, 3, 4), "bool")
CANONICAL = [simplify.SIMPLIFY, linear.CANONICAL_LINEAR]


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("Mul", lambda x: x * weights(2, 3, 1, 1, 1)),
        ("Mul", lambda x: x * weights(2, 1, 4, 1, 3)),
        ("Tile", lambda x: tf.broadcast_to(x[:, :1, :, :1], RANK_5)),
        ("Tile", lambda x: tf.tile(x, [1, 2, 1, 1, 3])),
        ("Transpose", lambda x: tf.transpose(x, [0, 3, 4, 1, 2])),
        ("Sum", lambda x: tf.reduce_sum(x, [2, 3])),
        ("Dense", lambda x: x @ weights(3, 2)),
        ("GatherV2", lambda x: tf.gather(x, [[3, 0], [1, 1]], axis=2)),
    ],
)
def test_an_operator_runs_in_four_axes(op, function):
    graph = adds("Reshape", function, RANK_5).check(four_axes.FOUR_AXES, prepare=CANONICAL, max_rank=4)
    assert max(x.rank for node in graph.nodes() if node.op == op for x in (*node.inputs, *node.outputs)) <= 4


@cases(
    split=becomes("StridedSlice StridedSlice", lambda x: tf.split(x, 2, 2), RANK_5),
    uneven_split=becomes("StridedSlice StridedSlice", lambda x: tf.split(x, [1, 3], 2), RANK_5),
    embedding=becomes("Reshape GatherV2 Reshape", lambda ids: tf.gather(weights(3, 2), ids), Random((2, 5), "int32")),
    reduction_of_a_unit_axis=becomes("Reshape", lambda x: tf.reduce_sum(x, 1), (2, 1, 4, 2, 3)),
    transpose_without_neighbours=unchanged(tf.transpose, RANK_5),
    dynamic_size=unchanged(tf.exp, (None, 3, 4, 2, 3)),
)
def test_four_axes(case):
    case.check(four_axes.FOUR_AXES, max_rank=4)


def padded_pool(pool, x):
    return pool(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 1, "VALID")


def activated_transposed_conv(x):
    inputs = x, weights(2, 2, 3, 2), weights(3), np.array([1, 8, 10, 3], "int32")
    window = {"strides": (2, 2), "dilations": (1, 1), "padding": "VALID"}
    return fused_op("ConvTranspose", *inputs, shape=(1, 8, 10, 3), activation="Relu", **window)


def pointwise_depthwise(x, multiplier):
    return tf.nn.depthwise_conv2d(x, weights(1, 1, 2, multiplier), [1, 2, 2, 1], "SAME")


@cases(
    argmax_with_a_tie=removes("ArgMax", lambda x: tf.argmax(x, 1), np.array([[1, 3, 3], [2, 2, 0]], "float32")),
    nan_test=removes("NotEqual", lambda x: tf.not_equal(x, x), np.array([1, math.nan, -math.inf], "float32")),
    logical_or=removes("LogicalOr", tf.logical_or, MASK, MASK),
    all_of_a_row=becomes("Cast Min Greater", lambda x: tf.reduce_all(x, 1, keepdims=True), MASK),
    select_that_broadcasts=adds("Tile", lambda c, x: tf.where(c, x, 0.0), MASK, (4,)),
    select_of_matrices=becomes(
        "Reshape Reshape Reshape SelectV2 Reshape", tf.where, Random((2, 3), "bool"), (2, 3), (2, 3)
    ),
    computed_scalar=becomes("Mean Reshape Reshape Sub Reshape", lambda x: x - tf.reduce_mean(x), (2, 3)),
    gather_of_bools=becomes("Cast GatherV2 Greater", lambda x: tf.gather(x, [1, 0]), MASK),
    computed_operand_of_fewer_axes=becomes("Reshape AddV2", tf.add, (2, 3, 4), (4,)),
    constant_table=becomes("Reshape AddV2 Reshape", lambda x: x + weights(3, 4), (2, 3, 4)),
    constant_row=unchanged(lambda x: x + weights(4), (2, 3, 4)),
    padding=becomes("Reshape Pad Reshape", lambda x: tf.pad(x, [[1, 0], [0, 2]]), (2, 3)),
    depthwise_that_multiplies=becomes("Pad Depthwise", lambda x: pointwise_depthwise(x, 2), IMAGE),
    depthwise_per_channel=unchanged(lambda x: pointwise_depthwise(x, 1), IMAGE),
    padded_average=becomes("Pad Maximum AvgPool", lambda x: padded_pool(tf.nn.avg_pool2d, x), IMAGE),
    padded_maximum_after_relu=unchanged(lambda x: padded_pool(tf.nn.max_pool2d, tf.nn.relu(x)), IMAGE),
    ceil=becomes("Neg Floor Neg", tf.math.ceil, (3,)),
    log_softmax=removes("LogSoftmax", tf.nn.log_softmax, (2, 3)),
    reverse=becomes("GatherV2", lambda x: tf.reverse(x, [1]), (2, 3)),
    fused_activation=becomes("ConvTranspose Relu", activated_transposed_conv, IMAGE),
    expand_dims=becomes("Reshape", lambda x: tf.expand_dims(x, 1), MASK),
    steep_leaky_relu=becomes("Prelu", lambda x: tf.nn.leaky_relu(x, 1.5), (2, 3)),
    gentle_leaky_relu=unchanged(lambda x: tf.nn.leaky_relu(x, 0.1), (2, 3)),
    slopes_per_row=removes("Prelu", lambda x: fused_op("Prelu", x, weights(5, 1)), IMAGE),
    slice_of_a_matrix=becomes("Reshape StridedSlice Reshape", lambda x: x[-1, 1::2], (5, 4)),
    bool_to_integer=becomes("Cast Cast", lambda x: tf.cast(x, tf.int32), MASK),
    transposed_product=becomes("Transpose MatMul", lambda x: tf.matmul(x, x, transpose_b=True), (2, 3)),
    constant_first=becomes("Transpose MatMul Transpose", lambda x: tf.matmul(weights(4, 2), x), (2, 3)),
    stack_times_one_matrix=becomes("Reshape Reshape BatchMatMulV2 Reshape", tf.matmul, (5, 2, 3), (3, 4)),
    one_matrix_times_a_stack=adds("Tile", tf.matmul, (1, 2, 3), (5, 3, 4)),
    equal_stacks=unchanged(tf.matmul, (5, 2, 3), (5, 3, 4)),
)
def test_for_gpu(case):
    case.check(gpu_lowering.FOR_GPU, prepare=[linear.CANONICAL_LINEAR], max_rank=4)


@cases(
    number=becomes("Sum", lambda x: tf.reshape(x, []), (1, 1)),
    truth_value=unchanged(lambda x: tf.reshape(x, []), Random((1, 1), "bool")),
)
def test_scalar_outputs(case):
    case.check(gpu_lowering.SCALAR_OUTPUTS)


def rms(x):
    return tf.math.rsqrt(tf.reduce_mean(x * x, 1) + 1e-12)


@cases(
    norm=adds("Max", lambda x: tf.sqrt(tf.reduce_sum(tf.square(x), 1) / 7.0), (2, 8)),
    guarded_root=removes("SelectV2", lambda x: root_of_sum(tf.reduce_sum(x * x, 1)), (2, 8)),
    mean_in_a_quiet_layer=unchanged(rms, (2, 8)),
    sum_of_cubes=unchanged(lambda x: tf.sqrt(tf.reduce_sum(x**3.0, 1)), (2, 8)),
)
def test_rescaled_norms(case):
    case.check(half_precision.rescaled_norms_pass(()))


def test_a_mean_of_squares_is_rescaled_in_an_overflowing_layer():
    unnamed_layer = ""
    adds("Max", rms, (2, 8)).check(half_precision.rescaled_norms_pass([unnamed_layer]))


@cases(
    tiny_epsilon=adds("Equal", lambda x, d: x / tf.maximum(d, 1e-12), (3,), (3,)),
    behind_a_broadcast=adds("Equal", lambda x, d: x / tf.broadcast_to(tf.maximum(d, 1e-12), [2, 3]), (2, 3), (2, 1)),
    epsilon_that_fits=unchanged(lambda x, d: x / tf.maximum(d, 1e-5), (3,), (3,)),
)
def test_lost_epsilons(case):
    case.check(half_precision.LOST_EPSILONS)


@cases(
    gelu=removes("Gelu", lambda x: fused_op("Gelu", x, approximate=False), (8,)),
    approximate_gelu=adds("Tanh", lambda x: fused_op("Gelu", x, approximate=True), (8,)),
    sign=removes("Sign", tf.sign, np.array([-2, 0, 3], "float32")),
    any_of_a_row=becomes("LogicalNot All LogicalNot", lambda x: tf.reduce_any(x, 1), MASK),
    tile=removes("Tile", lambda x: tf.tile(x, [2, 3]), (2, 3)),
    dynamic_tile=unchanged(lambda x: tf.tile(x, [2, 3]), (None, 3)),
)
def test_for_micro(case):
    case.check(micro_kernels.FOR_MICRO)


def test_each_kernel_is_registered_once():
    assert micro_kernels.resolver_lines(["CONV_2D", "ADD", "CONV_2D"]) == [
        "tflite::MicroMutableOpResolver<2> resolver;",
        "resolver.AddAdd();",
        "resolver.AddConv2D();",
    ]


def test_int64_becomes_int32():
    case = becomes("AddV2 Minimum", lambda x: tf.minimum(x + 1, 2**40), Random((3,), "int64"))
    graph = case.check(demote_int64.DEMOTE_INT64)
    assert {x.dtype for node in graph.nodes() for x in (*node.inputs, *node.outputs)} == {"int32"}


def test_a_constant_beyond_int32_is_refused():
    with pytest.raises(UnsupportedError, match="beyond 32 bits"):
        rewrite(lambda x: x + 2**40, [Random((3,), "int64")], [demote_int64.DEMOTE_INT64])
