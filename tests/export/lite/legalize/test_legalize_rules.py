"""The rules of the legalization passes, each on a small graph."""

import math

import numpy as np
import pytest
import tensorflow as tf
from helpers.pass_checks import Random, adds, becomes, cases, fused_op, operators, removes, rewrite, unchanged, weights

from transplant.export.lite.legalize import (
    accumulation,
    arithmetic,
    carried_float64,
    complex_numbers,
    control_flow,
    demote_float64,
    distinct_outputs,
    dtypes,
    einsum,
    empty_tensors,
    emulate_float64,
    linear_algebra,
    non_finite,
    pooling,
    ranks,
    slices,
    structure,
    tensor_lists,
)
from transplant.layers.kernels import accumulation as accumulation_kernels
from transplant.layers.kernels.reduction import SOFTMAX_SHIFT

pytestmark = pytest.mark.unit

IMAGE = (1, 7, 8, 2)
RANK_7 = (2, 1, 3, 2, 1, 2, 3)
INTEGERS = np.array([-7, -1, 0, 3, 12345678901], "int64")
DIVISORS = np.array([2, -3, 5, 3, 7], "int64")
SPECIAL = np.array([0.0, 0.5, 3.0, 3e38, math.inf, math.nan], "float32")


def in_float64(x):
    return tf.cast(x, tf.float64)


def max_rank_around(graph, op):
    return max(x.rank for node in graph.nodes() if node.op == op for x in (*node.inputs, *node.outputs))


def test_a_scan_loses_its_accumulator():
    becomes("Cumsum", accumulation_kernels.cumsum, (4,)).check(accumulation.FLOAT32_SCANS)


@cases(
    long_sum=adds("Cumsum", tf.cumsum, (100,)),
    sum_with_an_infinity=adds("Cumsum", tf.cumsum, np.array([1.0] * 80 + [math.inf, 1.0], "float32")),
    short_sum=unchanged(tf.cumsum, (64,)),
    long_product=adds("Cumsum", tf.math.cumprod, 1 + weights(100) / 100),
    reversed_product=unchanged(lambda x: tf.math.cumprod(x, reverse=True), (100,)),
)
def test_exact_scans(case):
    case.check(accumulation.EXACT_SCANS)


@cases(
    padded=adds("Cumsum", lambda x: tf.cumsum(x, 1), (2, 257, 2)),
    exclusive=unchanged(lambda x: tf.cumsum(x, exclusive=True), (300,)),
    dynamic=unchanged(tf.cumsum, (None,)),
)
def test_scans_in_blocks(case):
    case.check(accumulation.SCANS_IN_BLOCKS)


@cases(
    erf=removes("Erf", tf.math.erf, np.linspace(-4, 4, 17, dtype="float32")),
    log1p_near_zero=removes("Log1p", tf.math.log1p, np.array([1e-9, -1e-8], "float32")),
    expm1_near_zero=removes("Expm1", tf.math.expm1, np.array([1e-9, -1e-8], "float32")),
    sinh=removes("Sinh", tf.sinh, (8,)),
    truncated_division=removes("TruncateDiv", tf.truncatediv, INTEGERS, DIVISORS),
    bitwise_or=removes("BitwiseOr", tf.bitwise.bitwise_or, INTEGERS, DIVISORS),
    right_shift=removes("RightShift", tf.bitwise.right_shift, INTEGERS, np.array([1, 63, 0, 2, 33], "int64")),
    float64=unchanged(tf.tan, Random((3,), "float64")),
    not_equal_to_true=becomes("LogicalNot", lambda x: tf.not_equal(x, True), Random((8,), "bool")),
    not_equal_to_false=unchanged(lambda x: tf.not_equal(x, False), Random((8,), "bool")),
)
def test_arithmetic(case):
    case.check(arithmetic.ARITHMETIC)


@cases(
    product=removes("Complex", lambda a, b: tf.math.imag(tf.complex(a, b) * tf.complex(b, -a)), (3,), (3,)),
    broadcast_parts=removes("Complex", lambda a, b: tf.abs(tf.transpose(tf.complex(a, b))), (2, 3), (3,)),
    power=removes("Pow", lambda a, b: tf.math.real(tf.complex(a, b) ** 3), (3,), (3,)),
    cast=removes("Cast", lambda a: tf.math.imag(tf.raw_ops.Cast(x=a, DstT=tf.complex64) * 2j), (3,)),
    round_trip=removes("RFFT", lambda x: tf.signal.irfft(tf.signal.rfft(x) * 1j), (2, 8)),
    dynamic_length=removes("RFFT", lambda x: tf.abs(tf.signal.rfft(x)), (2, None)),
)
def test_complex_numbers(case):
    case.check(complex_numbers.COMPLEX)


