"""The inputs on which a lossy file is judged by the default limits, which need more of them than an rms error does."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from transplant.errors import TransplantError
from transplant.parity.chaining import Method, later_call, links
from transplant.parity.judge import Judge
from transplant.parity.lossy import output_of
from transplant.parity.usefulness import MIN_OBSERVATIONS
from transplant.reference.sample import Origin, Sample

_WANTED_DECISIONS = 128
_MAX_SAMPLES, _MAX_SAMPLES_OF_A_LARGE_MODEL = 64, 17
_LARGE_MODEL = 5e6  # parameters
_MAX_NUMBERS = 2**26  # in the inputs and outputs of all samples together
_MAX_CALLS = 32  # in a stream


def extended(
    judge: Judge, samples: list[Sample], more: Iterable[Sample], outputs: Sequence[int], is_slow: bool
) -> list[Sample]:
    """Adds samples from `more` until each of these outputs holds enough decisions, or that gets too costly.

    For a runtime that `is_slow`, it is enough that each output holds enough numbers to vary.
    """

    def is_enough() -> bool:
        if not is_slow:
            return decisions(judge, samples, outputs) >= _WANTED_DECISIONS
        counts = [sum(sample.expected[index].size for sample in samples[1:]) for index in outputs]
        return all(count >= MIN_OBSERVATIONS for count in counts)

    samples, further, most = list(samples), iter(more), _most_samples(judge, samples[0])
    while len(samples) < most and not is_enough() and (sample := next(further, None)):
        samples.append(sample)
    return samples


def decisions(judge: Judge, samples: Sequence[Sample], outputs: Sequence[int]) -> float:
    """Returns how many rows of scores the samples hold, in the output that has the fewest."""

    def count(index: int) -> int:
        axis = output_of(judge, index).class_axis
        shapes = [sample.expected[index].shape for sample in samples]
        return sum(math.prod(size for own, size in enumerate(shape) if own != axis) for shape in shapes)

    return min(map(count, outputs), default=math.inf)


def drawn_like(judge: Judge, sample: Sample) -> Iterator[Sample]:
    """Yields fresh samples of that one's shapes, for as long as the original takes them."""
    while True:
        fresh = judge.stand_ins(sample, may_shrink=False)
        if (first := next(fresh, None)) is None:
            return
        yield from itertools.chain([first], fresh)


def chained(methods: Mapping[str, Method], key: str) -> Iterator[Sample]:
    """Yields samples whose state comes from an earlier method, if any does. A cache of noise is unlike a real one."""
    before = list(methods)[: list(methods).index(key)]
    earlier = max(before, key=lambda other: len(links(methods, other, key)), default=None)
    if earlier is None or not links(methods, earlier, key):
        return
    call, judge = later_call(methods, earlier, key), methods[earlier].judge
    for sample in itertools.chain(chained(methods, earlier), drawn_like(judge, judge.samples[0])):
        if (later := call.after(sample, sample.expected, f"what '{earlier}' gives")) is None:
            return
        yield replace(later, origin=Origin.DRAWN)


def stream(judge: Judge, calibration: Sequence[Sequence[Any]]) -> tuple[list[Sample], bool]:
    """Returns consecutive calls from the starting state, and whether their inputs come from the calibration."""
    count, first = judge.state_count, judge.stream[0]
    shapes = [x.shape for x in first.inputs[:-count]]
    real = [inputs for inputs in calibration if [x.shape for x in inputs[:-count]] == shapes]
    frames: Iterable[Sequence[Any]]
    if is_real := len(real) >= len(judge.stream):
        frames = real
    else:
        frames = (sample.inputs for sample in itertools.chain(judge.stream, drawn_like(judge, judge.samples[0])))
    calls, inputs = list[Sample](), first.inputs
    with contextlib.suppress(TransplantError):  # a state of a fixed capacity may fill up
        for frame in itertools.islice(frames, max(len(judge.stream), min(_MAX_CALLS, _most_samples(judge, first)))):
            calls.append(judge.sample("", [*frame[:-count], *inputs[-count:]]))
            inputs = judge.with_state(inputs, calls[-1].expected[-count:])
    label = f"a stream of {len(calls)} calls"
    return [replace(call, label=label, origin=Origin.STREAMED) for call in calls], is_real


def _most_samples(judge: Judge, sample: Sample) -> int:
    numbers = sum(math.prod(x.shape) for x in (*sample.inputs, *sample.expected))
    most = _MAX_SAMPLES_OF_A_LARGE_MODEL if judge.model.count_params() > _LARGE_MODEL else _MAX_SAMPLES
    return int(min(most, _MAX_NUMBERS // max(numbers, 1)))
