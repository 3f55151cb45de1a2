"""`PreparedModule` and `ParameterGuard` change the caller's module only for the length of a block."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from transplant.capture.module import normalize
from transplant.capture.module.parameter_guard import ParameterGuard
from transplant.capture.module.prepared import PreparedModule

pytestmark = pytest.mark.unit


def test_the_module_is_prepared_only_inside_applied():
    model = nn.Linear(2, 2).half()
    prepared = PreparedModule(model)
    with prepared.applied():
        assert (model.training, model.weight.dtype) == (False, torch.float32)
        with prepared.applied(as_given=True):
            assert (model.training, model.weight.dtype) == (False, torch.half)
        assert model.weight.dtype == torch.float32
    assert (model.training, model.weight.dtype) == (True, torch.half)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_reparametrization_is_folded_only_inside_applied(wrap):
    model = wrap(nn.Linear(2, 2))
    keys, was_parametrized = list(model.state_dict()), parametrize.is_parametrized(model)
    prepared = PreparedModule(model)
    with prepared.applied():
        assert prepared.weights().keys() == {"weight", "bias"}
    assert prepared.folded_paths == ["the model"]
    assert (list(model.state_dict()), parametrize.is_parametrized(model)) == (keys, was_parametrized)


def test_writes_are_rolled_back_even_after_an_error():
    model = nn.BatchNorm1d(2)
    with pytest.raises(ZeroDivisionError), PreparedModule(model).rolled_back():
        model.running_mean.add_(1)
        model.weight.data = torch.zeros(2)
        model.cache = 1
        raise ZeroDivisionError
    assert not model.running_mean.any() and model.weight.all() and not hasattr(model, "cache")


def test_the_guard_restores_a_parameter_that_is_written_through_a_view():
    model = nn.LayerNorm(2)
    with torch.no_grad(), ParameterGuard(model) as guard:
        model.weight[1:].mul_(5)
        assert model.weight.tolist() == [1, 5]
    assert model.weight.tolist() == [1, 1]
    assert [id(tensor) for tensor in guard.written] == [id(model.weight)]


def test_finfo_keeps_the_numbers_of_the_original_dtype():
    model = nn.Linear(2, 2).half()
    prepared = PreparedModule(model)

    def epsilon():
        return torch.finfo(model.weight.dtype).eps

    with prepared.applied(as_given=True):
        epsilon()
    with prepared.applied():
        assert (epsilon(), torch.finfo(model.weight.dtype).eps) == (2**-10, 2**-23)


def test_tied_keys_and_their_aliases():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    both = ("0.weight", "1.weight")
    assert normalize.tied_keys(model) == {"1.weight": "0.weight"}
    assert normalize.key_aliases(model) == {"0.weight": both, "0.bias": ("0.bias",), "1.weight": both}
