"""Drives the eager runs before a trace: detects the model's state, lifts it, and repeats until none is left.

`pipeline/sources/module.py` calls this before the first attempt at capture, and again whenever a trace has found state
that the eager runs did not show.
"""

from dataclasses import dataclass

import torch

from transplant.capture.module.flatten import FlatModule, FlatResults
from transplant.capture.state.detect import HasState, run_and_detect_state
from transplant.capture.state.infer import infer_state
from transplant.capture.state.lifted import NeedsMoreState, StateRequest
from transplant.reference import samples
from transplant.reference.samples import InputTensors, Sizes
from transplant.spec.model import Input, axis_sizes


@dataclass
class Discovery:
    """The model's interface once its state is lifted. For a model without state, it is the interface that was given.

    Attributes:
        inputs: The descriptions of the model's own inputs, followed by those of the state tensors.
        example: An example tensor for each of those inputs.
        results: What the model returns for that example, followed by the next state.
        request: All that is now known about the state, including what the eager runs have added.
    """

    inputs: dict[str, Input]
    example: InputTensors
    results: FlatResults
    request: StateRequest


def discover_state(
    flat: FlatModule, inputs: dict[str, Input], example: InputTensors, seed: int, request: StateRequest | None = None
) -> Discovery:
    """Find the model's state by eager runs, and set `flat.lifted_state` so that it becomes inputs and outputs.

    Each round lifts the state that is known so far, and runs the model to see whether it still remembers something.

    Args:
        flat: The model.
        inputs: The descriptions of the model's own inputs.
        example: A tensor for each of them, before any preprocessing that its description asks for.
        seed: The seed for drawing further inputs.
        request: What earlier traces have shown about the state.

    Raises:
        CannotLiftState: Tensors cannot represent the state, or a round found the same state again after it was lifted.
    """
    generator = torch.Generator().manual_seed(seed)
    request = request or StateRequest()

    def draw_inputs(descriptions: dict[str, Input], like: InputTensors, sizes: Sizes) -> InputTensors:
        """Draw preprocessed random inputs at these sizes, with values that are distributed as in `like`."""
        shapes = samples.shapes_at(descriptions, sizes)
        return [
            samples.preprocess(described, samples.draw_like(x, shape, generator))
            for described, x, shape in zip(descriptions.values(), like, shapes, strict=True)
        ]

    preprocessed = list(map(samples.preprocess, inputs.values(), example))
    all_inputs = inputs
    state_example: InputTensors = []
    while True:
        flat.lifted_state = None
        if request.paths:
            state = infer_state(flat, request, inputs, preprocessed, lambda sizes: draw_inputs(inputs, example, sizes))
            flat.lifted_state = state.lifted_state
            all_inputs = inputs | state.inputs
            state_example = state.example
        all_example = [*example, *state_example]
        with_other_values = draw_inputs(all_inputs, all_example, axis_sizes(all_inputs))
        other_sizes = next(samples.other_sizes(all_inputs), None)
        with_other_sizes = None if other_sizes is None else draw_inputs(all_inputs, all_example, other_sizes)
        try:
            results = run_and_detect_state(flat, [*preprocessed, *state_example], with_other_values, with_other_sizes)
            return Discovery(all_inputs, all_example, results, request)
        except HasState as found:
            if request.paths.issuperset(found.paths):
                raise
            request |= StateRequest(paths=frozenset(found.paths))
        except NeedsMoreState as found:
            if set(request.phases).issuperset(found.request.phases):
                raise
            request |= found.request
