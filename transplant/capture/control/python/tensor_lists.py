"""A list that a loop has filled, so that its length is known only when the model runs.

The list holds one `TensorList` in place of all those items. Each tensor in an item is a column of the run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor

from transplant._support.torch_private import pytree
from transplant.capture.control.signals import Refusal
from transplant.capture.control.symbolic.guards import expression_of
from transplant.capture.control.symbolic.numbers import NUMBERS, as_tensor

_VARYING: Any = (Tensor, *NUMBERS)


@dataclass(frozen=True, eq=False)
class Column:
    """Stacked; or, where the items differ in length along `axis`, joined along that one, which then comes first."""

    rows: Tensor
    is_number: bool = False
    axis: int | None = None
    lengths: Tensor | None = None

    @property
    def count(self) -> Any:
        return (self.rows if self.lengths is None else self.lengths).shape[0]

    @property
    def item_shape(self) -> list[Any]:
        """With None for the length that differs."""
        shape: list[Any] = list(self.rows.shape[1:])
        return shape if self.axis is None else [*shape[: self.axis], None, *shape[self.axis :]]

    def along(self, axis: int | None) -> "Column":
        if axis == self.axis or axis is None:
            return self
        stacked = self.stacked()
        lengths = torch.full([stacked.shape[0]], stacked.shape[axis + 1], dtype=torch.int64)
        return replace(self, rows=stacked.movedim(axis + 1, 1).flatten(0, 1), axis=axis, lengths=lengths)

    def stacked(self) -> Tensor:
        if self.lengths is None or self.axis is None:
            return self.rows
        length = self.lengths.max()
        if not (self.lengths == length).all():
            raise RuntimeError("stack expects each tensor to be equal size")
        return self.rows.reshape(self.count, length.item(), *self.rows.shape[1:]).movedim(1, self.axis + 1)

    def item(self, index: int) -> object:
        if self.lengths is None:
            return self.rows[index].item() if self.is_number else self.rows[index]
        start, length = self.lengths[:index].sum().item(), self.lengths[index].item()
        return self.rows.index_select(0, start + torch.arange(length)).movedim(0, self.axis)

    def emptied(self, is_outside: Callable[[sympy.Basic], bool]) -> "Column":
        """One without items, whose shape holds no length that is known only inside the loop."""
        shape = self.item_shape
        axis = _only(
            [axis for axis, length in enumerate(shape) if length is None or not is_outside(expression_of(length))]
        )
        rows = torch.zeros([0, *(length for place, length in enumerate(shape) if place != axis)], dtype=self.rows.dtype)
        return Column(rows, self.is_number, axis, None if axis is None else torch.zeros([0], dtype=torch.int64))


def _only(axes: Sequence[int]) -> int | None:
    if len(axes) > 1:
        raise Refusal("fills a list, in a loop, with tensors that differ in more than one length")
    return axes[0] if axes else None


def _aligned(columns: Sequence[Column]) -> list[Column]:
    if len({(len(column.item_shape), column.is_number) for column in columns}) > 1:
        raise Refusal("fills a list, in a loop, with tensors that differ in their number of axes")
    by_axis = zip(*(column.item_shape for column in columns), strict=True)
    kinds = [{length if length is None else expression_of(length) for length in lengths} for lengths in by_axis]
    axis = _only([axis for axis, lengths in enumerate(kinds) if len(lengths) > 1 or None in lengths])
    return [column.along(axis) for column in columns]


def _joined(columns: Sequence[Column]) -> Column:
    first, *others = columns = _aligned(columns)
    if not others:
        return first
    lengths = None if first.lengths is None else torch.cat([column.lengths for column in columns])
    return replace(first, rows=torch.cat([column.rows for column in columns]), lengths=lengths)


@dataclass(frozen=True, eq=False)
class TensorList:
    columns: tuple[Column, ...]
    form: Any  # of an item: its structure, and what in it is no tensor or number

    @staticmethod
    def of(items: Sequence[object]) -> "TensorList":
        """All items of a list, among which there may be runs."""
        runs = [item if isinstance(item, TensorList) else _single(item) for item in items]
        if len(runs) == 1:
            return runs[0]
        if any(run.form != runs[0].form for run in runs):
            raise Refusal("fills a list, in a loop, with things of different kinds")
        return TensorList(tuple(map(_joined, zip(*(run.columns for run in runs), strict=True))), runs[0].form)

    def aligned_with(self, other: "TensorList") -> tuple["TensorList", "TensorList"]:
        if self.form != other.form:
            raise Refusal("fills a list with things of different kinds")
        mine, theirs = zip(*map(_aligned, zip(self.columns, other.columns, strict=True)), strict=True)
        return self if mine == self.columns else TensorList(mine, self.form), TensorList(theirs, self.form)

    def item(self, index: int) -> object:
        items = (column.item(index) for column in self.columns)
        return pytree.tree_unflatten(
            [next(items) if leaf is ... else leaf for leaf in self.form.leaves], self.form.tree
        )

    def emptied(self, is_outside: Callable[[sympy.Basic], bool]) -> "TensorList":
        return TensorList(tuple(column.emptied(is_outside) for column in self.columns), self.form)


@dataclass(frozen=True, slots=True)
class _Form:
    tree: object
    leaves: tuple[object, ...]


def _single(item: object) -> TensorList:
    things, tree = pytree.tree_flatten(item)
    columns = [
        Column(as_tensor(thing)[None], not isinstance(thing, Tensor)) for thing in things if isinstance(thing, _VARYING)
    ]
    if not columns:
        raise Refusal(f"fills a list with {type(item).__name__} objects, in a loop of dynamic length")
    return TensorList(
        tuple(columns), _Form(tree, tuple(... if isinstance(thing, _VARYING) else thing for thing in things))
    )


def has_run(thing: object) -> bool:
    return isinstance(thing, list | tuple) and any(isinstance(item, TensorList) for item in thing)


def stacked_leaves(items: Sequence[object]) -> tuple[list[Tensor], Any]:
    """Each tensor of an item, stacked over all items; and an item's structure."""
    run = TensorList.of(items)
    return [column.stacked() for column in run.columns], run.form.tree