def branch(x):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.exp(x), lambda: -x)


def test_the_arms_of_a_branch_hide_their_dynamic_shapes():
    graph = becomes("Sum Greater If", branch, (None,)).check(control_flow.DEFERRED_SHAPES)
    assert [operators(arm)[-2:] for arm in graph.nodes()[-1].bodies] == [["Reshape", "Exp"], ["Reshape", "Neg"]]
    unchanged(branch, (3,)).check(control_flow.DEFERRED_SHAPES)


def test_float64_is_demoted():
    case = becomes("Cast Exp Sin Cast", lambda x: tf.cast(tf.sin(tf.exp(in_float64(x))), tf.float32), (3,))
    graph = case.check(demote_float64.demotion_pass(checks_range=False))
    assert all(node.output.dtype == "float32" for node in graph.nodes())
    assert graph.notes[0].startswith(demote_float64.NOTE)


@pytest.mark.parametrize(
    ("function", "is_checked"),
    [
        (lambda x: tf.sin(tf.exp(x)), True),
        (lambda x: tf.tanh(tf.exp(x)), False),
        (lambda x: tf.math.log(tf.exp(-tf.abs(x))), True),
    ],
    ids=["overflow", "saturated", "underflow before a logarithm"],
)
def test_only_a_harmful_overflow_or_underflow_is_checked(function, is_checked):
    graph = rewrite(
        lambda x: tf.cast(function(in_float64(x)), tf.float32), [(3,)], [demote_float64.demotion_pass(True)]
    ).graph
    assert ("Require" in operators(graph)) == is_checked


@pytest.mark.parametrize(
    "function",
    [
        lambda n: tf.floor(in_float64(n) / 0.3),
        lambda n: in_float64(n) * 0.1 < 0.2,
        lambda n: in_float64(n) * 1e300,
    ],
    ids=["rounding", "comparison of sizes", "constant beyond float32"],
)
def test_float64_is_kept_where_it_matters(function):
    graph = rewrite(function, [Random((), "int32")], [demote_float64.demotion_pass(False)]).graph
    assert all(node.inputs[0].dtype == "float64" for node in graph.nodes() if node.op != "Cast")


@cases(
    # In float64, 3 * 0.1 / 0.1 is above 3, and 29 / 100 * 100 is below 29.
    just_above=adds(
        "FloorMod", lambda n: tf.cast(tf.math.ceil(in_float64(n) * 0.1 / 0.1), tf.int32), np.array(3, "int32")
    ),
    just_below=adds("FloorMod", lambda n: tf.cast(in_float64(n) / 100 * 100, tf.int32), np.array(29, "int32")),
    root=removes("Pow", lambda n: tf.cast(tf.round(in_float64(n) ** 0.5), tf.int32), np.array(43, "int32")),
    unknown_operator=unchanged(lambda n: tf.cast(tf.sin(in_float64(n)), tf.int32), np.array(3, "int32")),
    vector=unchanged(lambda n: tf.cast(in_float64(n) * 0.1, tf.int32), Random((3,), "int32")),
)
def test_emulated_float64(case):
    case.check(emulate_float64.EMULATE_FLOAT64, tolerance=0)


@cases(
    step=adds("Bitcast", lambda t: t + 0.1, np.array(0.7)),
    comparison=adds("Bitcast", lambda t: t >= 0.8, np.array(0.7 + 0.1)),
    plain_cast=unchanged(lambda t: tf.cast(t, tf.float32), np.array(0.7)),
    from_float32=unchanged(lambda x: in_float64(x) + 0.1, ()),
)
def test_carried_float64(case):
    case.check(carried_float64.CARRIED_FLOAT64, tolerance=0)


