"""Each fusion pattern, graph in and graph out. Every result must also compute what the original graph did."""

import math

import numpy as np
import pytest
import sympy
import torch
from helpers.ir_graphs import GraphBuilder, branch, graph, node, out, types, value

from transplant.capture.passes.fusion.patterns import fuse_patterns
from transplant.ir import sizes

pytestmark = pytest.mark.unit


@pytest.fixture
def g():
    return GraphBuilder()


def fused(g, *outputs):
    result = graph(g.inputs, g.nodes, outputs)
    fuse_patterns(result, g.stored, {})
    g.assert_computes_the_same(result)
    return result.nodes


def assert_unchanged(g, *outputs):
    assert fused(g, *outputs) == g.nodes


def erf_gelu(g, x, root_of_two):
    return g.mul(g.mul(x, 0.5), g.add(g.erf(g.div(x, root_of_two)), 1))


def test_gelu(g):
    assert types(fused(g, erf_gelu(g, g.input(2, 3), math.sqrt(2)))) == ["gelu"]


def test_gelu_with_a_computed_constant(g):
    root_of_two = g.sqrt(g.tensor(np.array(2, "float32"), dtype="float32"))
    assert types(fused(g, erf_gelu(g, g.input(2, 3), root_of_two))) == ["gelu"]


def test_gelu_with_a_rough_constant_stays(g):
    assert_unchanged(g, erf_gelu(g, g.input(2, 3), 1.4142))


def test_silu(g):
    x = g.input(4)
    assert types(fused(g, g.mul(x, g.sigmoid(x)))) == ["silu"]


def test_a_gate_on_another_tensor_stays(g):
    assert_unchanged(g, g.mul(g.input(4), g.sigmoid(g.input(4))))


def test_an_activation_whose_intermediate_result_is_returned_stays(g):
    x = g.input(4)
    gate = g.sigmoid(x)
    assert_unchanged(g, g.mul(x, gate), gate)


def rms(g, x, axis=-1, eps=1e-3):
    return g.mul(x, g.rsqrt(g.add(g.mean(g.pow(x, 2), axis, True), eps)))


def test_rms_norm_takes_its_weight(g):
    weight = g.weight(6)
    (norm,) = fused(g, g.mul(rms(g, g.input(2, 6)), weight))
    assert (norm.type, norm.arguments["eps"], norm.arguments["weight"]) == ("rms_norm", 1e-3, weight)


def test_a_factor_that_is_not_stored_stays_outside_the_norm(g):
    assert types(fused(g, g.mul(rms(g, g.input(2, 6)), g.input(6)))) == ["rms_norm", "mul"]


def test_a_weight_along_another_axis_stays_outside_the_norm(g):
    assert types(fused(g, g.mul(rms(g, g.input(6, 6)), g.weight(6, 1)))) == ["rms_norm", "mul"]


def test_layer_norm_along_the_channels(g):
    x, weight, bias = g.input(2, 5, 3), g.weight(5), g.weight(5)
    normalized = rms(g, g.sub(x, g.mean(x, 1, True)), axis=1)
    nodes = fused(g, g.add(g.mul(normalized, g.unsqueeze(weight, 1)), g.unsqueeze(bias, 1)))
    assert types(nodes) == ["movedim", "layer_norm", "movedim"]
    assert (nodes[1].arguments["weight"], nodes[1].arguments["bias"]) == (weight, bias)


def test_a_norm_with_the_epsilon_outside_the_root_stays(g):
    x = g.input(2, 6)
    assert_unchanged(g, g.div(x, g.add(g.sqrt(g.mean(g.pow(x, 2), -1, True)), 1e-6)))


def test_a_norm_over_two_axes_stays(g):
    assert_unchanged(g, rms(g, g.input(2, 4, 6), axis=[1, 2]))


def test_dense(g):
    assert types(fused(g, g.add(g.matmul(g.input(2, 4, 3), g.weight(3, 5)), g.weight(5)))) == ["t", "linear"]


