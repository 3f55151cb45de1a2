"""Replaces slices that together cut a tensor into parts by one `Split` layer. `assemble.py` calls this.

    before:   a = Formula("slice_axis(x, 1, None, 3)")(x);  b = Formula("slice_axis(x, 1, 3, None)")(x)
    after:    a, b = Split([3, 2], axis=1)(x)                 for an axis of length 5

The slices must cover an axis of fixed length without a gap or an overlap, and belong to one PyTorch module. The same
goes for `select_axis`, which takes one item and drops the axis.
"""

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from transplant._support.formula_tree import call_with_constants
from transplant.build.tape import TapeStep


class _AxisSlice(NamedTuple):
    """A step that takes a fixed range of items along one axis of its only input."""

    step: TapeStep
    axis: int
    items: range
    keeps_axis: bool


def merge_slices(steps: list[TapeStep], among: Container[int] | None = None) -> list[TapeStep]:
    """Returns the steps, with one `Split` in place of each set of slices that covers a tensor.

    Args:
        among: The ids of the tensors whose slices are considered. By default, all are.
    """
    groups: dict[object, list[_AxisSlice]] = defaultdict(list)
    for step in steps:
        part = _match_slice(step)
        if part and (among is None or id(step.inputs[0]) in among):
            groups[id(step.inputs[0]), part.axis, part.keeps_axis, step.origin.module_path].append(part)
    replacements: dict[int, list[TapeStep]] = {}
    for parts in groups.values():
        earliest = parts[0].step
        parts.sort(key=lambda part: part.items.start)
        if _covers_axis(parts):
            replacements.update({id(part.step): [] for part in parts})
            replacements[id(earliest)] = [_split_step(parts, earliest)]
    return [kept for step in steps for kept in replacements.get(id(step), [step])]


def _match_slice(step: TapeStep) -> _AxisSlice | None:
    """Matches an unnamed formula that is one `slice_axis` with step 1, or one `select_axis`, on a fixed axis."""
    if not step.is_formula or step.is_named:
        return None
    match call_with_constants(step.layer.tree):
        case "slice_axis", [int(axis), int() | None as start, int() | None as stop, *stride] if stride in ([], [1]):
            taken, keeps_axis = slice(start, stop), True
        case "select_axis", [int(axis), int(index)]:
            taken, keeps_axis = slice(index, index + 1 or None), False
        case _:
            return None
    length = step.inputs[0].shape[axis]
    if axis < 0 or not length:
        return None
    return _AxisSlice(step, axis, range(length)[taken], keeps_axis)


def _covers_axis(parts: list[_AxisSlice]) -> bool:
    """Returns whether these two or more sorted slices are not empty, and take each item of the axis exactly once."""
    length = parts[0].step.inputs[0].shape[parts[0].axis]
    starts = [part.items.start for part in parts]
    stops = [part.items.stop for part in parts]
    return len(parts) > 1 and all(part.items for part in parts) and [*starts, length] == [0, *stops]


def _split_step(parts: list[_AxisSlice], earliest: TapeStep) -> TapeStep:
    """Makes the `Split` for sorted slices. It takes over their output tensors, and the name of the earliest one."""
    from transplant._support.keras_private import connect
    from transplant.layers import Split

    x = earliest.inputs[0]
    sizes = [len(part.items) for part in parts] if parts[0].keeps_axis else None
    axis = -1 if parts[0].axis == x.ndim - 1 else parts[0].axis
    layer = Split(sizes, axis, name=earliest.layer.name, dtype=earliest.layer.dtype_policy)
    outputs = [part.step.outputs[0] for part in parts]
    connect(layer, [x], {}, outputs)
    return TapeStep(layer, [x], {}, [x], outputs, earliest.origin)
