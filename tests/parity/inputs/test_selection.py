"""Which samples a file is validated on, and how the signatures of one file are linked."""

import numpy as np
import pytest
from helpers.fake_reference import FakeReference, noise

from transplant.export.options import ErrorLimits, PortNames
from transplant.parity.inputs.chaining import MethodReference, find_later_calls, find_links
from transplant.parity.inputs.selection import LossyCriteria, SampleSelector, select_stream
from transplant.reference.sample import Origin

pytestmark = pytest.mark.unit


def identity(inputs):
    return inputs


def select(reference, calibration=(), checks_usefulness=True):
    methods = {"main": MethodReference(reference, PortNames(["x"], ["y"]))}
    criteria = LossyCriteria(ErrorLimits(0.3, checks_usefulness), calibration, methods, "main")
    return SampleSelector(reference, [(None, 5)]).samples_for_lossy_file(criteria, outputs=[0])


def test_a_static_file_gets_only_the_samples_of_its_size():
    reference = FakeReference(identity, [noise(2, 5)], [noise(3, 5)])
    assert SampleSelector(reference, [(3, 5)]).fitting_samples() == reference.samples[1:]
    assert SampleSelector(reference, [(None, 5)]).fitting_samples() == reference.samples


def test_calibration_samples_are_spread_over_the_data():
    calibration = [[np.full((1, 5), number, "float32")] for number in range(32)]
    selected = select(FakeReference(identity, [noise(1, 5)]), calibration, checks_usefulness=False)
    assert [sample.inputs[0].max() for sample in selected.samples] == list(range(0, 32, 4))


@pytest.mark.parametrize(("batch", "count", "are_real"), [(16, 1, True), (4, 32, False), (1, 64, False)])
def test_samples_are_drawn_only_while_there_are_too_few_decisions(batch, count, are_real):
    selected = select(FakeReference(identity, [noise(batch, 5)]))
    assert (len(selected.samples), selected.are_real) == (count, are_real)


def test_a_stream_feeds_its_state_back():
    zeros, ones = np.zeros((1, 5), "float32"), np.ones((1, 5), "float32")
    reference = FakeReference(lambda inputs: [inputs[0], inputs[0] + inputs[1]], [ones, zeros])
    reference.state_count, reference.example.origin = 1, Origin.STREAMED
    stream = select_stream(reference, calibration=[[ones, 9 * ones]] * 3)
    assert [call.inputs[1].max() for call in stream.samples] == [0, 1, 2]
    assert stream.are_real


def method(inputs, outputs):
    reference = FakeReference(lambda arrays: [arrays[0]] * len(outputs), [noise(1, 5)] * len(inputs))
    return MethodReference(reference, PortNames(inputs, outputs))


def test_outputs_are_linked_by_name():
    methods = {
        "encode": method(["audio"], ["encoded"]),
        "prefill": method(["ids", "encoded"], ["logits", "cache"]),
        "decode": method(["ids", "cache"], ["logits", "cache_next"]),
    }
    assert find_links(methods, "encode", "prefill") == {0: 1}
    assert find_links(methods, "decode", "decode") == {1: 1}
    assert find_links(methods, "decode", "encode") == {}
    (call,) = find_later_calls(methods, "prefill")
    assert (call.key, call.linked_outputs, call.shared_inputs, call.final_outputs) == ("decode", {1: 1}, {0: 0}, [0])
