"""Numbers that are written into a formula must suit what the formula does with them."""

import pytest
import torch
from helpers.conversion_checks import converted, function
from torch.nn import functional


def test_the_root_of_a_norm_before_a_choice():
    """The exponent `1 / ord` is a quotient of two constants, which no kernel can take."""
    converted(function(lambda x: torch.linalg.vector_norm(x, 3, dim=1).argmax()), torch.randn(4, 5))


@pytest.mark.parametrize("padding_idx", [1, -2])
def test_the_padding_row_of_a_table_with_a_dynamic_length(padding_idx):
    model = function(lambda ids, table: functional.embedding(ids % 3, table, padding_idx))
    ids = torch.arange(6)
    converted(model, ids, torch.randn(4, 2), shapes=[None, ("rows", 2)], on=[ids, torch.randn(7, 2)])