@cases(
    int64_counts=becomes("Minimum Maximum Cast Tile", tf.tile, (2,), np.array([3], "int64")),
    wrapping_uint8=becomes("Cast Cast AddV2 Cast", tf.add, np.array([200], "uint8"), np.array([100], "uint8")),
    abs_of_int64=becomes("Neg Maximum", tf.abs, INTEGERS),
    abs_of_int32=unchanged(tf.abs, Random((3,), "int32")),
    floor_division=removes("FloorDiv", tf.math.floordiv, INTEGERS * 10**8, DIVISORS),
    power=removes("Pow", tf.pow, np.array([-1, 0, 0, 3], "int64"), np.array([65, 64, 0, 30], "int64")),
    xor=adds("Bitcast", tf.bitwise.bitwise_xor, INTEGERS, DIVISORS),
    argmin=removes("ArgMin", tf.argmin, INTEGERS),
    matmul=removes("MatMul", lambda x: tf.matmul(x, x, transpose_b=True), Random((2, 3), "int32")),
    segment_sum=removes("UnsortedSegmentSum", lambda x: tf.math.unsorted_segment_sum(x, [1, -1, 0, 1, 1], 2), INTEGERS),
)
def test_dtypes(case):
    case.check(dtypes.DTYPES)


@cases(
    reverse_before_a_dynamic_axis=becomes("GatherV2", lambda x: tf.reverse(x, [0]), (4, None)),
    reverse_before_a_static_axis=unchanged(lambda x: tf.reverse(x, [0]), (None, 4)),
    data_dependent_output=becomes("Greater Where Cast", lambda x: tf.where(x > 0), (4,)),
    dynamic_output=unchanged(tf.exp, (None,)),
)
def test_empty_tensors(case):
    case.check(empty_tensors.EMPTY_TENSORS, empty_tensors.READABLE_OUTPUTS)


@cases(
    inverse_that_needs_a_swap=removes("MatrixInverse", tf.linalg.inv, np.array([[0, 2], [3, 1]], "float32")),
    determinant=removes("MatrixDeterminant", tf.linalg.det, (4, 2, 2)),
    singular=removes("MatrixDeterminant", tf.linalg.det, np.array([[0, 2], [0, 1]], "float32")),
    in_a_loop=removes("MatrixInverse", tf.linalg.inv, np.eye(33, dtype="float32")[::-1] + np.float32(0.5)),
)
def test_linear_algebra(case):
    case.check(linear_algebra.LINEAR_ALGEBRA)


@cases(
    rsqrt=removes("Rsqrt", tf.math.rsqrt, SPECIAL),
    rsqrt_with_an_epsilon=unchanged(lambda x: tf.math.rsqrt(x * x + 1e-5), (3,)),
    sqrt=adds("RealDiv", tf.sqrt, SPECIAL),
    sqrt_of_a_softmax=unchanged(lambda x: tf.sqrt(tf.nn.softmax(x)), (3,)),
    log=adds("Log", tf.math.log, SPECIAL),
    log_of_a_tanh=becomes("Tanh Log Relu6 Mul Sub", lambda x: tf.math.log(tf.tanh(x)), SPECIAL),
    sigmoid=becomes("Maximum Minimum Sigmoid", tf.sigmoid, SPECIAL),
    sigmoid_of_a_tanh=unchanged(lambda x: tf.sigmoid(tf.tanh(x)), (3,)),
    exp=becomes("Mul Exp Square Relu6 Mul Sub", tf.exp, SPECIAL),
    exp_of_negative_numbers=becomes("Abs Neg Exp Relu6 Mul Sub", lambda x: tf.exp(-tf.abs(x)), SPECIAL),
    maximum=adds("Relu6", tf.maximum, (3,), (3,)),
    clamp=unchanged(lambda x: tf.maximum(x, 0.5), (3,)),
    whole_power=becomes("Square Square Mul", lambda x: x**5.0, (3,)),
    fractional_power=unchanged(lambda x: x**2.5, (3,)),
    computed_power=adds("BroadcastTo", tf.pow, (3,), np.array([2], "float32")),
)
def test_non_finite(case):
    case.check(non_finite.NON_FINITE)


def halved_max_pool(x):
    halves = tf.nn.max_pool2d(x * 0.5, 2, 2, "VALID")
    return halves + halves


