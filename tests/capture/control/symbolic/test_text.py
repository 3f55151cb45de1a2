"""A text with a placeholder compares as the formatted number would."""

import types

import pytest
import sympy
import torch

from transplant.capture.control.signals import TraceRefusal
from transplant.capture.control.symbolic.text import SymbolicTexts, mask_placeholders

pytestmark = pytest.mark.unit


class Seven(torch.SymInt):
    """A symbolic integer on a path where it is 7."""

    def __init__(self):
        self.node = types.SimpleNamespace(expr=sympy.Symbol("u0"))

    def __eq__(self, other):
        return other == 7


@pytest.mark.parametrize("format_spec", ["", "d", "03d", ">3", "+"])
@pytest.mark.parametrize("plain", ["task7", "task007", "task  7", "task+7", "task8", "task", "taskx", "other7"])
def test_equality_is_that_of_the_real_text(format_spec, plain):
    texts = SymbolicTexts()
    symbolic = "task" + texts.placeholder(Seven(), format_spec)
    assert (
        texts.are_equal(symbolic, plain)
        == texts.are_equal((plain,), (symbolic,))
        == (f"task{7:{format_spec}}" == plain)
    )


def test_two_numbers_without_a_separator_are_refused():
    texts = SymbolicTexts()
    with pytest.raises(TraceRefusal):
        texts.are_equal(texts.placeholder(Seven()) * 2, "77")


def test_only_a_call_that_may_look_at_the_digits_is_refused():
    texts = SymbolicTexts()
    text = f"got {texts.placeholder(Seven())}"
    for harmless in (print, ValueError, ", ".join):
        texts.check_call(harmless, [text])
    texts.check_call(len, "no placeholder")
    with pytest.raises(TraceRefusal):
        texts.check_call(text.startswith, "got 1")
    assert mask_placeholders(text) == "got ?"
