"""A stream of calls, for a model with state."""

import numpy as np
import torch

from transplant.capture.state.infer import streaming
from transplant.capture.state.lifted import cannot_lift_state
from transplant.checkpoints import Weights
from transplant.errors import CheckpointError, SpecError
from transplant.parity import measure
from transplant.parity.oracle import Oracle
from transplant.reference import samples
from transplant.reference.sample import Origin, Sample
from transplant.reference.samples import Tensors
from transplant.reference.torch_forms import from_numpy, to_numpy
from transplant.spec.model import Spec, next_of

_CALLS = 8  # after the first calls that take steps of their own


def starting_state(spec: Spec, weights: Weights) -> Tensors:
    starts = []
    for name, state in spec.state.items():
        described = spec.inputs[name]
        shape = described.example if state.shape is None else state.shape
        if isinstance(state.start, str) and state.start not in weights:
            raise CheckpointError(f"{weights.origin} has no '{state.start}', with which the state '{name}' starts.")
        try:
            given = weights[state.start] if isinstance(state.start, str) else torch.from_numpy(np.array(state.start))
            starts.append(given.to(getattr(torch, described.dtype)).expand(shape).clone())
        except (RuntimeError, TypeError, ValueError) as problem:
            raise SpecError(f"The start of the state '{name}' must be numbers that broadcast to {shape}.") from problem
    return starts


def streamed(oracle: Oracle, start: Tensors, frames: list[Tensors], label: str) -> list[Sample]:
    """One sample for each frame, with the state that the one before left."""
    stream, state = [], start
    for frame in frames:
        stream.append(Sample(label, inputs := [*frame, *state], oracle.run(inputs), Origin.STREAMED))
        state = list(map(from_numpy, stream[-1].expected[-len(start) :]))
    return stream


def drawn_stream(oracle: Oracle, spec: Spec, start: Tensors) -> list[Sample]:
    for name in spec.state:
        described, result = spec.inputs[name], oracle.program.graph.outputs[next_of(name)]
        fixed = zip(described.shape, result.example, strict=False)
        is_alike = len(described.shape) == len(result.example) and all(isinstance(a, str) or a == b for a, b in fixed)
        if not is_alike or result.dtype != described.dtype:
            raise SpecError(
                f"The state '{name}' is {described.dtype} {described.shape}, but its 'next' is {result.dtype} "
                f"{list(result.example)}."
            )
    original, own = oracle.original, oracle.samples[0].inputs[: -len(start)]
    count = _CALLS + (len(original.lifted_state.phases) - 1 if original and original.lifted_state else 0)
    frames = [own, *([samples.draw_like(x, x.shape, oracle.generator) for x in own] for _ in range(count - 1))]
    stream = streamed(oracle, start, frames, f"a stream of {count} calls")
    if original and original.lifted_state:  # which must do what the module does when it is left to itself
        path = original.lifted_state.slots[0].path
        with streaming(original) as call:
            for sample, frame in zip(stream, frames, strict=True):
                real = list(map(to_numpy, call(list(map(samples.preprocess, spec.inputs.values(), frame)))))
                if not measure.agree(real, sample.expected[: -len(start)]):
                    raise cannot_lift_state(path, "a stream of calls then gives other results")
    return stream
