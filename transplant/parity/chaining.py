"""Finds which outputs of one signature are state for a later call.

An output is state if a signature has an input of its name, or if it is `NAME_next` for an input `NAME`. That is how
`prefill` hands a cache to `decode`, and `encode` its result to `prefill`.
"""

import contextlib
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from transplant.errors import TransplantError
from transplant.export.options import Names
from transplant.parity.judge import Judge
from transplant.parity.noise import Arrays
from transplant.reference.sample import Sample
from transplant.spec.model import next_of


class Method(NamedTuple):
    """One signature, with the names that the original gives to its inputs and outputs."""

    judge: Judge
    names: Names


@dataclass(frozen=True)
class LaterCall:
    """A call that takes some outputs of an earlier one.

    Attributes:
        carried: For each such output's index, the index of the input that takes it.
        shared: Likewise for the earlier call's inputs that this one takes again, such as an encoder's mask.
            Of a longer one, such as a prompt's tokens, it takes the end.
        consumed: The indices of this call's outputs that are no state themselves.
    """

    key: str
    judge: Judge
    carried: dict[int, int]
    shared: dict[int, int]
    consumed: list[int]

    def after(self, earlier: Sample, outputs: Arrays, label: str) -> Sample | None:
        """Runs the original's call on those outputs, and on its example otherwise. None where they do not fit."""
        inputs = list(self.judge.samples[0].inputs)
        for place, own in self.shared.items():
            given, shape = earlier.inputs[place], inputs[own].shape
            if len(given.shape) == len(shape) and all(map(operator.ge, given.shape, shape)):
                inputs[own] = given[
                    tuple(slice(have - size, None) for have, size in zip(given.shape, shape, strict=True))
                ]
        for place, own in self.carried.items():
            inputs[own] = self.judge.as_input(outputs[place], like=inputs[own])
        with contextlib.suppress(TransplantError):
            return self.judge.sample(label, inputs)
        return None


def links(methods: Mapping[str, Method], earlier: str, later: str) -> dict[int, int]:
    """Returns the index of the later method's input for each output of the earlier one that it takes.

    A model's own state is left out, since its stream of calls covers that.
    """
    (judge, names), inputs = methods[earlier], methods[later].names.inputs
    places = {next_of(name): place for place, name in enumerate(inputs)}
    if earlier != later:
        places |= {name: place for place, name in enumerate(inputs)}
    outputs = names.outputs[: len(names.outputs) - judge.state_count]
    return {index: places[name] for index, name in enumerate(outputs) if name in places}


def later_call(methods: Mapping[str, Method], earlier: str, later: str) -> LaterCall:
    judge, names = methods[later]
    state = {index for other in methods for index in links(methods, later, other)}
    consumed = [index for index in range(len(names.outputs) - judge.state_count) if index not in state]
    own_inputs = enumerate(methods[earlier].names.inputs)
    shared = {place: names.inputs.index(name) for place, name in own_inputs if name in names.inputs}
    return LaterCall(later, judge, links(methods, earlier, later), shared, consumed)


def later_calls(methods: Mapping[str, Method], key: str) -> list[LaterCall]:
    """Returns calls that together take all the float state which that method gives."""
    calls, dtypes = [], methods[key].judge.output_dtypes
    needless = {index for index, dtype in enumerate(dtypes) if not dtype.startswith(("float", "complex"))}
    for call in (later_call(methods, key, later) for later in methods):
        if call.consumed and not needless.issuperset(call.carried):
            calls.append(call)
            needless.update(call.carried)
    return calls
