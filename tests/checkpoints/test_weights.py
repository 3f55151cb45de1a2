import warnings

import pytest
import torch
from helpers.checkpoint_forms import prefixed
from torch import nn
from torch.nn.utils import parametrizations, prune

from transplant.checkpoints import Expected, Weights, account, read
from transplant.errors import CheckpointError

pytestmark = pytest.mark.unit

METHODS = {
    "old_weight_norm": nn.utils.weight_norm,
    "new_weight_norm": parametrizations.weight_norm,
    "whole_weight_norm": lambda layer: nn.utils.weight_norm(layer, dim=None),
    "last_axis_weight_norm": lambda layer: parametrizations.weight_norm(layer, dim=2),
    "old_spectral_norm": nn.utils.spectral_norm,
    "new_spectral_norm": parametrizations.spectral_norm,
    "last_axis_spectral_norm": lambda layer: nn.utils.spectral_norm(layer, dim=2),
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.4),
    "pruned_weight_norm": lambda layer: prune.l1_unstructured(nn.utils.weight_norm(layer), "weight_v", 0.4),
}


def trained(method, layer_class=nn.Conv1d):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        layer = METHODS[method](layer_class(5, 5, 3, bias=False))  # square, so that no shape tells the axis
        for parameter in layer.parameters():
            parameter.normal_()
        for _ in range(2):  # each hook refreshes its tensor
            layer.eval()(torch.ones(1, 5, 7))
    return layer


@pytest.mark.parametrize("layer_class", [nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize("method", METHODS)
def test_folded_weights_are_pytorchs(method, layer_class, tmp_path):
    layer = trained(method, layer_class)
    stored = prefixed("module.conv.", layer.state_dict())
    torch.save(stored, tmp_path / "w")
    weights = read(tmp_path / "w").select(["conv.weight"], transposed=["conv.weight"] * layer.transposed)
    assert torch.equal(weights["conv.weight"], layer.weight)
    assert weights.shapes["conv.weight"] == (5, 5, 3)
    assert set(weights.stored_keys("conv.weight")) == set(stored)
    assert any(note.startswith("Folded") for note in weights.notes)
    assert account(weights, {"conv.weight": Expected((5, 5, 3), "")}) == []


@pytest.mark.parametrize("method", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize(("saved", "loaded"), [("old", "new"), ("new", "old")])
def test_one_spelling_loads_into_the_other(method, saved, loaded):
    source, target = trained(f"{saved}_{method}"), trained(f"{loaded}_{method}")
    weights, state = Weights(source.state_dict()), target.state_dict()
    for key, tensor in state.items():
        tensor.copy_(weights[key])
    x = torch.randn(2, 5, 7)
    assert torch.equal(target(x), source(x))
    assert account(weights, {key: Expected(tuple(value.shape), "") for key, value in state.items()}) == []


def test_lookalike_names_are_not_folded():
    assert "bias" not in Weights({"bias_g": torch.ones(3, 4), "bias_v": torch.ones(3, 4)})


def test_floats_are_converted_on_access():
    weights = Weights({"big": torch.tensor([1e300], dtype=torch.double), "ids": torch.tensor([7]), "extra": "text"})
    assert weights.shapes == {"big": (1,), "ids": (1,)}
    assert "big" in weights
    assert weights["ids"].dtype == torch.int64
    with pytest.raises(CheckpointError, match=r"'big'.*too large for float32"):
        weights["big"]
    with pytest.raises(CheckpointError, match="meta tensor at 'w'"):
        Weights({"w": torch.ones(1, device="meta")})


@pytest.mark.parametrize("zipped", [True, False])
def test_only_the_same_view_is_the_same_tensor(zipped, tmp_path):
    square = torch.arange(4.0).reshape(2, 2).half()
    views = {"a": square, "b": square[:], "t": square.t(), "copy": square.clone(), "0": square[0], "1": square[1]}
    torch.save(views, tmp_path / "w", _use_new_zipfile_serialization=zipped)
    weights = read(tmp_path / "w").select(["a"])
    assert [weights.canonical(key) for key in views] == ["a", "a", "t", "copy", "0", "1"]


@pytest.mark.parametrize("present", ["a", "b", "c", "ac", "abc"])
def test_any_members_of_a_tie_may_be_in_the_file(present):
    loose = Weights({key: torch.tensor([1.0, -2.0]) for key in present})
    weights = loose.with_ties({"b": "a", "c": "b", "absent": "also absent"})
    assert {key: value.tolist() for key, value in weights.items()} == {key: [1, -2] for key in "abc"}
    assert len({weights.canonical(key) for key in "abc"}) == 1
    assert len(account(weights, {"a": Expected((2,), "")})) == (len(present) > 1)
    assert list(loose) == list(present)


def test_tied_tensors_that_differ():
    with pytest.raises(CheckpointError, match="different values for 'a' and 'b'"):
        Weights({"a": torch.ones(2), "b": torch.zeros(2)}).with_ties({"b": "a"})


@pytest.mark.parametrize("dim", [0, 1])
def test_a_spectral_norm_along_another_axis_of_equal_length_is_not_guessed(dim):
    torch.manual_seed(0)
    layer = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Conv1d(7, 7, 3), dim=dim).eval()
    weights = Weights(layer.state_dict())
    if dim == 0:
        torch.testing.assert_close(weights["weight"], layer.weight)
        return
    with pytest.raises(CheckpointError, match="dim=1"):
        weights["weight"]
