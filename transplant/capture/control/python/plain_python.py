"""Functions of Python's and PyTorch's that branch or loop, said in Python, so that the interpreter can run them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from transplant._support.torch_private import pytree
from transplant.capture.control.python.tensor_lists import stacked_leaves


def gathered(items: Iterable[object]) -> list[object]:
    found = []
    for item in items:
        found.append(item)
    return found


def summed(items: Iterable[Any], start: Any = 0) -> object:
    for item in items:
        start = start + item
    return start


def reduced(function: Callable[[Any, Any], object], items: Sequence[object], *initial: object) -> object:
    result = initial[0] if initial else items[0]
    for item in items if initial else items[1:]:
        result = function(result, item)
    return result


def is_any(items: Iterable[object], wanted: bool) -> bool:
    for item in items:  # noqa: SIM110, since it stands in for `any`
        if bool(item) == wanted:
            return True
    return False


def asserted(condition: object, message: object = "") -> None:
    if not condition:
        raise AssertionError(message)


def cond(
    pred: object, true_fn: Callable[..., object], false_fn: Callable[..., object], operands: Sequence[object] = ()
) -> object:
    if pred:
        return true_fn(*operands)
    return false_fn(*operands)


def while_loop(
    cond_fn: Callable[..., object],
    body_fn: Callable[..., Any],
    carried_inputs: Sequence[object],
    others: Sequence[object] = (),
) -> object:
    while cond_fn(*carried_inputs, *others):
        carried_inputs = type(carried_inputs)(body_fn(*carried_inputs, *others))  # type: ignore[call-arg]
    return carried_inputs


def scan(combine_fn: Callable[..., Any], init: object, xs: object, *, dim: int = 0, reverse: bool = False) -> object:
    inputs, form = pytree.tree_flatten(xs)
    inputs = [x.movedim(dim, 0).flip(0) if reverse else x.movedim(dim, 0) for x in inputs]
    steps = []
    for place in range(inputs[0].shape[0]):
        init, step = combine_fn(init, pytree.tree_unflatten([x[place] for x in inputs], form))
        steps.append(step)
    stacked, form = stacked_leaves(steps)
    stacked = [y.flip(0) if reverse else y for y in stacked]
    return init, pytree.tree_unflatten([y.movedim(0, dim) if dim < y.ndim else y for y in stacked], form)


def mapped(f: Callable[..., object], xs: object, *args: object) -> object:
    return scan(lambda nothing, x: (nothing, f(x, *args)), None, xs)[1]  # type: ignore[index]


def flat_scan(
    combine_fn: Callable[..., Any], init: Sequence[object], xs: Sequence[object], others: Sequence[object]
) -> object:
    """As an exported program holds it."""

    def step(carried: Sequence[object], x: Sequence[object]) -> object:
        results = list(combine_fn(*carried, *x, *others))
        return results[: len(init)], results[len(init) :]

    last, stacked = scan(step, list(init), list(xs))  # type: ignore[misc]
    return [*last, *stacked]  # type: ignore[has-type]


def flat_map(f: Callable[..., object], xs: Sequence[object], others: Sequence[object]) -> object:
    return mapped(lambda x: f(*x, *others), list(xs))
