"""What a build function sees of a tensor: PyTorch's axes, wherever Keras stores them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeAlias, cast

from transplant._support.types import Array, KerasTensor
from transplant.registry.sizes import FLOAT, Number, Size

Arguments: TypeAlias = dict[str, Any]  # by name; the build function's signature gives each one's type


Kind = Enum("Kind", "PARAMETER FROZEN BUFFER CONSTANT")


@dataclass(frozen=True, eq=False)
class Stored:
    """Numbers that are known before the model runs. They become a variable in the order their reader needs."""

    key: str | None  # in the checkpoint; None for a constant
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Any]  # gives the NumPy array


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor and its layout tag. Permuting, squeezing and unsqueezing only edit the tag."""

    source: Any  # a KerasTensor or a Stored
    places: tuple[int | None, ...]  # for each axis, the source's axis that holds it; None for an added axis of 1
    image: bool = False  # comes from a convolution, pooling or resize
    nonnegative: bool = False  # lets a max pool pad with zeros, which stock Keras can do

    @staticmethod
    def of(source: "KerasTensor|Stored") -> "Value":
        return Value(source, tuple(range(len(source.shape))))

    @staticmethod
    def constant(array: Array) -> "Value":
        return Value.of(Stored(None, Kind.CONSTANT, array.shape, array.dtype.name, lambda: array))

    @property
    def rank(self) -> int:
        return len(self.places)

    @property
    def dtype(self) -> str:
        return str(self.source.dtype)

    @property
    def shape(self) -> tuple[Any, ...]:
        """An int for each fixed axis, a Size for each dynamic one."""
        return tuple(1 if place is None else self._length(place) for place in self.places)

    def _length(self, place: int) -> int | Size:
        fixed = self.source.shape[place]
        return replace(Size.of(self.source, f"dim({{}}, {place})"), is_length=True) if fixed is None else fixed

    @property
    def is_stored(self) -> bool:
        return isinstance(self.source, Stored)

    @property
    def is_constant(self) -> bool:
        return self.is_stored and self.source.kind is Kind.CONSTANT

    @property
    def order(self) -> tuple[int, ...]:
        """The axes in the order in which they are stored."""
        if self.image and self.is_stored_as(order := channels_last_order(self.rank)):
            return order
        position, positions = -1, []
        for place in self.places:  # an added axis follows the one before it
            position = position if place is None else place
            positions.append(position)
        return tuple(sorted(range(self.rank), key=positions.__getitem__))

    def is_stored_as(self, order: Sequence[int]) -> bool:
        places = [place for axis in order if (place := self.places[axis]) is not None]
        return places == sorted(places)

    def permute(self, order: Iterable[int]) -> "Value":
        return replace(self, places=tuple(self.places[axis] for axis in order))

    def unpermute(self, order: Sequence[int]) -> "Value":
        """Undoes `permute(order)`."""
        return self.permute(sorted(range(len(order)), key=order.__getitem__))

    def unsqueeze(self, axis: int) -> "Value":
        axis %= self.rank + 1
        return replace(self, places=(*self.places[:axis], None, *self.places[axis:]))

    def squeeze(self, *axes: int) -> "Value":
        gone = {axis % self.rank for axis in axes}
        assert all(self.shape[axis] == 1 for axis in gone), "only an axis of length 1 can be squeezed"
        return self.permute(axis for axis in range(self.rank) if axis not in gone)

    def with_rank(self, rank: int) -> "Value":
        """With leading axes of length 1, as broadcasting adds them."""
        return replace(self, places=(None,) * (rank - self.rank) + self.places)

    def view_of(self, array: Array) -> Array:
        """Applies the tag to an array that holds the source's numbers."""
        kept = [place for place in self.places if place is not None]
        shape = [1 if place is None else array.shape[place] for place in self.places]
        return array.transpose(kept + self._squeezed()).reshape(shape)

    def source_of(self, array: Array) -> Array:
        """Undoes `view_of`."""
        order = [place for place in self.places if place is not None] + self._squeezed()
        shape = [length for length, place in zip(array.shape, self.places, strict=True) if place is not None]
        return array.reshape(shape + [1] * len(self._squeezed())).transpose([order.index(i) for i in sorted(order)])

    def _squeezed(self) -> list[int]:
        return [place for place in range(len(self.source.shape)) if place not in self.places]


def channels_last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1) if rank >= 3 else tuple(range(rank))


def item_of(tensor: Value) -> Number:
    """A tensor's one number, which no gradient passes."""
    if tensor.is_constant:
        return cast(float, tensor.source.read().item())
    is_float = "float" in tensor.dtype
    template = f"cast(stop_gradient(reshape({{}}, [])), {FLOAT if is_float else 'int32'!r})"
    return replace(Size.of(tensor.source, template, is_float), is_double=tensor.dtype == "float64")
