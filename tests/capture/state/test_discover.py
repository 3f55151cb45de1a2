"""The eager runs find a module's state and lift it. No model is traced here."""

import collections

import pytest
import torch
from torch import nn

from transplant.capture.module.flatten import from_names
from transplant.capture.state.discover import discover_state
from transplant.capture.state.lifted import CannotLiftState, StateRequest
from transplant.spec.model import Input, ModelCall, State

pytestmark = pytest.mark.unit

X = torch.tensor([[1.0, -2.0, 3.0], [0.5, 4.0, -1.0]])


class Remembering(nn.Module):
    def __init__(self, step, start):
        super().__init__()
        self.step, self.kept = step, start

    def forward(self, x):
        y, self.kept = self.step(x, self.kept)
        return y


def discover(step, start):
    """Return the flat module, and the shape of each state tensor by name."""
    flat = from_names(Remembering(step, start), ["x"], ModelCall())
    with flat.prepared.applied():
        found = discover_state(flat, {"x": Input(["batch", 3], [2, 3])}, [X], seed=0)
    return flat, {name: described.shape for name, described in found.inputs.items() if name != "x"}


@pytest.mark.parametrize(
    "step",
    [
        lambda x, kept: (x, x.mean()),
        lambda x, kept: (x, 1 if kept is None else kept + 1),
        lambda x, kept: (x + (table := torch.arange(3) if kept is None else kept), table),
    ],
    ids=["unread", "tally", "cache"],
)
def test_what_is_no_state(step):
    flat, shapes = discover(step, None)
    assert (flat.lifted_state, shapes, flat.has_caches) == (None, {}, True)


def test_a_python_number_becomes_a_scalar_input_and_output():
    flat, shapes = discover(lambda x, calls: (x * calls, calls + 1), 5)
    assert (shapes, flat.lifted_state.state_specs) == ({"kept": []}, {"kept": State(5)})
    y, calls = flat(X, torch.tensor(7))
    assert torch.equal(y, X * 7) and calls == 8 and flat.model.kept == 5


def test_none_is_replaced_by_zeros_where_they_give_the_same():
    flat, shapes = discover(lambda x, kept: (x if kept is None else x + kept, x), None)
    assert shapes == {"kept": ["batch", 3]}
    assert flat.lifted_state.zero_start


def test_a_start_that_zeros_cannot_replace_needs_a_phase():
    flat, shapes = discover(lambda x, kept: (x if kept is None else x * kept, x.sum(0)), None)
    assert shapes == {"kept": [3], "phase": []}
    y, _, phase = flat(X, torch.zeros(3), torch.tensor(0))
    assert torch.equal(y, X) and phase == 1


def test_a_history_that_grows_has_an_axis_of_its_own_and_starts_empty():
    flat, shapes = discover(lambda x, kept: (x + kept.sum(0), torch.cat([kept, x])), torch.zeros(0, 3))
    assert shapes == {"kept": ["kept_0", 3]}
    assert flat.lifted_state.state_specs["kept"].shape == [0, 3]


def test_a_window_has_a_phase_for_each_length():
    def step(x, window):
        window.append(x.mean())
        return x * sum(window), window

    flat, shapes = discover(step, collections.deque(maxlen=2))
    assert list(shapes) == ["kept_0", "kept_1", "phase"]
    assert len(flat.lifted_state.phases) == 3


def test_a_list_that_never_stops_growing_is_refused():
    with pytest.raises(CannotLiftState, match="still grows after 32 calls"):
        discover(lambda x, kept: (x * len(kept), [*kept, 1]), [])


def test_rare_phases_are_dropped_when_a_request_gains_a_path():
    known = StateRequest(frozenset("a"), phases=("first",), may_start_from_zeros=False)
    assert (known | StateRequest(phases=("second",))).phases == ("first", "second")
    assert known | StateRequest(frozenset("b")) == StateRequest(frozenset("ab"), may_start_from_zeros=False)
