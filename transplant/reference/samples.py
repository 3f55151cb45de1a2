"""Makes the inputs on which a model is checked: it chooses sizes, draws values, and reads the user's array files.

Throughout this module, `inputs` describes the model's inputs as a spec does, and `sizes` gives a length to each named
dynamic axis. All tensors are in PyTorch's axis order.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from transplant._support.array_files import ArrayFile
from transplant.errors import TransplantError
from transplant.reference.torch_forms import from_numpy
from transplant.registry.dtypes import kind_of
from transplant.spec.model import Bounds, Input, axis_bounds, axis_sizes

InputTensors = list[torch.Tensor]
Sizes = dict[str, int]
_MAX_INPUT_ELEMENTS = 2**22


def sizes_of(inputs: dict[str, Input], tensors: InputTensors) -> Sizes:
    """Returns the length that each dynamic axis has in these input tensors."""
    pairs = zip(inputs.items(), tensors, strict=True)
    return axis_sizes({name: replace(described, example=list(tensor.shape)) for (name, described), tensor in pairs})


def shapes_at(inputs: dict[str, Input], sizes: Sizes) -> list[list[int]]:
    """Returns the shape of each input when the dynamic axes have these sizes."""
    return [
        [sizes[axis] if isinstance(axis, str) else axis for axis in described.shape] for described in inputs.values()
    ]


def is_small(inputs: dict[str, Input], sizes: Sizes) -> bool:
    """Whether a run at these sizes is affordable: the inputs are small, or at most four times the example."""

    def count_elements(lengths: Sizes) -> int:
        return sum(math.prod(shape) for shape in shapes_at(inputs, lengths))

    return count_elements(sizes) <= max(_MAX_INPUT_ELEMENTS, 4 * count_elements(axis_sizes(inputs)))


def draw_example(inputs: dict[str, Input], generator: torch.Generator, is_cautious: bool = False) -> InputTensors:
    """Draws example inputs from their description alone.

    An input with a `range` is uniform within it. Without one, floats are standard normal, uint8 covers 0 to 255, and
    other integers are 0 or 1. With `is_cautious`, a float matrix without a range is uniform in [0, 1) instead.

    An integer vector whose range ends at the number of rows of another input cannot index those rows. It is taken for
    offsets into them, and rises evenly through its range.
    """
    row_counts = {described.example[0] for described in inputs.values() if len(described.example) > 1}

    def draw(described: Input) -> torch.Tensor:
        dtype = getattr(torch, described.dtype)
        if kind_of(described.dtype) in ("int", "bool"):
            low, high = described.range or (0, 255 if described.dtype == "uint8" else 1)
            if len(described.example) == 1 and low == 0 and high in row_counts - {1, *described.example}:
                return torch.linspace(0, high, described.example[0], dtype=torch.float64).round().to(dtype)
            return torch.randint(int(low), int(high) + 1, described.example, generator=generator).to(dtype)
        if described.range:
            low, high = described.range
            return low + (high - low) * torch.rand(described.example, generator=generator, dtype=dtype)
        distribution = torch.rand if is_cautious and len(described.example) == 2 else torch.randn
        return distribution(described.example, generator=generator, dtype=dtype)

    return [draw(described) for described in inputs.values()]


def tiled(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Returns a copy of the tensor in another shape of the same rank, with each axis repeated or cut to fit."""
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tensor.clone()


