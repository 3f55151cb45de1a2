"""The inference graph's structure, its text form and its verifier."""

import numpy as np
import pytest

from transplant.export.ir.graph import (
    InferenceGraph,
    OpNode,
    OpValue,
    can_fuse_into,
    constant,
    memory_key,
    reshape_operand_for,
)
from transplant.export.ir.inspection import to_text, verify, verify_replacement

pytestmark = pytest.mark.unit


def apply(op, *inputs, **attrs):
    return OpNode(op, list(inputs), attrs, [OpValue("float32", inputs[0].shape)], "layer").output


@pytest.fixture
def x():
    return OpValue("float32", (None, 3))


def test_nodes_come_after_their_inputs_and_unread_ones_are_gone(x):
    shared = apply("Exp", x)
    apply("Cos", shared)
    graph = InferenceGraph([x], [apply("AddV2", apply("Sin", shared), shared)])
    assert [node.op for node in graph.nodes()] == ["Exp", "Sin", "AddV2"]


def test_a_graph_may_be_deeper_than_the_recursion_limit(x):
    y = x
    for _ in range(3000):
        y = apply("Neg", y)
    assert len(InferenceGraph([x], [y]).nodes()) == 3000


def test_a_cycle_is_refused(x):
    first = apply("Exp", x)
    first.node.inputs = [apply("Sin", first)]
    with pytest.raises(ValueError, match="depends on its own result"):
        InferenceGraph([x], [first]).nodes()


def test_a_weight_and_its_transpose_count_as_one_with_two_uses(x):
    array = np.ones((3, 3), "float32")
    weight, transposed, other = constant(array), constant(array.T), constant(array.copy())
    InferenceGraph([x], [apply("MatMul", x, w) for w in (weight, transposed, other)]).count_uses()
    assert (x.uses, weight.uses, transposed.uses, other.uses) == (3, 2, 2, 1)


def test_only_a_single_reader_may_fuse_into_a_node_without_activation(x):
    once, twice, activated = apply("Conv", x), apply("Conv", x), apply("Conv", x, activation="Relu")
    InferenceGraph([x], [once, twice, twice, activated]).count_uses()
    assert [can_fuse_into(y, "Conv") for y in (once, twice, activated)] == [True, False, False]


def test_the_memory_key_ignores_axes_of_length_one_but_not_the_order():
    array = np.ones((2, 3))
    assert memory_key(array) == memory_key(array[None, :, None])
    assert memory_key(array) not in (memory_key(array.T), memory_key(array.copy()))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((2, 3), [2, 3]), ((None, 3), [-1, 3]), ((None, None), None), ((None, 0), None), (None, None)],
)
def test_the_constant_for_a_reshape(shape, expected):
    result = reshape_operand_for(OpValue("float32", shape))
    assert (result and result.array.tolist()) == expected


def test_a_copy_leaves_the_node_as_it_was(x):
    node = apply("Conv", x, padding="SAME").node
    copy = node.copy(activation="Relu")
    assert (node.attrs, copy.attrs) == ({"padding": "SAME"}, {"padding": "SAME", "activation": "Relu"})
    assert node.output.node is node and copy.output.node is copy


def test_text_shows_short_constants_and_hides_types(x):
    y = apply("Mul", apply("Sum", x, constant([1], "int32"), T="float32", keep_dims=True), constant([1, 2], "float32"))
    assert to_text(InferenceGraph([x], [y])).splitlines() == [
        "graph(v0: float32[?, 3]):",
        "  v1: float32[?, 3] = Sum(v0, [1], keep_dims=True)  # layer",
        "  v2: float32[?, 3] = Mul(v1, float32[2])  # layer",
        "  return v2",
    ]


def test_text_shows_quantization_parameters():
    x = OpValue("int8", (2,), scales=np.float32([0.5]), zero_point=-3)
    assert "v0: int8[2]{scale=0.5, zero_point=-3}" in to_text(InferenceGraph([x], [x]))


def test_a_body_may_not_read_a_value_of_the_outer_graph(x):
    y = apply("If", x)
    y.node.bodies = [InferenceGraph([], [apply("Neg", x)])]
    with pytest.raises(ValueError, match="Neg in 'layer' reads a value that nothing in its graph computes"):
        verify(InferenceGraph([x], [y]))


def test_a_constant_must_match_its_type_and_int4_is_packed():
    verify(InferenceGraph([], [OpValue("int4", (2, 8), np.zeros((2, 4), "uint8"))]))
    for wrong in (OpValue("int4", (2, 8), np.zeros((2, 8), "uint8")), OpValue("float32", (2,), np.zeros(2))):
        with pytest.raises(ValueError, match="reads a constant that is no"):
            verify(InferenceGraph([], [wrong]))


def test_a_replacement_may_know_more_of_the_shape_but_not_contradict_it(x):
    verify_replacement({x: OpValue("float32", (2, 3))})
    verify_replacement({x: OpValue("float32", None)})
    for wrong in (OpValue("float32", (2, 4)), OpValue("float32", (3,)), OpValue("int32", (None, 3))):
        with pytest.raises(ValueError, match="in place of"):
            verify_replacement({x: wrong})