@cases(
    halving=becomes("MaxPool", halved_max_pool, IMAGE),
    window_of_one=becomes("Exp", lambda x: tf.exp(tf.nn.avg_pool2d(x, 1, 1, "VALID")), IMAGE),
    long_stride=becomes("MaxPool StridedSlice", lambda x: tf.nn.max_pool2d(x, 2, 3, "VALID"), IMAGE),
    long_stride_with_padding=becomes("AvgPool StridedSlice", lambda x: tf.nn.avg_pool2d(x, 3, 4, "SAME"), IMAGE),
    short_stride=unchanged(lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"), IMAGE),
)
def test_pooling(case):
    case.check(pooling.POOLING)


@cases(
    signed_average=becomes("AvgPool Neg AvgPool Sub Mul", lambda x: tf.nn.avg_pool2d(x, 2, 2, "VALID"), IMAGE),
    nonnegative_average=becomes(
        "Abs AvgPool Minimum Mul AddV2", lambda x: tf.nn.avg_pool2d(tf.abs(x), 2, 2, "VALID"), IMAGE
    ),
    maximum=adds("Sum", lambda x: tf.reduce_max(x, 1), (2, 3)),
    minimum=adds("Sum", lambda x: tf.reduce_min(x, 1), (2, 3)),
    softmax_shift=unchanged(lambda x: tf.reduce_max(x, 1, name=SOFTMAX_SHIFT), (2, 3)),
)
def test_keeping_nan(case):
    case.check(pooling.KEEPING_NAN)


@cases(
    zero_term=becomes("Exp", lambda x: tf.exp(x) + tf.minimum(tf.nn.relu(x), 0.0), (3,)),
    negative_term=unchanged(lambda x: tf.exp(x) + tf.minimum(x, 0.0), (3,)),
)
def test_dropping_nan(case):
    case.check(pooling.DROPPING_NAN)


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("Less", lambda x: x < x[0]),
        ("Bitcast", lambda x: tf.bitcast(x, tf.int32)),
        ("BatchMatMulV2", lambda x: tf.matmul(x, x[0], transpose_b=True)),
        ("Transpose", lambda x: tf.transpose(x, [3, 5, 6, 1, 0, 4, 2])),
        ("Sum", lambda x: tf.reduce_sum(x, [2, -1])),
        ("ConcatV2", lambda x: tf.concat([x, -x], 2)),
        ("ConcatV2", lambda x: tf.stack([x[0], x[1]], 3)),
        ("Pad", lambda x: tf.pad(x, [[0, 1], *[[0, 0]] * 5, [2, 0]])),
        ("Slice", lambda x: tf.slice(x, [1, 0, 1, 0, 0, 0, 2], [1, 1, 2, -1, 1, 2, 1])),
    ],
)
def test_an_operator_of_too_high_a_rank_runs_in_a_lower_one(op, function):
    graph = adds("Reshape", function, RANK_7).check(ranks.RANKS)
    assert max_rank_around(graph, op) <= 4


def test_a_softmax_of_too_high_a_rank_runs_on_rows():
    case = becomes("Reshape Softmax Reshape", lambda x: tf.raw_ops.Softmax(logits=x), RANK_7)
    case.check(ranks.RANKS, reference=lambda x: tf.exp(x) / tf.reduce_sum(tf.exp(x), -1, keepdims=True))


@cases(
    unpack=becomes("GatherV2 GatherV2", tf.unstack, RANK_7),
    squeeze=becomes("Reshape", lambda x: tf.squeeze(x, [1]), RANK_7),
    dynamic_broadcast=adds("BroadcastTo", tf.less, (None, 1, 1, 2, 3), (None, 1, 2, 1, 3)),
    within_the_limit=unchanged(tf.add, (2, 1, 3, 2, 2), (2,)),
)
def test_ranks(case):
    case.check(ranks.RANKS)


@cases(
    broadcast=becomes(
        "BroadcastTo Reshape BroadcastTo Reshape Mul Reshape Relu",
        lambda x, y: fused_op("Mul", x, y, activation="Relu"),
        (2, 1, 3, 2, 2),
        (2,),
    ),
    equal_shapes=unchanged(tf.multiply, (2, 1, 3, 2, 2), (2, 1, 3, 2, 2)),
)
def test_for_old_runtimes(case):
    case.check(ranks.FOR_OLD_RUNTIMES)


@cases(
    ellipsis_and_new_axis=becomes("StridedSlice Squeeze ExpandDims", lambda x: x[..., None, 2], (2, 3, 4)),
    last_index=becomes("StridedSlice Squeeze", lambda x: x[:, -1], (2, 4)),
    computed_index=adds("Squeeze", lambda x, i: x[i], (3, 2), np.array(-1, "int32")),
    too_high_a_rank=adds("Reshape", lambda x: x[1:, :, ::2], RANK_7),
    end_beyond_a_static_axis=becomes("StridedSlice", lambda x: x[:, 1:100], (2, 5)),
    end_on_a_dynamic_axis=becomes("Maximum StridedSlice", lambda x: x[:, 1:100], (2, None)),
    empty_result=becomes("Maximum StridedSlice", lambda x: x[:, 2:0], (2, 5)),
    size_of_zero=becomes("Maximum Slice", lambda x: tf.slice(x, [0, 0], [2, 0]), (2, 5)),
    plain=unchanged(lambda x: x[:, 1:-1], (2, None)),
)
def test_slices(case):
    case.check(slices.SLICES)


