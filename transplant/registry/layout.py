"""Layout policies, which choose the axis order in which a build function sees its tensors.

Each mapping names a policy. `Context.call` lets the policy permute the arguments, runs the build function, and lets the
policy permute the results back to PyTorch's axes. A policy only edits layout tags (see `values.py`), so it emits no
layer. If the build function then reads a tensor in another order than the stored one, the context emits one transpose.

For example, take `softmax(x, dim=1)` on an image that is stored as (N, H, W, C). Its policy `along("dim")` presents
`x` as (N, H, W, C) with `dim=3`, so no transpose is needed.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from transplant._support.trees import as_list, leaves, map_leaves
from transplant.registry.sizes import Size
from transplant.registry.values import Arguments, Value, channels_last_order

MAX_BROADCAST_RUNS = 5  # A limit of TensorFlow's element-wise kernels; see `count_axes_to_tile`.


class Layout(StrEnum):
    """The axis order of a Keras model's image inputs and outputs."""

    CHANNELS_LAST = "channels_last"
    TORCH = "torch"


@dataclass(frozen=True)
class PresentedCall:
    """A call as its build function sees it.

    Attributes:
        arguments: The arguments, with tensors permuted and axis numbers remapped.
        order: PyTorch's axis at each position of the permuted tensors. `Context.axis` reads it.
        restore: Takes a result of the build function, and returns it with PyTorch's axes.
    """

    arguments: Arguments
    order: tuple[int, ...] = ()
    restore: Callable[[Value], Value] = lambda result: result


@dataclass(frozen=True)
class LayoutPolicy:
    """How a mapping's tensors are permuted before its build function runs.

    Attributes:
        description: The text that `transplant layers NAME` shows.
        present: Takes the call's arguments and the N of a name such as ConvNd, and returns the permuted call.
        needs: The order that the layer needs, or None if it takes any. A model's input gets the order of the first
            layer that needs one.
        images: The arguments beside the first that are images.
        keeps_images: Whether a result counts as an image if an argument does.
    """

    description: str
    present: Callable[[Arguments, int | None], PresentedCall]
    needs: Layout | None
    images: tuple[str, ...] = ()
    keeps_images: bool = True

    def mark_image(self, result: Value, arguments: Arguments) -> Value:
        """Returns the result with its `image` flag set or cleared. An image has at least three axes."""
        is_inherited = self.keeps_images and any(value.image for value in leaves(arguments, Value))
        is_image = self.needs == Layout.CHANNELS_LAST or is_inherited or result.image
        return replace(result, image=is_image and result.rank >= 3)


def _leading_operand(values: list[Value]) -> Value:
    """Returns the operand whose order the others take: the one that would cost most to transpose.

    A weight costs nothing, because it is transposed once, when the model is built. Among computed tensors, the one
    with the most axes of a length other than 1 wins, and then an image.
    """

    def transpose_cost(value: Value) -> tuple[bool, int, bool]:
        return not value.is_stored, sum(length != 1 for length in value.shape), value.image

    return max(values, key=transpose_cost)


def _present_unchanged(arguments: Arguments, spatial_rank: int | None) -> PresentedCall:
    return PresentedCall(arguments)


def channels_last_with(*images: str) -> LayoutPolicy:
    """Returns the policy that presents the first argument and the named ones as (N, ..., C).

    The results are taken to be channels-last too. An unbatched image gets a batch axis, and the results lose it again.
    """

    def present(arguments: Arguments, spatial_rank: int | None) -> PresentedCall:
        first = next(iter(arguments))
        rank = arguments[first].rank
        is_unbatched = spatial_rank is not None and rank == spatial_rank + 1
        order = channels_last_order(rank + 1 if is_unbatched else rank)

        def restore(result: Value) -> Value:
            result = result.unpermute(channels_last_order(result.rank))
            return result.squeeze(0) if is_unbatched else result

        names = [name for name in (first, *images) if arguments.get(name) is not None]
        permuted = {name: arguments[name].with_rank(len(order)).permute(order) for name in names}
        return PresentedCall({**arguments, **permuted}, order, restore)

    return LayoutPolicy("runs channels-last", present, Layout.CHANNELS_LAST, images)


def _present_for_broadcasting(arguments: Arguments, spatial_rank: int | None) -> PresentedCall:
    """Presents all operands of an element-wise operation in the order in which the leading one is stored.

    For example, with an image that is stored as (N, H, W, C), a (C, 1, 1) bias is presented as (1, 1, C).
    """
    values = list(leaves(arguments, Value))
    if not values:
        return PresentedCall(arguments)
    rank = max(value.rank for value in values)
    order = _leading_operand(values).with_rank(rank).order

    def align(value: Value) -> Value:
        aligned = value.with_rank(rank).permute(order)
        # TensorFlow adds leading axes by itself, so those that were just added need no reshape.
        while aligned.source_axes[:1] == (None,) and value.rank < aligned.rank:
            aligned = aligned.squeeze(0)
        return aligned

    def restore(result: Value) -> Value:
        return result.with_rank(rank).unpermute(order)

    return PresentedCall(map_leaves(arguments, Value, align), order, restore)