def draw_like(example: torch.Tensor, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """Draws a new input of this shape that the model is likely to accept, because it resembles the example.

    Ordinary floats become noise with the example's mean, spread and range. Ids, indices and masks are valid only with
    certain values, so they keep the example's own values, in another order.
    """
    if example.is_complex():
        return torch.randn(shape, generator=generator, dtype=example.dtype) * example.abs().mean()
    if not example.is_floating_point():
        return _shuffle_values(example, shape, generator)
    if not example.numel():
        return example
    low, high = example.min(), example.max()
    if low == high:  # A constant example, such as zeros, shows no spread.
        return low + torch.randn(shape, generator=generator, dtype=example.dtype)
    is_mask = example.numel() > 2 and bool(((example == low) | (example == high)).all())
    if is_mask or not example.isfinite().all():
        return _shuffle_values(example, shape, generator)
    noise = example.mean() + example.std() * torch.randn(shape, generator=generator, dtype=example.dtype)
    # Clipping would create ties, so a number that falls outside the range is drawn again inside it.
    uniform = low + (high - low) * torch.rand(shape, generator=generator, dtype=example.dtype)
    noise = torch.where((low <= noise) & (noise <= high), noise, uniform)
    if not has_integer_columns(example) or shape[1] != example.shape[1]:
        return noise
    shuffled_rows = tiled(example, shape)[torch.randperm(shape[0], generator=generator)]
    return torch.where(integer_columns(example), shuffled_rows, noise)


def _shuffle_values(example: torch.Tensor, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """Returns the example's own values, tiled to the shape, in random order. A sorted integer vector stays sorted."""
    values = tiled(example, shape).flatten()
    if example.ndim == 1 and example.dtype in (torch.int32, torch.int64) and bool((example.diff() >= 0).all()):
        return values.sort().values  # It may hold offsets, which are valid only in order. PyTorch does not check that.
    return values[torch.randperm(len(values), generator=generator)].reshape(shape)


def with_fitting_offsets(
    example: InputTensors, drawn: InputTensors, generator: torch.Generator, as_lengths: bool = False
) -> InputTensors:
    """Returns the drawn inputs, with new values for each vector that divides the rows of another input into sequences.

    In the example, such a vector rises from 0 to that input's number of rows. With `as_lengths`, it adds up to that
    number instead. Its new values do the same for the drawn input. No sequence is empty if there are enough rows.
    """
    fitted = list(drawn)
    for index, vector in enumerate(example):
        if vector.ndim != 1 or vector.dtype not in (torch.int32, torch.int64):
            continue
        offsets = torch.cat([vector.new_zeros(1), vector.cumsum(0)]) if as_lengths else vector
        sequence_count = len(drawn[index]) - (0 if as_lengths else 1)
        if len(offsets) < 2 or sequence_count < 1 or offsets[0] != 0 or (offsets.diff() < 0).any():
            continue
        pairs = zip(example, drawn, strict=True)
        row_counts = [len(new) for old, new in pairs if old.ndim and len(old) == offsets[-1] != len(vector)]
        if not row_counts:
            continue
        rows = row_counts[0]
        cuts = torch.randperm(max(rows - 1, 0), generator=generator)[: sequence_count - 1].sort().values + 1
        ends = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full([sequence_count - len(cuts)], rows)])
        fitted[index] = (ends.diff() if as_lengths else ends).to(vector.dtype)
    return fitted


def integer_columns(table: torch.Tensor) -> torch.Tensor:
    """Returns a mask of the columns of a float matrix that hold only integers.

    Such a column probably holds ids. In a list of boxes, for example, one column gives the index of each box's image.
    """
    return (table == table.round()).all(0)


