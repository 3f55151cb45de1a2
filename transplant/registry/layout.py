"""Layout policies: the order in which a build function sees its tensors' axes.

A policy only edits tags. It hands over tensors permuted to the order that it wants, and permutes the results
back. A transpose appears, once, where a tensor is read in another order than it is stored in.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from transplant._support.trees import as_list, leaves, map_leaves
from transplant.registry.sizes import Size
from transplant.registry.values import Arguments, Value, channels_last_order

MAX_RUNS = 5  # that TensorFlow's element-wise kernels broadcast over; see `axes_to_spread`


class Layout(StrEnum):
    CHANNELS_LAST = "channels_last"
    TORCH = "torch"


@dataclass(frozen=True)
class View:
    """A call as its build function sees it."""

    arguments: Arguments
    order: tuple[int, ...] = ()  # PyTorch's axis at each position
    restore: Callable[[Value], Value] = lambda result: result


@dataclass(frozen=True)
class Policy:
    description: str
    present: Callable[[Arguments, int | None], View]  # also takes the N of a name such as ConvNd
    needs: Layout | None  # None: a model's input looks past this layer for its order
    images: tuple[str, ...] = ()  # arguments that are images, beside the first
    keeps_images: bool = True

    def mark(self, result: Value, arguments: Arguments) -> Value:
        inherited = self.keeps_images and any(value.image for value in leaves(arguments, Value))
        return replace(
            result, image=result.rank >= 3 and (self.needs == Layout.CHANNELS_LAST or inherited or result.image)
        )


def _lead(values: list[Value]) -> Value:
    """The operand whose order the others take: the one that would cost most to transpose."""
    return max(values, key=lambda value: (not value.is_stored, sum(length != 1 for length in value.shape), value.image))


def _as_written(arguments: Arguments, spatial_rank: int | None) -> View:
    return View(arguments)


def channels_last_with(*images: str) -> Policy:
    """Channels-last for the first argument, the named ones and the results. Adds a missing batch axis."""

    def present(arguments: Arguments, spatial_rank: int | None) -> View:
        first = next(iter(arguments))
        unbatched = spatial_rank is not None and arguments[first].rank == spatial_rank + 1
        order = channels_last_order(arguments[first].rank + unbatched)

        def restore(result: Value) -> Value:
            result = result.unpermute(channels_last_order(result.rank))
            return result.squeeze(0) if unbatched else result

        names = [name for name in (first, *images) if arguments.get(name) is not None]
        moved = {name: arguments[name].with_rank(len(order)).permute(order) for name in names}
        return View({**arguments, **moved}, order, restore)

    return Policy("channels-last", present, Layout.CHANNELS_LAST, images)


def _broadcast(arguments: Arguments, spatial_rank: int | None) -> View:
    values = list(leaves(arguments, Value))
    if not values:
        return View(arguments)
    rank = max(value.rank for value in values)
    order = _lead(values).with_rank(rank).order

    def align(value: Value) -> Value:
        aligned = value.with_rank(rank).permute(order)
        while aligned.places[:1] == (None,) and value.rank < aligned.rank:  # TensorFlow adds leading axes itself
            aligned = aligned.squeeze(0)
        return aligned

    return View(map_leaves(arguments, Value, align), order, lambda result: result.with_rank(rank).unpermute(order))


def axes_to_spread(shapes: Sequence[Sequence[int | Size]]) -> int:
    """Along how many leading axes operands of these shapes must be made equal before TensorFlow can broadcast them.

    It merges each run of neighbouring axes along which the same operands repeat, and takes only so many runs.
    """

    def kind(axis: int, lengths: Sequence[int | Size]) -> int | tuple[bool, ...]:
        is_settled = len(set(lengths) - {1}) == 1  # else a dynamic length may turn out to be 1
        return tuple(length == 1 for length in lengths) if is_settled else axis

    axes = [(axis, lengths) for axis, lengths in enumerate(zip(*shapes, strict=True)) if set(lengths) != {1}]
    starts = [next(run)[0] for _, run in itertools.groupby(axes, lambda pair: kind(*pair))]
    return starts[1 - MAX_RUNS] if len(starts) > MAX_RUNS else 0


def along(*names: str, whole: bool = False) -> Policy:
    """Any order, with the named axis arguments remapped to non-negative positions. A result of lower rank has lost
    those axes. `whole` says that the order is also free where they are None; otherwise it is PyTorch's there.
    """

    def present(arguments: Arguments, spatial_rank: int | None) -> View:
        values = list(leaves(arguments, Value))
        rank = max(value.rank for value in leaves(next(iter(arguments.values())), Value))
        if rank == 0:  # PyTorch lets a scalar stand for a vector here
            view = present(map_leaves(arguments, Value, lambda value: value.with_rank(1)), spatial_rank)
            return replace(view, restore=lambda result: result.squeeze(0) if result.shape == (1,) else result)
        given = {name: arguments[name] for name in names if arguments[name] not in (None, [])}
        order = _lead([value for value in values if value.rank == rank]).order
        if len(given) < len(names) and not whole:
            order = tuple(range(rank))
        named = {axis % rank for axes in given.values() for axis in as_list(axes)}

        def restore(result: Value) -> Value:
            if result.rank == rank:
                return result.unpermute(order)
            remaining = [axis for axis in order if axis not in named]
            return result.unpermute(remaining) if result.rank == len(remaining) else result

        moved = map_leaves(arguments, Value, lambda value: value.permute(order) if value.rank == rank else value)
        return View({**moved, **map_leaves(given, int, lambda axis: order.index(axis % rank))}, order, restore)

    return Policy("any, with axes remapped", present, None)


def _last_axis_last(arguments: Arguments, spatial_rank: int | None) -> View:
    name, first = next(iter(arguments.items()))
    order = first.order if first.order[-1:] == (first.rank - 1,) else tuple(range(first.rank))
    return View({**arguments, name: first.permute(order)}, order, lambda result: result.unpermute(order[: result.rank]))


channels_last = channels_last_with()
torch_order = Policy("PyTorch's", _as_written, Layout.TORCH, keeps_images=False)
any_order = Policy("any", _broadcast, None)
last_axis_last = Policy("any that ends in the last axis", _last_axis_last, Layout.TORCH)
own_tags = Policy(
    "edits the tag", _as_written, Layout.TORCH
)  # for functions that call `permute` and `order` themselves
