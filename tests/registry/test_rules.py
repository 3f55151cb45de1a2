"""Weight rules, applied to small arrays."""

import numpy as np
import pytest

from transplant.registry.rules import COPY, Rule
from transplant.registry.values import Value

pytestmark = pytest.mark.unit

MATRIX = np.arange(12).reshape(6, 2)


def test_a_pattern_rearranges_with_the_given_lengths():
    transfer = Rule("(groups rows) columns -> columns groups rows")(Value.constant(MATRIX), groups=3)
    np.testing.assert_array_equal(transfer.read(), MATRIX.T.reshape(2, 3, 2))


def test_the_tag_is_applied_first_then_the_blocks_and_then_the_pattern():
    transfer = Rule("a b -> b a", blocks=(3, (1, 0)))(Value.constant(MATRIX.T).permute([1, 0]))
    np.testing.assert_array_equal(transfer.read(), MATRIX[[2, 3, 0, 1]].T)


def test_several_tensors_are_summed_or_stacked():
    values = Value.constant(MATRIX), Value.constant(MATRIX * 10)
    np.testing.assert_array_equal(Rule(merge="sum")(*values).read(), MATRIX * 11)
    np.testing.assert_array_equal(Rule(merge="stack")(*values).read(), [MATRIX, MATRIX * 10])


def test_only_the_same_rule_on_the_same_view_gives_the_same_variable():
    weight = Value.constant(MATRIX)
    assert COPY(weight).identity == Rule()(weight.permute([0, 1])).identity
    others = COPY(weight.permute([1, 0])), COPY(Value.constant(MATRIX)), Rule("a b -> b a")(weight)
    assert COPY(weight).identity not in {transfer.identity for transfer in others}


def test_a_rule_describes_itself():
    assert str(COPY) == "as it is"
    assert str(Rule("a b -> b a", (3, (1, 0, 2)), "stack")) == "blocks (1, 0, 2) of 3, a b -> b a, stack"
