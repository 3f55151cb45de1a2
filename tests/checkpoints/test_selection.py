from pathlib import Path

import pytest
import torch
from helpers.checkpoint_forms import net, prefixed
from hypothesis import given
from hypothesis import strategies as st

from transplant.checkpoints import Checkpoint, Expected, account
from transplant.errors import CheckpointError

pytestmark = pytest.mark.unit

MODEL, EMA = net(0).state_dict(), net(1).state_dict()
EXPECTED = {key: Expected(None, "") for key in MODEL}


def select(sets, wanted=MODEL, key=None):
    return Checkpoint(Path("model.pth"), sets).select(wanted, key)


@given(st.lists(st.sampled_from(["module.", "_orig_mod.", "net.", "model.", "features.", "0."]), max_size=5))
def test_any_stack_of_prefixes(stack):
    prefix = "".join(stack)
    weights = select({"": prefixed(prefix, MODEL)})
    assert list(weights) == list(MODEL)
    assert weights.stored_keys("head.bias") == (prefix + "head.bias",)
    assert weights.notes == [f"Stripped the prefix '{prefix}'."] * bool(prefix)


@pytest.mark.parametrize(
    ("stored", "wanted", "result"),
    [
        ("features.module.0.w features.module.1.w", "features.0.w", "features.0.w features.1.w"),
        ("a._checkpoint_wrapped_module.w b._orig_mod.w", "a.w", "a.w b.w"),
        ("model.model.0.w model.model.1.w", "model.0.w", "model.0.w model.1.w"),
        ("model.0.w", "model.0.w", "model.0.w"),
        ("module.a.w", "module.a.w", "module.a.w"),
        ("net.module.a.w", "module.a.w", "module.a.w"),
        ("module.module.a module.b", "module.a b", "module.a b"),
        ("module.a.module.w module.b.module.w", "a.module.w", "a.module.w b.module.w"),
        ("w sub.w", "w", "w sub.w"),
        ("a.w a.module.w", "a.w", "a.w a.module.w"),
        ("module._orig_mod.net.w", "", "net.w"),
    ],
)
def test_wrappers_go_and_the_models_own_names_stay(stored, wanted, result):
    weights = select({"": {key: torch.tensor(i) for i, key in enumerate(stored.split())}}, wanted.split())
    assert [(key, int(value)) for key, value in weights.items()] == [(key, i) for i, key in enumerate(result.split())]


@pytest.mark.parametrize(
    ("sets", "keys"),
    [
        ({"model": MODEL, "ema": EMA}, ["model", "ema"]),
        ({"model": MODEL, "ema.shadow": prefixed("module.", EMA)}, ["model", "ema.shadow.module"]),
        ({"": prefixed("net.", MODEL) | prefixed("ema_net.", EMA)}, ["net", "ema_net"]),
        ({"": prefixed("module.", MODEL) | prefixed("ema.module.", EMA)}, ["module", "ema.module"]),
        ({"sd": prefixed("net.", MODEL) | prefixed("ema.", EMA)}, ["sd.net", "sd.ema"]),
    ],
)
def test_equal_fits_are_refused_and_the_offered_keys_work(sets, keys):
    with pytest.raises(CheckpointError, match=f"--key {keys[0]} or --key {keys[1]}"):
        select(sets)
    for key, original in zip(keys, (MODEL, EMA), strict=True):
        weights = select(sets, key=key)
        assert account(weights, EXPECTED) == []
        assert torch.equal(weights["head.weight"], original["head.weight"])


@pytest.mark.parametrize("key", ["ema", "ema.", "run.sd.module.ema"])
def test_a_prefix_can_be_named_in_short(key):
    weights = select({"run.sd": prefixed("module.net.", MODEL) | prefixed("module.ema.", EMA)}, key=key)
    assert weights.set_name == "run.sd"
    assert torch.equal(weights["head.weight"], EMA["head.weight"])


def test_equal_sets_and_worse_fits_are_no_rivals():
    copy = {key: value.clone() for key, value in MODEL.items()}
    weights = select({"model": MODEL, "copy": copy, "head": {"head.bias": torch.ones(2)}})
    assert weights.notes == ["Used the weights under 'model', not those under 'copy', 'head'."]


def test_without_wanted_keys_the_largest_set_is_taken():
    assert select({"": {"best": torch.ones(1)}, "model": MODEL}, []).set_name == "model"
    with pytest.raises(CheckpointError, match="--key ema"):
        select({"model": MODEL, "ema": EMA}, [])


def test_an_unknown_key():
    with pytest.raises(CheckpointError, match=r"no set or prefix 'emma'.*'model', 'ema'"):
        select({"model": MODEL, "ema": EMA}, key="emma")


def test_tensors_outside_the_prefix_are_unused_unless_it_was_asked_for():
    sets = {"": prefixed("net.", MODEL) | {"loss.weight": torch.ones(2), "alias": MODEL["head.bias"]}}
    with pytest.raises(CheckpointError, match=r"(?s)Not used by the model \(1\):\s+loss.weight.*--key"):
        account(select(sets), EXPECTED)
    assert len(account(select(sets), EXPECTED, ["loss.*"])) == 2
    assert account(select(sets, key="net"), EXPECTED) == []
