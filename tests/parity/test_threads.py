"""The verdict does not depend on how many cores the machine has."""

import pytest
import torch
import torch.nn.functional as F
from helpers.conversion_checks import Net, converted, from_own_spec

import transplant


@pytest.fixture
def seven_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(7)  # does not divide the channels, so two threads share a plane
    yield
    torch.set_num_threads(before)


def unpool_overlapping_windows(m, x):
    pooled, indices = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    return F.max_unpool2d(m.mix(pooled), indices, 2)


def test_repeated_indices_convert_on_many_threads(seven_threads, tmp_path):
    model = Net(unpool_overlapping_windows, mix=torch.nn.Conv2d(16, 16, 1))
    result = converted(model, torch.randn(1, 16, 90, 118))
    from_own_spec(result, model, tmp_path).save(tmp_path / "model.keras")
    assert torch.get_num_threads() == 7


def test_threads_come_back_after_an_error(seven_threads):
    with pytest.raises(transplant.TransplantError, match="fails on the example"):
        transplant.convert(torch.nn.Linear(3, 5), (torch.randn(2, 4),))
    assert torch.get_num_threads() == 7
