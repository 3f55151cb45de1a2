"""Translating exported operators, in whole conversions."""

import torch
from helpers.conversion_checks import converted, function


def test_an_operator_with_several_results_of_which_only_a_size_is_read():
    model = function(lambda x: x * torch.unique(x.round(), return_counts=True)[1].shape[0])
    converted(model, torch.randn(4, 3), on=[torch.randn(6, 3) * 4])
