"""Finds which outputs of one method are inputs of a later call, in a file with several signatures.

An output is linked to an input that has its name, and an output `NAME_next` to an input `NAME`. That is how `prefill`
hands a cache to `decode`, and `encode` its result to `prefill`. A lossy file's linked outputs are not read by the user,
so they are measured by their effect on the later call.
"""

import contextlib
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transplant.errors import TransplantError
from transplant.export.options import PortNames
from transplant.parity.references.base import ReferenceModel
from transplant.reference.sample import Sample
from transplant.spec.model import next_of


class MethodReference(NamedTuple):
    """The reference for one signature, with the names that the original gives to its inputs and outputs."""

    reference: ReferenceModel
    names: PortNames


@dataclass(frozen=True)
class ChainedCall:
    """A call that takes some outputs of an earlier one.

    Attributes:
        key: The name of the method that is called.
        reference: That method's reference.
        linked_outputs: For each such output's index, the index of the input that takes it.
        shared_inputs: Likewise for the earlier call's inputs that this one takes again, such as an encoder's mask.
        final_outputs: The indices of this call's outputs that the user reads, because no further call takes them.
    """

    key: str
    reference: ReferenceModel
    linked_outputs: dict[int, int]
    shared_inputs: dict[int, int]
    final_outputs: list[int]

    def run_after(self, earlier: Sample, earlier_outputs: list[np.ndarray], label: str) -> Sample | None:
        """Runs the original's method on the earlier call's outputs. Returns None if it rejects them.

        Inputs that the earlier call does not supply are those of this method's example. Of a shared input that is
        longer than the example's, such as a prompt's tokens, it takes the end.
        """
        inputs = list(self.reference.example.inputs)
        for earlier_index, index in self.shared_inputs.items():
            shared = earlier.inputs[earlier_index]
            shape = inputs[index].shape
            if len(shared.shape) == len(shape) and all(map(operator.ge, shared.shape, shape)):
                ends = (slice(length - wanted, None) for length, wanted in zip(shared.shape, shape, strict=True))
                inputs[index] = shared[tuple(ends)]
        for output_index, index in self.linked_outputs.items():
            inputs[index] = self.reference.output_to_input(earlier_outputs[output_index], like=inputs[index])
        with contextlib.suppress(TransplantError):
            return self.reference.make_sample(label, inputs)
        return None


def find_links(methods: Mapping[str, MethodReference], earlier: str, later: str) -> dict[int, int]:
    """Returns the index of the later method's input for each output of the earlier one that it takes.

    A method may follow itself, but only through `NAME_next`. State that transplant has lifted out of the module is
    left out, since the stream of calls covers that.
    """
    later_inputs = methods[later].names.inputs
    input_by_output_name = {next_of(name): index for index, name in enumerate(later_inputs)}
    if earlier != later:
        input_by_output_name |= {name: index for index, name in enumerate(later_inputs)}
    reference, names = methods[earlier]
    outputs = names.outputs[: len(names.outputs) - reference.state_count]
    return {index: input_by_output_name[name] for index, name in enumerate(outputs) if name in input_by_output_name}


def chain_call(methods: Mapping[str, MethodReference], earlier: str, later: str) -> ChainedCall:
    """Describes a call of the method `later` that follows one of the method `earlier`."""
    reference, names = methods[later]
    passed_on = {index for following in methods for index in find_links(methods, later, following)}
    final_outputs = [index for index in range(len(names.outputs) - reference.state_count) if index not in passed_on]
    shared_inputs = {
        index: names.inputs.index(name)
        for index, name in enumerate(methods[earlier].names.inputs)
        if name in names.inputs
    }
    return ChainedCall(later, reference, find_links(methods, earlier, later), shared_inputs, final_outputs)


def find_later_calls(methods: Mapping[str, MethodReference], key: str) -> list[ChainedCall]:
    """Returns calls that together take all the linked float outputs of that method.

    A call is left out if it has no final output to measure, or if it takes no float that an earlier one does not.
    """
    dtypes = methods[key].reference.output_dtypes
    uncovered = {index for index, dtype in enumerate(dtypes) if dtype.startswith(("float", "complex"))}
    calls = []
    for later in methods:
        call = chain_call(methods, key, later)
        if call.final_outputs and uncovered.intersection(call.linked_outputs):
            calls.append(call)
            uncovered.difference_update(call.linked_outputs)
    return calls
