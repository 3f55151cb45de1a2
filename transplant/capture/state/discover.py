"""The real runs before a capture, which find the model's state and give it inputs and outputs for that."""

from dataclasses import dataclass

import torch

from transplant.capture.module.flatten import FlatModule
from transplant.capture.state.detect import HasState, Results, run_watched
from transplant.capture.state.infer import carried
from transplant.capture.state.lifted import MoreState, StateRequest
from transplant.reference import samples
from transplant.reference.samples import Sizes, Tensors
from transplant.spec.model import Input, axis_sizes


@dataclass
class Watched:
    inputs: dict[str, Input]  # with those of the state
    example: Tensors
    results: Results
    request: StateRequest  # with what the runs have added to it


def watched(
    flat: FlatModule, inputs: dict[str, Input], example: Tensors, seed: int, request: StateRequest | None = None
) -> Watched:
    """Sets `flat.lifted_state`. The `request` holds what traces have shown about the state."""
    generator, request = torch.Generator().manual_seed(seed), request or StateRequest()
    all_inputs, all_example, flat.lifted_state = inputs, example, None

    def drawn(described: dict[str, Input], like: Tensors, sizes: Sizes) -> Tensors:
        triples = zip(described.values(), like, samples.shapes_at(described, sizes), strict=True)
        return [samples.preprocess(one, samples.draw_like(x, shape, generator)) for one, x, shape in triples]

    given = list(map(samples.preprocess, inputs.values(), example))
    while True:
        if request.paths:
            flat.lifted_state = None
            state = carried(flat, request, inputs, given, lambda sizes: drawn(inputs, example, sizes))
            all_inputs, all_example, flat.lifted_state = (
                inputs | state.inputs,
                [*example, *state.example],
                state.lifted_state,
            )
        alike = drawn(all_inputs, all_example, axis_sizes(all_inputs))
        resized = next((drawn(all_inputs, all_example, sizes) for sizes in samples.other_sizes(all_inputs)), None)
        try:
            results = run_watched(flat, [*given, *all_example[len(given) :]], alike, resized)
            return Watched(all_inputs, all_example, results, request)
        except HasState as found:
            if request.paths.issuperset(found.paths):
                raise
            request |= StateRequest(paths=frozenset(found.paths))
        except MoreState as found:
            if set(request.phases).issuperset(found.request.phases):
                raise
            request |= found.request
