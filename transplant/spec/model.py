"""A spec as it is written: with its blocks, parameters and repetitions."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transplant.registry.layout import Layout

VERSION = 1
PREVIOUS = "previous"  # in `inputs`: the result of the layer before
SKIPPED = "_"  # in `outputs`: a result that nothing reads


@dataclass(frozen=True)
class Bounds:
    """The sizes that a dynamic axis may take."""

    min: int = 1
    max: int | None = None
    multiple_of: int = 1
    enforce: bool = False  # the numbers would be wrong at other sizes, so the model fails there

    def allow(self, size: int) -> bool:
        return self.min <= size <= (self.max or size) and size % self.multiple_of == 0

    def __str__(self) -> str:
        parts = [self.min > 1 and f"at least {self.min}", self.max and f"at most {self.max}"]
        parts.append(self.multiple_of > 1 and f"a multiple of {self.multiple_of}")
        return ", ".join(str(part) for part in parts if part)


@dataclass
class Input:
    shape: list[int | str]
    example: list[int]
    dtype: str = "float32"
    range: list[float] | None = None
    axes: dict[str, Bounds] = field(default_factory=dict)
    preprocess: dict[str, Any] = field(default_factory=dict)
    layout: Layout | None = None


@dataclass
class Output:
    value: str
    layout: Layout | None = None
    line: int = field(default=0, compare=False)


@dataclass
class Layer:
    type: str
    name: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    inputs: list[str] | None = None
    outputs: list[str] | None = None
    repeat: Any = None
    when: Any = True
    layers: list["Layer"] | None = None  # of a Sequential
    bodies: dict[str, "Block"] = field(default_factory=dict)  # of an If or a While
    line: int = field(default=0, compare=False)
    lines: dict[str, int] = field(default_factory=dict, compare=False)  # of each key


@dataclass
class Block:
    inputs: list[str]
    params: dict[str, Any]  # with their defaults; `...` where there is none
    layers: list[Layer]
    outputs: list[str] | None = None
    line: int = field(default=0, compare=False)


@dataclass
class Source:
    model: str
    args: dict[str, Any] = field(default_factory=dict)

    @property
    def location(self) -> str:
        """The file or the module that holds the model."""
        return self.model.rpartition(":")[0]


@dataclass
class CapturedFrom(Source):
    """The class that `transplant init` captured the layers from.

    Attributes:
        digest: That of the architecture as it was written. While it fits, the layers may be captured again.
        optional: Whether the layers are right for any checkpoint, so that the config converts without the class.
    """

    digest: str | None = None
    optional: bool = False


@dataclass
class State:
    """What an input holds on the first call. On each later one it holds the output `NAME_next` of the call before."""

    start: Any = 0  # a number, nested lists of numbers, or the key of a checkpoint's tensor
    shape: list[int] | None = None  # of the start, where that is not the example's


def next_of(state: str) -> str:
    return f"{state}_next"


@dataclass(frozen=True)
class Cut:
    """What the user asks of the Keras model's structure."""

    outputs: tuple[str, ...] = ()  # names of outputs and paths of modules, in place of all the outputs
    nested: bool = False


@dataclass
class Spec:
    """A model's architecture in PyTorch's terms."""

    inputs: dict[str, Input]
    layers: list[Layer]
    outputs: dict[str, Output] = field(default_factory=dict)
    blocks: dict[str, Block] = field(default_factory=dict)
    source: Source | None = None
    plugins: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    tied: dict[str, str] = field(default_factory=dict)
    state: dict[str, State] = field(default_factory=dict)  # they are the last inputs, and give the last outputs
    captured_from: CapturedFrom | None = None
    path: Path | None = field(default=None, compare=False)

    @property
    def folder(self) -> Path:
        """What the spec's file names are relative to."""
        return self.path.parent if self.path else Path()

    def to_yaml(self) -> str:
        """The spec as text that reads back unchanged. Every constant is inline."""
        from transplant.spec.write import to_yaml

        return to_yaml(self)

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Writes the YAML file, and large constants into an .npz file. Only `force` replaces a person's config."""
        from transplant.spec.write import save

        save(self, Path(path), force)


def axis_sizes(inputs: dict[str, Input]) -> dict[str, int]:
    """The example's size on each dynamic axis."""
    pairs = (pair for described in inputs.values() for pair in zip(described.shape, described.example, strict=True))
    return {axis: size for axis, size in pairs if isinstance(axis, str)}


def axis_bounds(inputs: dict[str, Input]) -> dict[str, Bounds]:
    given = {axis: bounds for described in inputs.values() for axis, bounds in described.axes.items()}
    return {axis: given.get(axis, Bounds()) for axis in axis_sizes(inputs)}