def has_integer_columns(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a float matrix with a column that holds only integers."""
    return tensor.ndim == 2 and tensor.is_floating_point() and bool(integer_columns(tensor).any())


def other_sizes(inputs: dict[str, Input]) -> Iterator[Sizes]:
    """Yields sizes other than the example's at which to check the model, the most revealing first.

    The first candidates change all dynamic axes together, to odd and unequal lengths where possible. The model may
    reject those, so the later ones change a single axis. All lie within the declared bounds, and none comes twice.
    """
    example_sizes = axis_sizes(inputs)
    bounds = axis_bounds(inputs)
    batch_axes = {described.shape[0] for described in inputs.values() if described.shape}
    lengths = {
        axis: _other_lengths(size, bounds[axis], position, is_batch=axis in batch_axes)
        for position, (axis, size) in enumerate(example_sizes.items())
    }
    all_changed = [dict(zip(lengths, row, strict=True)) for row in zip(*lengths.values(), strict=True)]
    one_changed = [{**example_sizes, axis: length} for axis in lengths for length in lengths[axis]]
    seen = [example_sizes]
    for candidate in all_changed + one_changed:
        if candidate not in seen:
            seen.append(candidate)
            yield candidate


def _other_lengths(size: int, bounds: Bounds, position: int, is_batch: bool) -> list[int]:
    """Returns the lengths to try for one dynamic axis, best first. The list is equally long for every axis.

    Args:
        size: The axis's length in the example.
        bounds: The lengths that the axis may have.
        position: The axis's index among the dynamic axes. Neighbours grow by different amounts, so that a square
            example does not stay square.
        is_batch: Whether it is the first axis of some input. The first tries then add only one item.
    """
    step = bounds.multiple_of
    if is_batch and step == 1:
        wanted = [size + 1] * 3
    else:
        spacing = 1 + position % 2
        larger_odd = size + size % 2 + 2 * spacing - 1
        wanted = [larger_odd, size + 8 * spacing, size + 32 * spacing]
        if step > 1:
            wanted = [length if length % step == 0 else size + step * spacing for length in wanted]
    wanted += [size * 2, size + step, size - step, size // 2]
    allowed = [length for length in wanted if length != size and bounds.allows(length)]
    filler = allowed[-1] if allowed else size
    return allowed + [filler] * (len(wanted) - len(allowed))


def smaller_sizes(inputs: dict[str, Input], sizes: Sizes) -> Sizes:
    """Returns about half of each size, where the bounds allow that.

    A half above 32 is rounded down to a multiple of 32, which a network with five downsampling stages accepts.
    """
    bounds = axis_bounds(inputs)
    smaller = {}
    for axis, size in sizes.items():
        half = max(1, size // 2)
        if half > 32:
            half -= half % 32
        smaller[axis] = half if bounds[axis].allows(half) else size
    return smaller


def read_arrays(
    path: Path, inputs: dict[str, Input], outputs: Sequence[str], defaults: dict[str, torch.Tensor]
) -> tuple[InputTensors, list[np.ndarray]]:
    """Reads inputs and recorded outputs from an .npz file, or a single input from an .npy file.

    Each array is found by its name in the spec, or by its position: "input_0", "output_0" and so on.

    Args:
        path: The file.
        inputs: The inputs to read.
        outputs: The names of the outputs to read. It is empty if only the inputs are wanted.
        defaults: Tensors, by name, for inputs that the file may omit.

    Raises:
        TransplantError: An array is missing or has the wrong shape. If outputs are read, the file must also hold no
            more positional arrays than the spec has.
    """
    arrays = ArrayFile(path)
    arrays.left = {name: tensor.numpy() for name, tensor in defaults.items()} | arrays.left
    tensors = [from_numpy(arrays.take(name, f"input_{index}")) for index, name in enumerate(inputs)]
    tensors = check_shapes(path, inputs, tensors)
    recorded = [arrays.take(name, f"output_{index}") for index, name in enumerate(outputs)]
    unread = [key for key in arrays.left if key.startswith(("input_", "output_")) and key not in defaults]
    if outputs and unread:
        raise TransplantError(f"{path} also contains '{unread[0]}', but the model has no such input or output.")
    return tensors, recorded


def check_shapes(origin: object, inputs: dict[str, Input], tensors: InputTensors) -> InputTensors:
    """Returns the tensors if their number, ranks and fixed sizes fit the inputs. `origin` names them in the error."""
    if len(tensors) != len(inputs):
        raise TransplantError(f"{origin}: The model takes {len(inputs)} inputs, not {len(tensors)}.")
    for (name, described), tensor in zip(inputs.items(), tensors, strict=True):
        pairs = zip(described.shape, tensor.shape, strict=False)
        if tensor.ndim != len(described.shape) or any(isinstance(axis, int) and axis != size for axis, size in pairs):
            raise TransplantError(
                f"{origin}: '{name}' has the shape {list(tensor.shape)}, but the model takes "
                f"[{', '.join(map(str, described.shape))}]. Give it in PyTorch's axis order."
            )
    return tensors


def preprocess(described: Input, tensor: torch.Tensor, undo: bool = False) -> torch.Tensor:
    """Applies an input's preprocessing, `(x * scale - mean) / std`, with the channels on axis 1.

    That turns an input of the converted model into an input of the original. With `undo`, it goes the other way, and
    gives float64 values, which are rounded if the converted model takes integers.
    """
    if not described.preprocess:
        return tensor
    per_channel = [-1] + [1] * (tensor.ndim - 2)
    scale, mean, std = (
        torch.tensor(described.preprocess.get(step, neutral), dtype=torch.float32).reshape(per_channel)
        for step, neutral in (("scale", 1), ("mean", 0), ("std", 1))
    )
    reversed_axes = [1] if described.preprocess.get("reverse_channels") else []
    if not undo:
        return (tensor.float().flip(reversed_axes) * scale - mean) / std
    raw = ((tensor.double() * std + mean) / scale).flip(reversed_axes)
    return raw if kind_of(described.dtype) == "float" else raw.round()