def test_dense_between_reshapes(g):
    x = g.input(2, 4, 3)
    nodes = fused(g, g.reshape(g.addmm(g.weight(5), g.reshape(x, [-1, 3]), g.weight(3, 5)), [2, 4, 5]))
    assert types(nodes) == ["t", "linear"]
    assert nodes[1].arguments["input"] is x


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.add(g.matmul(x, g.input(3, 5)), g.weight(5)),
        lambda g, x: g.add(g.matmul(x, g.weight(3, 5)), g.input(5)),
        lambda g, x: g.add(g.matmul(x, g.weight(3, 5)), g.weight(5), alpha=2),
        lambda g, x: g.reshape(g.addmm(g.weight(5), x, g.weight(3, 5), beta=2), [4, 5]),
        lambda g, x: g.reshape(g.matmul(x, g.weight(3, 5)), [2, 2, 5]),
    ],
    ids=["computed weight", "computed bias", "alpha", "beta", "other leading axes"],
)
def test_near_misses_of_dense_stay(g, build):
    assert_unchanged(g, build(g, g.input(4, 3)))


def scores_and_values(g):
    query, key, values = (g.input(2, 2, 4, 3) for _ in range(3))
    return g.matmul(query, g.transpose(key, -1, -2)), values


def test_attention_collects_every_scale(g):
    query, key, values = (g.input(2, 4, 3) for _ in range(3))
    scores = g.div(g.einsum("bid,bjd->bij", [g.mul(query, 0.5), key]), 4)
    (attention,) = fused(g, g.matmul(g.softmax(scores, -1), values))
    assert attention.arguments == {"query": query, "key": key, "value": values, "scale": 0.125}


def test_attention_keeps_a_filling_mask_apart_from_an_added_one(g):
    scores, values = scores_and_values(g)
    filled = g.matmul(g.softmax(g.masked_fill(scores, g.input(4, 4, dtype=torch.bool), -5.0), -1), values)
    scores, values = scores_and_values(g)
    bias = g.input(4, 4)
    added = g.matmul(g.softmax(g.add(bias, scores), -1), values)
    negation, first, second = fused(g, filled, added)
    assert (first.arguments["mask"], first.arguments["mask_value"]) == (out(negation), -5.0)
    assert second.arguments["mask"] is bias and "mask_value" not in second.arguments


def test_a_softmax_over_the_queries_stays(g):
    scores, values = scores_and_values(g)
    assert_unchanged(g, g.matmul(g.softmax(scores, 2), values))


def test_capped_scores_stay_and_the_failed_match_leaves_nothing_behind(g):
    scores, values = scores_and_values(g)
    masked = g.masked_fill(g.tanh(scores), g.input(4, 4, dtype=torch.bool), -5.0)
    assert_unchanged(g, g.matmul(g.softmax(masked, -1), values))


def test_an_einsum_that_transposes_its_result_stays(g):
    query, key, values = (g.input(2, 4, 3) for _ in range(3))
    assert_unchanged(g, g.matmul(g.softmax(g.einsum("bid,bjd->bji", [query, key]), -1), values))


@pytest.mark.parametrize(("group_axis", "is_grouped"), [(2, True), (1, False)])
def test_repeated_heads_become_groups_but_tiled_ones_do_not(g, group_axis, is_grouped):
    def repeated():
        return g.reshape(g.expand(g.unsqueeze(g.input(1, 2, 5, 3), group_axis), [1, 2, 2, 5, 3]), [1, 4, 5, 3])

    nodes = fused(g, g.scaled_dot_product_attention(g.input(1, 4, 5, 3), repeated(), repeated()))
    assert (nodes[-1].type, nodes[-1].arguments.get("grouped", False)) == ("attention", is_grouped)
    assert len(nodes) == (1 if is_grouped else 7)


def rotated(g, negate_second_half):
    x, cos, sin = g.input(2, 5, 4), g.input(5, 4), g.input(5, 4)
    first, second = g.chunk(x, 2, -1)
    turned = g.cat([g.neg(second), first] if negate_second_half else [second, g.neg(first)], -1)
    return g.add(g.mul(x, cos), g.mul(turned, sin))


