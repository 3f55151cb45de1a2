"""State that no call near the example writes, or reads."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.control_checks import lite_outputs
from helpers.conversion_checks import Net, assert_same, keras_outputs, torch_outputs
from torch import nn

import transplant

GENERATOR = torch.Generator().manual_seed(0)
QUIET, LOUD = 1e-3, 60
SCALES = (1, 1, LOUD, 1, QUIET, QUIET, QUIET, QUIET, 1, LOUD, 1, 1, 1, 1)
FRAMES = [torch.randn(2, 5, generator=GENERATOR) * scale for scale in SCALES]


def with_attributes(run, **attributes):
    model = Net(run, **{name: start for name, start in attributes.items() if torch.is_tensor(start)})
    vars(model).update({name: start for name, start in attributes.items() if not torch.is_tensor(start)})
    return model


def assert_follows(model, folder, frames=FRAMES, shapes=None):
    result = transplant.convert(model, (frames[0],), shapes)
    result.save(folder / "m.tflite")
    for run in (lambda x: keras_outputs(result, x), lambda x: lite_outputs(result, folder / "m.tflite", x)):
        state, own = list(result.state.values()), copy.deepcopy(model)
        for frame in frames:
            y, *state = run([frame, *(torch.from_numpy(np.array(x)) for x in state)])
            assert_same([y], torch_outputs(own, [frame]))
    return result


def running_peak(m, x):
    m.kept.copy_(torch.maximum(m.kept, x.abs().max()))
    return x / m.kept


def peak_in_python(m, x):
    m.kept = max(m.kept, x.abs().max().item())
    return x / m.kept


def silence_counter(m, x):
    m.kept = m.kept + 1 if x.abs().mean() < 0.05 else 0
    return x + (m.kept > 2)


def alarm(m, x):
    y = x.tanh() if m.kept else x * 1
    if x.max() > 20:
        m.kept = True
    return y


def remembers_a_loud_frame(m, x):
    y = x * 1 if m.kept is None else x - m.kept
    if x.max() > 20:
        m.kept = x.mean(0)
    return y


def reads_only_in_silence(m, x):
    y = x + m.kept if m.kept is not None and x.abs().max() < 0.05 else x * 1
    m.kept = x.mean(0)
    return y


def zeros_only_agree_on_the_example(m, x):
    m.kept = x.max() if m.kept is None else torch.maximum(m.kept, x.max())
    return x - m.kept


def written_through_an_alias(m, x):
    target = m.kept if x.max() > 20 else x.new_zeros(())
    target += 1
    return x * 1 if x.min() > 1e9 else x + m.kept


def peak_through_data(m, x):
    if x.abs().max() > m.kept:
        m.kept.data = x.abs().max()
    return x / m.kept


def flag_that_picks_a_constant(m, x):
    y = x * torch.tensor(2.0) if m.kept == "loud" else x * torch.tensor(3.0)
    if x.max() > 20:
        m.kept = "loud"
    return y


@pytest.mark.parametrize(
    ("run", "start"),
    [
        (running_peak, torch.tensor(9.0)),
        (peak_in_python, 9.0),
        (silence_counter, 0),
        (alarm, False),
        (peak_through_data, torch.tensor(9.0)),
        (flag_that_picks_a_constant, "calm"),
        (remembers_a_loud_frame, None),
        (reads_only_in_silence, None),
        (written_through_an_alias, torch.tensor(2.0)),
    ],
)
def test_rare_state_is_carried(run, start, tmp_path):
    assert assert_follows(with_attributes(run, kept=start), tmp_path).state


def test_none_is_not_zeros_just_because_the_example_agrees(tmp_path):
    model = with_attributes(zeros_only_agree_on_the_example, kept=None)
    result = transplant.convert(model, (FRAMES[0],))
    negative, state = -FRAMES[0].abs() - 1, [torch.from_numpy(np.array(x)) for x in result.state.values()]
    assert_same(keras_outputs(result, [negative, *state])[:1], torch_outputs(model, [negative]))


def test_a_write_on_every_tenth_call_that_the_call_after_reads(tmp_path):
    def run(m, x):
        y, m.calls = x - m.anchor, m.calls + 1
        if m.calls % 10 == 0:
            m.anchor = x[0].clone()
        return y

    model = with_attributes(run, calls=0, anchor=torch.zeros(5))
    assert list(assert_follows(model, tmp_path).state) == ["calls", "anchor"]


def test_a_new_batch_size_that_resets_the_state(tmp_path):
    def run(m, x):
        if m.kept is None or len(m.kept) != len(x):
            m.kept = torch.zeros_like(x)
        m.kept = m.kept * 0.5 + x
        return m.kept

    assert_follows(with_attributes(run, kept=None), tmp_path, [FRAMES[0], FRAMES[1], FRAMES[3][:1], FRAMES[0][:1]])


def test_a_model_that_initializes_itself_from_its_first_batch(tmp_path):
    def run(m, x):
        if m.is_ready.item() == 0:
            m.shift.data.copy_(-x.mean(0))
            m.is_ready.fill_(1)
        return x + m.shift

    model = Net(run, shift=nn.Parameter(torch.zeros(5)), is_ready=torch.tensor(0, dtype=torch.uint8))
    assert_follows(model, tmp_path, FRAMES[:4])
    assert not model.is_ready and not model.shift.any()
    model(FRAMES[0])
    assert not assert_follows(model, tmp_path, FRAMES[:4]).state


def test_a_spectral_norm_written_by_hand(tmp_path):
    def run(m, x):
        v = F.normalize(m.weight.data.T @ m.u.data, dim=0)
        m.u.data = F.normalize(m.weight.data @ v, dim=0)
        return x @ (m.weight / (m.u @ m.weight @ v)).T

    model = Net(run, weight=nn.Parameter(torch.randn(4, 5)), u=nn.Parameter(torch.randn(4), requires_grad=False))
    assert list(assert_follows(model, tmp_path, FRAMES[:4]).state) == ["u"]


def test_a_clock_keeps_all_its_bits(tmp_path):
    def run(m, x):
        m.seconds += 0.1
        if m.seconds >= 1.0:
            m.seconds = 0.0
            return x * 2
        return x

    assert_follows(with_attributes(run, seconds=0.0), tmp_path)


def test_a_table_that_a_long_input_changes_for_good(tmp_path):
    def run(m, x):
        if x.shape[1] > m.longest:
            m.longest, m.scale = x.shape[1], torch.ones(()) * 30 / x.shape[1]
        return x * m.scale

    frames = [torch.randn(2, length) for length in (5, 40, 5, 35)]
    assert_follows(with_attributes(run, longest=30, scale=torch.ones(())), tmp_path, frames, [(2, "t")])


def keeps_the_loudest_for_logging(m, x):
    if x.max() > 20:
        m.kept, x = x, x.tanh()
    return x * 2


def counts_loud_frames(m, x):
    if x.max() > 20:
        m.kept = (m.kept or 0) + 1
    return x * 2


@pytest.mark.parametrize("run", [keeps_the_loudest_for_logging, counts_loud_frames])
def test_a_rare_write_that_nothing_reads_is_no_state(run, tmp_path):
    assert not assert_follows(with_attributes(run, kept=None), tmp_path).state


@pytest.mark.parametrize("run", [lambda x: x, lambda x: x if x.sum() > 0 else -x], ids=["straight", "branching"])
def test_tables_that_are_cast_to_what_they_are_need_no_second_trace(run, monkeypatch):
    def with_anchors(m, x):
        m.anchors = [anchor.to(dtype=x.dtype, device=x.device) for anchor in m.anchors]
        return run(x) * m.anchors[0] + m.anchors[1]

    monkeypatch.setattr("transplant.capture.state.later_calls.LaterCalls.find_state", None)
    assert not transplant.convert(with_attributes(with_anchors, anchors=list(torch.randn(2, 5))), (FRAMES[0],)).state
