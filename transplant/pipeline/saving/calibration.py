"""Calibration samples from a stack in an .npz file, or from a folder of pictures."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from transplant._support.array_files import ArrayFile
from transplant._support.extras import extra
from transplant.errors import TransplantError, first_line
from transplant.export.options import Pixels

Sample = TypeVar("Sample", bound=Sequence[object])
MAX_PICTURES = 512
_PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif")
_OUTLIER = 8  # times the largest number of a usual sample


def read_samples(
    path: Path, examples: Mapping[str, tuple[int, ...]], pixels: Mapping[int, Pixels]
) -> list[list[np.ndarray]]:
    """`examples` are the inputs' shapes, in the axes that the samples are to have."""
    if not os.path.isdir(path):
        arrays = ArrayFile(path)
        stacks = [arrays.take(name, f"input_{place}") for place, name in enumerate(examples)]
        if len({stack.shape[:1] for stack in stacks}) > 1 or not stacks[0].shape[:1] > (0,):
            raise TransplantError(
                f"{path}: The first axis counts the samples, but the shapes are {[x.shape for x in stacks]}."
            )
        ranks, batch = [len(shape) for shape in examples.values()], next(iter(examples.values()))[:1]
        if all(stack.ndim == rank + 1 for stack, rank in zip(stacks, ranks, strict=True)):
            return [list(sample) for sample in zip(*stacks, strict=True)]
        return _batches(stacks, *batch)
    (batch_size, *sizes), *others = examples.values()
    if others or len(sizes) != 3 or 0 not in pixels:
        raise TransplantError(
            f"{path}: Pictures calibrate only in `convert`, a model of one picture whose config has a `preprocess`. "
            "Add that, or give the prepared inputs in an .npz file."
        )
    channels = sizes.pop(0)
    files = sorted(file for file in path.rglob("[!.]*") if file.suffix.lower() in _PICTURES)
    if not files or channels not in (1, 3):
        raise TransplantError(f"{path} holds no pictures ({', '.join(_PICTURES)}) for {channels} channels.")
    stack = np.stack([_picture(file, channels, *sizes) for file in files[:: -(-len(files) // MAX_PICTURES)]])
    prepared = (stack - np.array(pixels[0].mean, "float32")) / np.array(pixels[0].std, "float32")
    return _batches([np.moveaxis(prepared, 3, 1)], batch_size)


def _batches(stacks: list[np.ndarray], size: int = 1) -> list[list[np.ndarray]]:
    """The last one is filled up from the start."""
    count = len(stacks[0])
    return [[stack[np.arange(start, start + size) % count] for stack in stacks] for start in range(0, count, size)]


def _picture(file: Path, channels: int, height: int, width: int) -> np.ndarray:
    """Upright, and cropped in the middle to the input's proportions."""
    image, operations = (extra(f"PIL.{name}", "A folder of pictures") for name in ("Image", "ImageOps"))
    try:
        with image.open(file) as opened:
            upright = operations.exif_transpose(opened).convert("RGB" if channels == 3 else "L")
    except (OSError, ValueError, image.DecompressionBombError) as problem:
        raise TransplantError(f"Cannot read the picture {file}: {first_line(problem)}") from problem
    return np.asarray(operations.fit(upright, (width, height)), "float32").reshape(height, width, channels)


def without_outliers(samples: list[Sample]) -> tuple[list[Sample], list[str]]:
    """A few samples far beyond the others would make every step coarse. With a line for the report."""
    arrays = [[np.asarray(x) for x in sample] for sample in samples]
    peaks = np.array([[np.abs(x).max(initial=0) if x.dtype.kind == "f" else 0 for x in sample] for sample in arrays])
    if len(samples) < 4:
        return samples, []
    usual = np.quantile(peaks, 0.9, 0, method="lower")
    wild = np.flatnonzero(((peaks > _OUTLIER * usual) & (usual > 0)).any(1)).tolist()
    lines = [f"left out of the calibration, as over {_OUTLIER} times the others: samples {wild}"] if wild else []
    return [sample for number, sample in enumerate(samples) if number not in wild], lines