def batch_norm(x):
    return tf.compat.v1.nn.fused_batch_norm(x, [1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0], is_training=False)[0]


@cases(
    normalize=removes("Normalize", lambda x: fused_op("Normalize", x, axes=[1], epsilon=1e-5), (2, 3)),
    require=removes("Require", lambda x: fused_op("Require", x, tf.reduce_sum(x) < 99, message="no"), (2, 3)),
    batch_norm=removes("FusedBatchNormV3", batch_norm, IMAGE),
    size=becomes("Shape Prod", tf.size, (None, 3)),
    ones_like=becomes("Shape Fill", lambda x: tf.raw_ops.OnesLike(x=x), (None, 3)),
    select_rows=removes("Select", tf.compat.v1.where, Random((3,), "bool"), (3, 3), (3, 3)),
    atan2_that_broadcasts=adds("BroadcastTo", tf.atan2, (2, 3), (3,)),
    atan2_of_equal_shapes=unchanged(tf.atan2, (3,), (3,)),
    reverse=becomes("ReverseV2 ReverseV2", lambda x: tf.reverse(x, [0, 2]), (2, 3, 4)),
    roll=removes("Roll", lambda x: tf.roll(x, [-1, 6], [0, -1]), (3, 4)),
    band=removes("MatrixBandPart", lambda x: tf.linalg.band_part(x, 1, -1), (4, 3)),
    cumprod=becomes("While", lambda x: tf.math.cumprod(x, 1), (2, 5, 2)),
    search_sorted=removes("UpperBound", lambda x: tf.searchsorted([[0, 1, 1, 2]], x, "right"), Random((1, 6), "int32")),
    invert_permutation=removes("InvertPermutation", tf.math.invert_permutation, np.array([2, 0, 1], "int32")),
    scatter_sub=removes("TensorScatterSub", lambda x, y: tf.tensor_scatter_nd_sub(x, [[2], [2]], y), (3, 2), (2, 2)),
    scatter_update=removes(
        "TensorScatterUpdate", lambda x, y: tf.tensor_scatter_nd_update(x, [[2, 0], [0, 1]], y), (3, 2), (2,)
    ),
    scatter_max=removes("TensorScatterMax", lambda x, y: tf.tensor_scatter_nd_max(x, [[2], [2]], y), (3, 2), (2, 2)),
    pool_3d=removes("MaxPool3D", lambda x: tf.nn.max_pool3d(x, (2, 3, 2), (2, 1, 2), "SAME"), (2, 3, 4, 5, 2)),
    patches=removes(
        "ExtractImagePatches",
        lambda x: tf.image.extract_patches(x, [1, 2, 2, 1], [1, 2, 1, 1], [1, 1, 2, 1], "VALID"),
        IMAGE,
    ),
    einsum=removes("Einsum", lambda x, y: tf.einsum("...isj,...kj->k...i", x, y), (2, 3, 2, 4), (2, 5, 4)),
    einsum_with_a_diagonal=unchanged(lambda x: tf.einsum("ii->i", x), (3, 3)),
)
def test_structure(case):
    case.check(structure.STRUCTURE)


def test_ellipses_of_different_lengths_align_at_their_ends():
    assert einsum.explicit_terms("...ij,...j->...i", [4, 2, 3]) == ["YZij", "Zj", "YZi"]


@cases(
    repeated_output=becomes("Exp Reshape", lambda x: [tf.exp(x)] * 2, (3,)),
    dynamic_input=becomes("Shape Reshape", lambda x: x, (None, None)),
    distinct=unchanged(lambda x: [tf.exp(x), tf.sin(x)], (3,)),
)
def test_distinct_outputs(case):
    case.check(distinct_outputs.DISTINCT_OUTPUTS)


def list_operators(graph):
    return {node.op for node in graph.all_nodes() if node.op.startswith("TensorList")}


def test_the_lists_of_a_loop_become_tensors():
    graph = removes("TensorListReserve", lambda x: tf.map_fn(tf.exp, x), (None, 3)).check(tensor_lists.TENSOR_LISTS)
    assert not list_operators(graph)


def test_one_unknown_list_operator_keeps_all_lists():
    def pop(x):
        items = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[3])
        return tf.raw_ops.TensorListPopBack(input_handle=items, element_shape=[3], element_dtype=tf.float32)[1]

    unchanged(pop, (2, 3)).check(tensor_lists.TENSOR_LISTS)
