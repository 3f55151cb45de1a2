"""Restates the functions of Python and PyTorch that loop or branch, so that the interpreter can trace them.

The builtin `sum` is written in C, and cannot loop over a sequence of dynamic length. `sum_items` does the same with a
`for` statement. The interpreter runs the functions in this file as if they were the model's own, so that statement
becomes a loop in the graph. `builtins` registers them as overrides.

The parameters of the replacements of PyTorch's operators keep PyTorch's names, since a model may pass them by keyword.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from transplant._support.torch_private import pytree
from transplant.capture.control.tensor_lists import stack_leaves
from transplant.capture.overrides.scans import combine_at_distance, scanned_length

Carry = TypeVar("Carry")


def list_items(items: Iterable[object]) -> list[object]:
    """Replace `list(items)`. Over a dynamic length, the result holds a `TensorList`."""
    result = []
    for item in items:
        result.append(item)
    return result


def sum_items(items: Iterable[object], start: Any = 0) -> object:
    """Replace `sum`."""
    for item in items:
        start = start + item
    return start


def reduce_items(function: Callable[..., object], items: Sequence[object], *initial: object) -> object:
    """Replace `functools.reduce`. Without an initial value, the first item serves as one."""
    result = initial[0] if initial else items[0]
    remaining = items if initial else items[1:]
    for item in remaining:
        result = function(result, item)
    return result


def has_item_with_truth(items: Iterable[object], truth: bool) -> bool:
    """Return whether some item has this truth value. With True it replaces `any`, and with False `not all`."""
    for item in items:  # noqa: SIM110, since it replaces `any`
        if bool(item) == truth:
            return True
    return False


def assert_true(condition: object, message: object = "") -> None:
    """Replace `torch._assert`."""
    if not condition:
        raise AssertionError(message)


def cond(
    pred: object, true_fn: Callable[..., object], false_fn: Callable[..., object], operands: Sequence[object] = ()
) -> object:
    """Replace `torch.cond`."""
    if pred:
        return true_fn(*operands)
    return false_fn(*operands)


def while_loop(
    cond_fn: Callable[..., object],
    body_fn: Callable[..., Iterable[object]],
    carried_inputs: list[object] | tuple[object, ...],
    others: Sequence[object] = (),
) -> object:
    """Replace `torch.while_loop`. An exported program passes the values that the loop only reads as `others`."""
    while cond_fn(*carried_inputs, *others):
        carried_inputs = type(carried_inputs)(body_fn(*carried_inputs, *others))
    return carried_inputs


def scan(
    combine_fn: Callable[..., tuple[Carry, object]],
    init: Carry,
    xs: object,
    *,
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
) -> tuple[Carry, Any]:
    """Replace PyTorch's `scan`, which calls `carry, y = combine_fn(carry, x)` for each slice `x` of `xs` along `dim`.

    Returns:
        The last carry, and the stacked `y`. Both `xs` and `y` may be nested lists or dicts of tensors. If `xs` is None,
        `length` gives the number of steps, and `x` is None in each.
    """
    if xs is None:
        return scan(lambda carry, _: combine_fn(carry, None), init, torch.arange(length or 0), reverse=reverse)
    inputs, input_structure = pytree.tree_flatten(xs)
    dim %= inputs[0].ndim
    inputs = [x.movedim(dim, 0).flip(0) if reverse else x.movedim(dim, 0) for x in inputs]
    steps = []
    for index in range(inputs[0].shape[0]):
        init, step = combine_fn(init, pytree.tree_unflatten([x[index] for x in inputs], input_structure))
        steps.append(step)
    stacked, structure = stack_leaves(steps)
    stacked = [y.flip(0) if reverse else y for y in stacked]
    return init, pytree.tree_unflatten([y.movedim(0, dim) if dim < y.ndim else y for y in stacked], structure)


def associative_scan(
    combine_fn: Callable[[Carry, Carry], Carry],
    xs: Carry,
    dim: int,
    reverse: bool = False,
    combine_mode: str = "pointwise",
) -> Carry:
    """Replace PyTorch's `associative_scan`, whose two modes compute the same. `overrides/scans.py` explains how."""
    length = scanned_length(xs, dim)
    distance = 1
    while distance < length:
        xs = combine_at_distance(combine_fn, xs, dim, reverse, distance)
        distance *= 2
    return xs


def mapped(f: Callable[..., object], xs: object, *args: object) -> object:
    """Replace PyTorch's `map`, which stacks `f(x, *args)` for each row `x` of `xs`. It is a scan without a carry."""
    return scan(lambda no_carry, x: (no_carry, f(x, *args)), None, xs)[1]


def flat_scan(
    combine_fn: Callable[..., Iterable[object]], init: Sequence[object], xs: Sequence[object], others: Sequence[object]
) -> object:
    """Replace the `scan` operator of an exported program, whose function takes and gives flat lists of tensors."""

    def step(carry: Sequence[object], x: Sequence[object]) -> tuple[list[object], list[object]]:
        results = list(combine_fn(*carry, *x, *others))
        return results[: len(init)], results[len(init) :]

    last_carry, stacked = scan(step, list(init), list(xs))
    return [*last_carry, *stacked]


def flat_map(f: Callable[..., object], xs: Sequence[object], others: Sequence[object]) -> object:
    """Replace the `map` operator of an exported program, whose function takes one row of each tensor in `xs`."""
    return mapped(lambda x: f(*x, *others), list(xs))