def count_axes_to_tile(shapes: Sequence[Sequence[int | Size]]) -> int:
    """Returns along how many leading axes the operands must be tiled before TensorFlow can broadcast the rest.

    TensorFlow merges each run of neighbouring axes along which the same operands repeat, and its element-wise kernels
    take at most `MAX_BROADCAST_RUNS` runs. The shapes (2, 1, 2, 1, 2, 1) and (1, 2, 1, 2, 1, 2) have six. Tiling both
    along the first two axes makes one run of those, which leaves five.

    Args:
        shapes: The operands' shapes, all of the same rank.
    """
    run_keys: dict[int, object] = {}  # Neighbouring axes with equal keys form a run.
    for axis, lengths in enumerate(zip(*shapes, strict=True)):
        distinct_lengths = set(lengths) - {1}
        if len(distinct_lengths) == 1:
            run_keys[axis] = tuple(length == 1 for length in lengths)
        elif distinct_lengths:  # A dynamic length may turn out to be 1, so the axis may be a run of its own.
            run_keys[axis] = axis
    run_starts = [next(axes) for _, axes in itertools.groupby(run_keys, run_keys.get)]
    return run_starts[1 - MAX_BROADCAST_RUNS] if len(run_starts) > MAX_BROADCAST_RUNS else 0


def along(*names: str, whole: bool = False) -> LayoutPolicy:
    """Returns the policy that presents tensors in their stored order, and remaps axis arguments to match.

    Only tensors with the first argument's rank are permuted. A result of lower rank is taken to have lost the named
    axes, as in a reduction.

    Args:
        names: The arguments that hold an axis or a list of axes. They arrive as non-negative positions.
        whole: Whether the order is also free when such an argument is None or empty. That holds for a sum
            over all axes, but not for an `argmax` of the flattened tensor. Otherwise, the order is then PyTorch's.
    """

    def present(arguments: Arguments, spatial_rank: int | None) -> PresentedCall:
        first_argument = next(iter(arguments.values()))
        rank = max(value.rank for value in leaves(first_argument, Value))
        if rank == 0:  # PyTorch lets a scalar stand for a vector of one element here.
            as_vectors = present(map_leaves(arguments, Value, lambda value: value.with_rank(1)), spatial_rank)
            return replace(as_vectors, restore=lambda result: result.squeeze(0) if result.shape == (1,) else result)
        axis_arguments = {name: arguments[name] for name in names if arguments[name] not in (None, [])}
        if len(axis_arguments) == len(names) or whole:
            order = _leading_operand([value for value in leaves(arguments, Value) if value.rank == rank]).order
        else:
            order = tuple(range(rank))
        named_axes = {axis % rank for axes in axis_arguments.values() for axis in as_list(axes)}

        def restore(result: Value) -> Value:
            if result.rank == rank:
                return result.unpermute(order)
            remaining = [axis for axis in order if axis not in named_axes]
            return result.unpermute(remaining) if result.rank == len(remaining) else result

        permuted = map_leaves(arguments, Value, lambda value: value.permute(order) if value.rank == rank else value)
        remapped = map_leaves(axis_arguments, int, lambda axis: order.index(axis % rank))
        return PresentedCall({**permuted, **remapped}, order, restore)

    return LayoutPolicy("works in any axis order", present, None)


def _present_last_axis_last(arguments: Arguments, spatial_rank: int | None) -> PresentedCall:
    """Presents the first argument in its stored order if that ends in PyTorch's last axis, and else in PyTorch's."""
    name, first = next(iter(arguments.items()))
    order = first.order if first.order[-1:] == (first.rank - 1,) else tuple(range(first.rank))

    def restore(result: Value) -> Value:
        return result.unpermute(order[: result.rank])

    return PresentedCall({**arguments, name: first.permute(order)}, order, restore)


channels_last = channels_last_with()
torch_order = LayoutPolicy("runs in PyTorch's axis order", _present_unchanged, Layout.TORCH, keeps_images=False)
any_order = LayoutPolicy("works in any axis order", _present_for_broadcasting, None)
last_axis_last = LayoutPolicy(
    "works in any axis order that ends in PyTorch's last axis", _present_last_axis_last, Layout.TORCH
)
# This one is for build functions that read `Value.order` and call `permute` themselves.
own_tags = LayoutPolicy("moves data only if it has to", _present_unchanged, Layout.TORCH)