def test_rotary_embedding(g):
    (rotation,) = fused(g, rotated(g, negate_second_half=True))
    assert rotation.arguments == dict(zip(("input", "cos", "sin"), g.inputs, strict=True))


def test_a_rotation_in_the_other_direction_stays(g):
    assert_unchanged(g, rotated(g, negate_second_half=False))


def test_neutral_operands_disappear(g):
    x = g.input(3)
    (relu,) = fused(g, g.relu(g.div(g.mul(g.add(x, 0), 1), 1)))
    assert relu.arguments["input"] is x


def test_an_output_keeps_a_node_that_defines_it(g):
    assert types(fused(g, g.add(g.input(3), 0))) == ["clone"]


@pytest.mark.parametrize(
    "build",
    [
        lambda g: g.mul(g.input(3, dtype=torch.int64), 1.0),
        lambda g: g.bitwise_and(g.input(3, dtype=torch.int64), 1),
        lambda g: g.div(g.tensor(np.array(1, "float32"), dtype="float32"), g.input(3)),
        lambda g: g.div(g.input(3), 1, rounding_mode="floor"),
    ],
    ids=["conversion", "lowest bit", "reciprocal", "rounding"],
)
def test_operands_that_only_look_neutral_stay(g, build):
    assert_unchanged(g, build(g))


@pytest.mark.parametrize(("limit", "expected"), [(0, ["expand"]), (1, ["arange", "unsqueeze", "ge", "bitwise_and"])])
def test_a_comparison_that_is_always_true_only_broadcasts(g, limit, expected):
    comparison = g.ge(g.unsqueeze(g.arange(0, 4), 0), limit)
    assert types(fused(g, g.bitwise_and(g.input(3, 1, dtype=torch.bool), comparison))) == expected


def test_indexing_with_full_counts_only_adds_axes(g):
    rows = g.unsqueeze(g.unsqueeze(g.arange(0, 3), 1), 2)
    assert types(fused(g, g.index(g.input(3, 4), [rows, g.arange(0, 4)]))) == ["unsqueeze"]


@pytest.mark.parametrize(
    "indices",
    [
        lambda g: [g.arange(0, 3), g.arange(0, 3)],
        lambda g: [g.arange(0, 3), g.unsqueeze(g.arange(0, 3), 1)],
        lambda g: [g.unsqueeze(g.arange(0, 2), 1), g.arange(0, 3)],
    ],
    ids=["diagonal", "transpose", "part"],
)
def test_other_indexing_with_counts_stays(g, indices):
    assert_unchanged(g, g.index(g.input(3, 3), indices(g)))


@pytest.mark.parametrize(
    ("row", "expected"),
    [([0, 1, 2, 3], ["arange", "unsqueeze"]), ([7, 7, 7, 7], ["full"]), ([0, 1, 3, 2], ["tensor", "slice"])],
)
@pytest.mark.parametrize("length", [3, 6])
def test_the_start_of_a_table(g, row, expected, length):
    end = sizes.expression(sizes.apply("size", sizes.symbol_of(g.input(length)), 0))
    assert types(fused(g, g.slice(g.tensor(np.array([row]), dtype="int64"), dim=1, end=end))) == expected


def test_axes_of_one_name_count_as_equal():
    first, second = sympy.symbols("s0 s1", integer=True)
    for names, expected in ((("t", "t"), ["clone"]), (("t", "u"), ["add"])):
        x = value(first)
        total = node("add", input=x, other=0, like=value(second))
        result = graph([x], [total], [out(total)])
        fuse_patterns(result, [], dict(zip((first, second), names, strict=True)))
        assert types(result.nodes) == expected


def test_patterns_apply_inside_a_branch(g):
    x, condition = g.input(4), value(dtype="bool")
    choice = branch(condition, g.nodes, [g.mul(x, g.sigmoid(x))], [], [x])
    fuse_patterns(graph([x, condition], [choice], choice.outputs), [], {})
    assert types(choice.bodies[0].nodes) == ["silu"]
