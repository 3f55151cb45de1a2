"""The parts that notice reads and writes: sentinels, taint labels, and the log of writes."""

import types

import pytest
import torch
from torch.nn import functional

from transplant.capture.state.lifted import MISSING
from transplant.capture.state.sentinels import GrowingContainer, Sentinel, SentinelRead
from transplant.capture.state.taint import TaintTracker
from transplant.capture.state.writes import WriteLog
from transplant.errors import UnsupportedError

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    "use",
    [bool, float, range, lambda n: (n + 1) % 5 == 0, lambda n: torch.ones(1) * n, hash, lambda n: n.real],
)
def test_a_sentinel_reports_a_use_of_its_value(use):
    with pytest.raises(SentinelRead, match="calls"):
        use(Sentinel("calls", 3))


def test_a_sentinel_may_be_counted_up_and_logged():
    calls = Sentinel("calls", 3)
    assert (2 * calls + 1) is calls
    assert isinstance(calls, int) and f"{calls:02}" == "03"


def test_a_growing_list_gives_back_only_this_calls_items():
    earlier, new = object(), object()
    items = [earlier]
    sentinel = GrowingContainer("items", items)
    sentinel.append(new)
    assert sentinel[-1] is new and items == [earlier, new]
    for read in (len, list, lambda s: s[0], lambda s: s[-2:], lambda s: s[-9], lambda s: s.pop()):
        with pytest.raises(SentinelRead):
            read(sentinel)


@pytest.mark.parametrize(
    ("compute", "labels"),
    [
        (lambda a, b: a + b, "ab"),
        (lambda a, b: torch.zeros_like(a) + b, "b"),
        (lambda a, b: a.expand_as(b), "a"),
        (lambda a, b: a.copy_(b), "b"),
        (lambda a, b: (a[:1].copy_(b[:1]), a)[1], "ab"),
        (lambda a, b: torch.neg(b, out=a), "ab"),
    ],
)
def test_labels_follow_values_and_not_shapes(compute, labels):
    tracker, a, b = TaintTracker(), torch.ones(2), torch.ones(2)
    tracker.set_labels(a, "a")
    tracker.set_labels(b, "b")
    with tracker:
        result = compute(a, b)
    assert tracker.labels_of(result) == set(labels)
    assert not tracker.leaked_to_python


def test_a_label_that_reaches_python_is_reported():
    tracker, x = TaintTracker(), torch.ones(2)
    tracker.set_labels(x, ["peak"])
    with tracker:
        bool(x.sum() > 0)
    assert tracker.leaked_to_python == {"peak"}


def writes_of(change):
    model = types.SimpleNamespace(table=torch.ones(2), pair=(torch.ones(2), 1), items=[], count=1000)
    log = WriteLog(list, set)
    with log.in_place_mode, log.recording(model):
        change(model)
    return log.writes


@pytest.mark.parametrize(
    ("change", "paths"),
    [
        (lambda m: m.table[:1].zero_(), ["table"]),
        (lambda m: functional.relu(m.pair[0], inplace=True), ["pair"]),
        (lambda m: torch.neg(m.pair[0], out=m.table), ["table"]),
        (lambda m: m.items.append(1), ["items"]),
        (lambda m: setattr(m, "count", 1000.0), ["count"]),
        (lambda m: setattr(m, "count", m.count + 0), []),
        (lambda m: m.table.requires_grad_(False).clone().add_(1), []),
    ],
)
def test_which_writes_are_logged(change, paths):
    assert [write.path for write in writes_of(change)] == paths


def test_a_new_attribute_was_missing_before():
    (write,) = writes_of(lambda m: setattr(m, "peak", 2))
    assert (write.key, write.before, write.after) == ("peak", MISSING, 2)


def test_a_batch_norm_may_not_both_update_and_use_its_statistics():
    def normalize_twice(model):
        for training in (True, False):
            functional.batch_norm(torch.eye(2), model.table, model.pair[0], training=training)

    with pytest.raises(UnsupportedError, match="updates a batch norm's statistics"):
        writes_of(normalize_twice)
