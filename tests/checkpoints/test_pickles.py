"""Pickles are read as data, and plain values are rebuilt from that."""

import io
import pickle
from collections import OrderedDict
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from transplant.checkpoints.pickles import InertUnpickler, entries_of
from transplant.checkpoints.plain_values import NeedsCode, plain_value
from transplant.checkpoints.selection import model_keys_for, shared_prefix
from transplant.checkpoints.storage import checked_slice, same_values, strided_view, tensor_from_bytes
from transplant.checkpoints.weight_sets import WeightSets

pytestmark = pytest.mark.unit

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.binary(min_size=1, max_size=3),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.sampled_from(["a", "é", 3]), inner),
    max_leaves=6,
)


def inert(value, protocol=2):
    return InertUnpickler(io.BytesIO(pickle.dumps(value, protocol))).value


@given(VALUES, st.integers(2, 5))
def test_plain_values_come_back(value, protocol):
    assert plain_value(inert(value, protocol)) == value


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_arrays_and_ordered_dicts_come_back(protocol):
    array = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    rebuilt = plain_value(inert(OrderedDict(array=array, number=np.float32(1.5), size=torch.Size([2])), protocol))
    assert type(rebuilt) is OrderedDict and np.array_equal(rebuilt["array"], array)
    assert rebuilt["number"] == 1.5 and type(rebuilt["size"]) is torch.Size


def test_a_call_is_recorded_and_not_made():
    record = inert(Fraction(1, 3))
    assert (record.name, record.args) == ("fractions.Fraction", (1, 3))
    with pytest.raises(NeedsCode) as caught:
        plain_value([record])
    assert caught.value.class_name == "fractions.Fraction"
    assert entries_of(inert(SimpleNamespace(epoch=3))) == {"epoch": 3}


def test_sets_are_found_at_any_depth_but_not_in_an_optimizer():
    weights = {"w": torch.ones(1)}
    optimizer = {"state": {0: weights}, "param_groups": []}
    found = WeightSets({"runs": [{"model": weights | {"note": "text", "log": np.ones(2)}}], "optimizer": optimizer})
    assert {name: list(tensors) for name, tensors in found.sets.items()} == {"runs.0.model": ["w"]}
    assert list(found.others["runs.0.model"].entries) == ["note", "log"]


def test_other_keys_follow_their_modules_tensors():
    file_keys = {"fc.weight": "net.module.fc.weight"}
    stored = ["net.module.fc._extra_state", "net.module._extra_state", "loss._extra_state"]
    assert model_keys_for(stored, file_keys) == {stored[0]: "fc._extra_state", stored[1]: "_extra_state"}
    assert shared_prefix(["a.bc.weight", "a.bd.weight"]) == "a."


def test_views_stay_inside_their_bytes():
    buffer = bytearray(b"\0" + np.arange(4, dtype="float32").tobytes())
    values = tensor_from_bytes(checked_slice(buffer, 1, 16), torch.float32)  # The address is misaligned.
    assert strided_view(values, 1, (2,), (2,)).tolist() == [1, 3]
    with pytest.raises(ValueError, match="past its stored values"):
        strided_view(values, 2, (2,), (2,))
    with pytest.raises(ValueError, match="past the end"):
        checked_slice(buffer, 2, 16)


def test_same_values():
    x = torch.tensor([1.0, torch.nan])
    assert same_values(x, x.half())
    assert not same_values(x, x[None]) and not same_values(x, x.nan_to_num())
