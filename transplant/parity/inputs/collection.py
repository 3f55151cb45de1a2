"""Collects the samples that every conversion is validated on, and notes where they prove little.

`make_plan` calls `collect_samples` first. Streams of calls and inputs for unseen branches are added after it.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from transplant._support.notes import Note, NoteKind
from transplant.errors import SpecError
from transplant.parity.inputs.streams import draw_second_call
from transplant.parity.references.ground_truth import GroundTruth
from transplant.reference import samples
from transplant.reference.sample import Origin, Sample, outputs_without_numbers
from transplant.reference.samples import InputTensors, Sizes
from transplant.spec.model import axis_sizes

# These changes are tried on the example's floats when an output holds no finite number to compare, as after the
# logarithm of signed noise. Each key ends the label of the sample.
_INPUT_REPAIRS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "made finite": lambda x: x.nan_to_num(1, 2, -2),
    "made positive": torch.abs,
    "squeezed into (0, 1)": torch.sigmoid,
    "scaled down": lambda x: x / 100,
    "scaled up": lambda x: x * 30,
}


def collect_samples(
    ground_truth: GroundTruth,
    example: InputTensors,
    input_files: Sequence[Path],
    reference_files: Sequence[Path],
    starting_state: dict[str, torch.Tensor],
) -> list[Note]:
    """Fills `ground_truth.samples` with the example, the user's files, and fresh inputs at two sizes.

    Args:
        input_files: .npz files of inputs.
        reference_files: .npz files of inputs and of the outputs that the original gave for them.
        starting_state: The values of the state inputs, for a file that holds none.

    Returns:
        A note for each output and each axis that these samples check only weakly.
    """
    ground_truth.samples = [Sample("the example", example, ground_truth.run(example))]
    output_names = list(ground_truth.program.graph.outputs)
    output_count = len(ground_truth.example.expected)
    if output_count != len(output_names):
        raise SpecError(f"The model has {output_count} outputs, but the spec has {len(output_names)}.")

    for path in input_files:
        inputs, _ = samples.read_arrays(path, ground_truth.inputs, (), starting_state)
        inputs = ground_truth.cast_inputs(path, inputs)
        ground_truth.samples.append(Sample(path.name, inputs, ground_truth.run(inputs)))
    for path in reference_files:
        ground_truth.samples.append(_read_recording(ground_truth, path, starting_state))
    fresh = ground_truth.draw_sample("fresh inputs", axis_sizes(ground_truth.inputs))
    if fresh is not None:
        ground_truth.samples.append(fresh)
    _add_repaired_examples(ground_truth)

    names_without_state = output_names[: len(output_names) - len(starting_state)]
    notes = note_weak_outputs(names_without_state, ground_truth.samples, fresh)
    return notes + _add_second_sizes(ground_truth)


def _read_recording(ground_truth: GroundTruth, path: Path, starting_state: dict[str, torch.Tensor]) -> Sample:
    """Reads one recorded call. Its inputs are the original's, so the config's `preprocess` is undone on them."""
    output_names = list(ground_truth.program.graph.outputs)
    inputs, outputs = samples.read_arrays(path, ground_truth.inputs, output_names, starting_state)
    raw_inputs = [
        samples.preprocess(described, x, undo=True)
        for described, x in zip(ground_truth.inputs.values(), inputs, strict=True)
    ]
    return Sample(path.name, ground_truth.cast_inputs(path, raw_inputs), outputs, origin=Origin.RECORDED)


def _add_repaired_examples(ground_truth: GroundTruth) -> None:
    """Adds variants of the example as samples, if they give finite numbers in an output that has had none."""
    example = ground_truth.example.inputs
    if not any(x.is_floating_point() for x in example):
        return
    for label, repair in _INPUT_REPAIRS.items():
        lacking = outputs_without_numbers(ground_truth.samples)
        if not lacking:
            return
        inputs = [repair(x) if x.is_floating_point() else x for x in example]
        with contextlib.suppress(SpecError):
            sample = Sample(f"the example, {label}", inputs, ground_truth.run(inputs), Origin.DRAWN)
            if outputs_without_numbers([*ground_truth.samples, sample]) != lacking:
                ground_truth.samples.append(sample)


def _add_second_sizes(ground_truth: GroundTruth) -> list[Note]:
    """Adds samples until each dynamic axis has had a second size, and each two axes have had different sizes.

    The latter reveals a converted model that confuses two axes, such as the height and the width.

    Returns:
        A note for each axis that took no second size, or else one about the first sizes that PyTorch has rejected.
    """
    sizes = axis_sizes(ground_truth.inputs)
    unchanged_axes = set(sizes)
    equal_pairs = {(one, other) for one, other in itertools.combinations(sizes, 2) if sizes[one] == sizes[other]}

    def what_is_new(at: Sizes) -> tuple[set[str], set[tuple[str, str]]]:
        """Returns the axes that these sizes change for the first time, and the pairs that they first tell apart."""
        axes = {axis for axis in unchanged_axes if at[axis] != sizes[axis]}
        return axes, {(one, other) for one, other in equal_pairs if at[one] != at[other]}

    rejected: list[Sizes] = []
    for candidate in samples.other_sizes(ground_truth.inputs):
        if not any(what_is_new(candidate)):
            continue
        label = "a second size"
        sample = ground_truth.draw_sample(label, candidate) or draw_second_call(ground_truth, label, candidate)
        if sample is None:
            rejected.append(candidate)
            continue
        changed_axes, unequal_pairs = what_is_new(samples.sizes_of(ground_truth.inputs, sample.inputs))
        if changed_axes or unequal_pairs:
            ground_truth.samples.append(sample)
            unchanged_axes -= changed_axes
            equal_pairs -= unequal_pairs
    # With integer inputs, such as token ids, PyTorch may have rejected the values and not the sizes.
    if rejected and not unchanged_axes and all(x.is_floating_point() for x in ground_truth.example.inputs):
        example = ", ".join(f"{axis}={size}" for axis, size in rejected[0].items())
        text = f"The PyTorch model does not run at all sizes. For example, it fails at {example}."
        return [Note(NoteKind.SIZE_LIMIT, text)]
    return [
        Note(
            NoteKind.WEAK_CHECK,
            f"'{axis}' is checked at {sizes[axis]} only: PyTorch accepted no other size that was tried.",
        )
        for axis in sorted(unchanged_axes)
    ]


def note_weak_outputs(names: list[str], all_samples: Sequence[Sample], fresh: Sample | None) -> list[Note]:
    """Returns a note for each output that a wrong model could match too: one that is not finite, zero or constant.

    Args:
        all_samples: The samples so far, with the example first.
        fresh: The one that was drawn at the example's size, if PyTorch accepted it.
    """
    example = all_samples[0]
    if fresh is not None and all(map(torch.equal, example.inputs, fresh.inputs)):
        fresh = None  # Equal inputs say nothing about whether an output depends on them.
    notes = []
    for index, name in enumerate(names):
        outputs = [sample.expected[index] for sample in all_samples]
        if not any(np.isfinite(output).any() for output in outputs):
            text = f"The check proves nothing about '{name}': it holds no finite number."
        elif not any(output.any() for output in outputs):
            text = f"The check proves nothing about '{name}': it is all zeros."
        elif fresh is not None and np.array_equal(example.expected[index], fresh.expected[index]):
            text = f"The check proves little about '{name}': it does not depend on the inputs tried."
        else:
            continue
        notes.append(Note(NoteKind.WEAK_CHECK, text))
    return notes
