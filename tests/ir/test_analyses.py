"""The questions that a graph answers about its nodes."""

from types import SimpleNamespace

import pytest
from helpers.ir_graphs import branch, graph, loop, node, out, value

from transplant.ir import sizes, walk_nodes

pytestmark = pytest.mark.unit
X, CONDITION = value(3), value(dtype="bool")


def chain(*steps, start=X):
    nodes = []
    for layer_type, arguments in steps:
        nodes.append(node(layer_type, input=out(nodes[-1]) if nodes else start, **arguments))
    return nodes


def graph_of(*nodes):
    return graph([X, CONDITION], nodes, nodes[-1].outputs)


def size_of(tensor):
    return sizes.expression(sizes.apply("size", sizes.symbol_of(tensor), 0))


def test_a_size_is_read_but_is_no_operand():
    measured, dead = node("relu", input=X), node("exp", input=X)
    scaled = node("mul", input=X, other=size_of(out(measured)))
    assert (list(scaled.operands()), list(scaled.reads())) == ([X], [X, out(measured)])
    assert graph_of(measured, dead, scaled).live_nodes() == [measured, scaled]


def test_a_body_reads_only_the_outer_values_that_its_results_need():
    carried, needed, unneeded, returned = (value(3) for _ in range(4))
    total, dead = node("add", input=carried, other=needed), node("exp", input=unneeded)
    repeated = loop(CONDITION, [X], [carried], [total, dead], [returned, out(total)])
    assert list(repeated.operands()) == [CONDITION, X, needed, returned]
    assert list(walk_nodes([repeated])) == [total, dead, repeated]


def test_a_shape_inside_a_list_is_spliced_in():
    shape = sizes.expression(sizes.apply("shape", sizes.symbol_of(X)))
    tensor = SimpleNamespace(shape=(4, 5))
    reshape = node("reshape", input=X, shape=[1, shape, size_of(X), [2]])
    assert reshape.resolve(lambda _: tensor) == {"input": tensor, "shape": [1, 4, 5, 4, [2]]}


def test_the_nodes_before_a_choice_end_at_a_layer_with_weights():
    nodes = chain(("relu", {}), ("Linear", {}), ("div", {"other": 3}), ("gt", {"other": 0}), ("neg", {}))
    assert graph_of(*nodes).before_choices() == set(nodes[2:4])


def test_whether_a_node_chooses_may_depend_on_its_arguments():
    assert not graph_of(*chain(("exp", {}), ("div", {"other": 3}))).before_choices()
    rounding = chain(("exp", {}), ("div", {"other": 3, "rounding_mode": "floor"}))
    assert graph_of(*rounding).before_choices() == set(rounding)


def test_a_choice_is_followed_back_through_a_branch():
    before, aside = node("exp", input=X), node("cos", input=X)
    inner = node("neg", input=out(before))
    choice = branch(CONDITION, [inner], [out(inner)], [], [X])
    test = node("gt", input=out(choice), other=0)
    assert graph_of(before, aside, choice, test).before_choices() == {before, inner, test}


def test_the_nodes_before_a_nan_test_include_layers_with_weights():
    nodes = chain(("relu", {}), ("Linear", {}), ("isnan", {}), ("logical_not", {}))
    assert graph_of(*nodes).before_nan_tests() == set(nodes[:3])


def test_only_a_comparison_with_itself_tests_for_nan():
    relu = node("relu", input=X)
    with_itself, with_another = (node("ne", input=out(relu), other=other) for other in (out(relu), X))
    assert graph_of(relu, with_itself).before_nan_tests() == {relu, with_itself}
    assert not graph_of(relu, with_another).before_nan_tests()


def test_a_nan_test_inside_a_branch_marks_the_branch_and_its_operands():
    before = node("relu", input=X)
    test, other_arm = node("isnan", input=out(before)), node("gt", input=X, other=0)
    choice = branch(CONDITION, [test], [out(test)], [other_arm], [out(other_arm)])
    assert graph_of(before, choice).before_nan_tests() == {before, test, other_arm, choice}


def test_a_size_carries_no_nan():
    measured = node("relu", input=X)
    nodes = chain(("mul", {"other": size_of(out(measured))}), ("isnan", {}))
    assert graph_of(measured, *nodes).before_nan_tests() == set(nodes)


@pytest.mark.parametrize(("dtype", "selects"), [("bool", True), ("int64", False)])
def test_only_indexing_with_a_mask_selects(dtype, selects):
    nodes = chain(("relu", {}), ("index", {"indices": [value(3, dtype=dtype)]}), ("neg", {}))
    assert graph_of(*nodes).after_selections() == (set(nodes[1:]) if selects else set())


def test_a_selection_reaches_through_a_size_and_through_a_branch():
    found, aside = node("nonzero", input=X), node("cos", input=X)
    ones = node("ones", size=[size_of(out(found))])
    choice = branch(CONDITION, [ones], [out(ones)], [], [X])
    after = node("neg", input=out(choice))
    assert graph_of(found, aside, choice, after).after_selections() == {found, ones, choice, after}
