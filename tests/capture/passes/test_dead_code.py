"""Dead code removal, graph in and graph out."""

import pytest
from helpers.ir_graphs import branch, graph, loop, node, out, types, value

from transplant.capture.passes.dead_code import remove_dead_code
from transplant.ir import sizes

pytestmark = pytest.mark.unit
X, CONDITION = value(3), value(dtype="bool")


def length_of(tensor):
    return sizes.apply("size", sizes.symbol_of(tensor), 0)


def pruned(nodes, *outputs):
    result = graph([X, CONDITION], nodes, outputs)
    remove_dead_code(result)
    return result.nodes


def test_a_node_stays_if_only_its_size_is_read():
    dead, measured = node("exp", input=X), node("relu", input=X)
    scaled = node("mul", input=X, other=sizes.expression(length_of(out(measured))))
    assert pruned([dead, measured, scaled], out(scaled)) == [measured, scaled]


def test_an_unread_result_of_a_branch_goes_with_all_that_only_it_needs():
    before = node("cos", input=X)
    relu, exp = node("relu", input=X), node("exp", input=out(before))
    choice = branch(CONDITION, [exp, relu], [out(exp), out(relu)], [], [X, X])
    read = choice.outputs[1]
    assert pruned([before, choice], read) == [choice]
    assert choice.outputs == [read]
    assert [(types(arm.nodes), list(arm.outputs.values())) for arm in choice.bodies] == [
        (["relu"], [out(relu)]),
        ([], [X]),
    ]


@pytest.mark.parametrize(
    ("arm", "is_select"),
    [
        ([node("relu", input=X)], True),
        ([node("div", input=X, other=2)], True),
        ([node("div", input=X, other=X)], False),
        ([node("exp", input=X)], False),
        ([node("mul", input=X, other=sizes.expression(sizes.apply("+", 6, length_of(X))))], True),
        ([node("mul", input=X, other=sizes.expression(sizes.apply("//", 6, length_of(X))))], False),
        ([node("relu", input=X, like=value(4))], False),
    ],
    ids=["relu", "constant divisor", "tensor divisor", "overflow", "size", "size as divisor", "other shape"],
)
def test_only_a_safe_branch_becomes_a_select(arm, is_select):
    choice = branch(CONDITION, arm, [out(arm[-1])], [], [X])
    pruned([choice], *choice.outputs)
    assert choice.arguments.get("select", False) is is_select


@pytest.mark.parametrize(("count", "is_select"), [(6, True), (7, False)])
def test_only_a_small_branch_becomes_a_select(count, is_select):
    chain = [node("neg", input=X)]
    while len(chain) < count:
        chain.append(node("neg", input=out(chain[-1])))
    choice = branch(CONDITION, chain, [out(chain[-1])], [], [X])
    pruned([choice], *choice.outputs)
    assert choice.arguments.get("select", False) is is_select


def test_a_loop_keeps_what_its_result_and_its_condition_need():
    initial_values = [value(3) for _ in range(5)]
    result, step, rate, counter, unused = (value(3) for _ in range(5))
    body = [
        node("add", input=result, other=step),
        node("mul", input=step, other=rate),  # `rate` is needed only through `step`.
        node("neg", input=rate),
        node("sub", input=counter, other=1),
        node("exp", input=unused),
    ]
    test = node("gt", input=out(body[3]), other=0, like=CONDITION)
    inputs = [result, step, rate, counter, unused]
    repeated = loop(CONDITION, initial_values, inputs, [*body, test], [out(test), *map(out, body)])
    pruned([repeated], repeated.outputs[0])
    assert repeated.arguments["carried"] == initial_values[:4]
    assert len(repeated.outputs) == 4
    assert list(repeated.bodies[0].inputs.values()) == inputs[:4]
    assert types(repeated.bodies[0].nodes) == ["add", "mul", "neg", "sub", "gt"]
