import difflib

import pytest
import torch

from transplant.checkpoints import Expected, Weights, account
from transplant.errors import CheckpointError

pytestmark = pytest.mark.unit

ANY = Expected(None, "")


def refusal(tensors, expected, ignore=()):
    with pytest.raises(CheckpointError) as caught:
        account(Weights(tensors), expected, ignore)
    return str(caught.value)


def test_all_faults_are_listed_together():
    tensors = {
        "conv_1.weight": torch.ones(2),
        "head.weight": torch.ones(2, 15),
        "bn.bias": torch.tensor([0, torch.nan, torch.inf]),
        "big": torch.tensor([1e300], dtype=torch.double),
    }
    expected = {
        "conv1.weight": Expected((2,), "config.yaml:3: conv1 (Conv2d)"),
        "head.weight": Expected((2, 16), "config.yaml:9: head (Linear)"),
        "bn.bias": ANY,
        "big": ANY,
    }
    message = refusal(tensors, expected)
    assert "conv1.weight [config.yaml:3: conv1 (Conv2d)] Did you mean 'conv_1.weight'?" in message
    assert "Not used by the model (1):\n  conv_1.weight" in message
    assert "the file has (2, 15), the model needs (2, 16) [config.yaml:9: head (Linear)]" in message
    assert "bn.bias: 1 NaN and 1 infinite of 3 values" in message
    assert "too large for float32" in message
    assert "'conv_1' has the tensors that the model's 'conv1' lacks" in message
    assert "ignore: ['conv_1.weight']" not in message


@pytest.mark.parametrize(
    ("unused", "pattern"),
    [
        (["aux.fc.weight", "aux.fc.bias"], "aux.*"),
        (["body.extra.weight", "body.extra.bias"], "body.extra.*"),
        (["body.step", "body.epoch"], "body.step"),
        (["aux.weight"], "aux.weight"),
    ],
)
def test_the_suggested_pattern_covers_a_submodule_but_no_needed_tensor(unused, pattern):
    tensors = {key: torch.randn(2) for key in ["body.conv.weight", *unused]}
    assert f"ignore: ['{pattern}']" in refusal(tensors, {"body.conv.weight": ANY})


def test_infinities_can_be_allowed_but_nans_cannot():
    mask = {"mask": Expected(None, "", may_be_infinite=True)}
    assert account(Weights({"mask": torch.tensor([-torch.inf, torch.inf])}), mask) == []
    assert account(Weights({"large": torch.full((4,), 3e38)}), {"large": ANY}) == []
    assert "1 NaN" in refusal({"mask": torch.tensor([torch.nan])}, mask)


def test_batch_counters_are_optional_on_both_sides():
    assert account(Weights({"a.num_batches_tracked": torch.tensor(3)}), {"b.num_batches_tracked": ANY}) == []


def test_aliases_and_ignored_tensors_are_counted():
    weight = torch.ones(2)
    tensors = {"a": weight, "b": weight, "aux.0": torch.ones(1), "aux.1": torch.tensor(torch.nan), "x[0]": weight + 1}
    assert account(Weights(tensors), {"b": ANY}, ["aux.*", "x[0]", "typo"]) == [
        "Skipped 1 key for tensors that are already loaded under another key.",
        "Ignored 3 tensors that the model does not use: 'aux.0', 'aux.1', 'x[0]'.",
        "No unused tensor matches 'typo' in `ignore`.",
    ]


def test_ignoring_excuses_no_missing_tensor_and_an_equal_copy_is_no_alias():
    assert "Missing" in refusal({}, {"a": ANY}, ["*"])
    assert "Not used" in refusal({"a": torch.ones(2), "b": torch.ones(2)}, {"a": ANY})


def test_long_lists_are_shortened_and_few_pairs_are_compared(monkeypatch):
    compared, ratio = [], difflib.SequenceMatcher.ratio
    monkeypatch.setattr(difflib.SequenceMatcher, "ratio", lambda self: compared.append(1) or ratio(self))
    tensors = {f"blocks.{i}.kernel": torch.ones(1) for i in range(10_000)}
    message = refusal(tensors, {f"block.{i}.kernel": ANY for i in range(10_000)})
    assert "block.7.kernel Did you mean 'blocks.7.kernel'?" in message
    assert message.count("and 9,988 more") == 2
    assert len(compared) < 1000
