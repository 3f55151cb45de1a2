"""The glob patterns by which a captured spec lists its ignored and frozen tensors."""

from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from transplant.capture.to_spec import covering_patterns

pytestmark = pytest.mark.unit

KEYS = st.lists(st.sampled_from(["a", "ab", "0", "[0]", "*"]), min_size=1, max_size=3).map(".".join)


def test_the_widest_prefix_is_used():
    assert covering_patterns(["a.x", "a.b.y", "b.x"], excluded=["b.y"]) == ["a.*", "b.x"]
    assert covering_patterns(["a.x", "b.x"], excluded=[]) == ["*"]


@given(st.dictionaries(KEYS, st.booleans()))
def test_patterns_match_exactly_the_wanted_keys(is_wanted):
    wanted = [key for key in is_wanted if is_wanted[key]]
    patterns = covering_patterns(wanted, excluded=is_wanted.keys() - wanted)
    assert [key for key in is_wanted if any(fnmatchcase(key, pattern) for pattern in patterns)] == wanted
