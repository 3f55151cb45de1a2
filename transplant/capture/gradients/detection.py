"""Finds out whether a model runs autograd inside `forward`, and gives such a model the gradients that it needs.

Every model is first run and traced under `no_grad`. If it then starts a backward pass, the work begins again with
`FlatModule.differentiates` set.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor, nn

from transplant._support import torch_private
from transplant._support.patches import Patch, patched_all

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _MayDifferentiate(Protocol):
    """The part of `FlatModule` that this module uses."""

    model: nn.Module
    differentiates: bool


Flat = TypeVar("Flat", bound=_MayDifferentiate)


class _UsesAutograd(BaseException):
    """Unwinds the model's code. It derives from `BaseException`, so that `except Exception` cannot swallow it."""


def repeated_if_differentiating(
    work: Callable[Concatenate[Flat, Parameters], Result],
) -> Callable[Concatenate[Flat, Parameters], Result]:
    """Decorate a function that runs or traces a flat module, which is its first argument.

    If the model turns out to differentiate, the function is abandoned, and called again with `differentiates` set.
    """

    @functools.wraps(work)
    def run(flat: Flat, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not flat.differentiates:
            with contextlib.suppress(_UsesAutograd), patched_all(_detecting_patches(flat.model)):
                return work(flat, *args, **kwargs)
            flat.differentiates = True
        return work(flat, *args, **kwargs)

    return run


def _detecting_patches(model: nn.Module) -> list[Patch]:
    """Return the patches that raise `_UsesAutograd` when the model in eval mode starts to differentiate.

    A penalty that only training mode computes does not count. Asking for the gradient of an activation counts if it
    would fail under `no_grad`, because the model would then never reach its backward pass.
    """

    def detecting(owner: object, name: str, applies: Callable[..., bool]) -> Patch:
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args: object, **kwargs: object) -> object:
            if applies(*args) and not any(module.training for module in model.modules()):
                raise _UsesAutograd
            return original(*args, **kwargs)

        return owner, name, call

    def has_no_gradient(tensor: Tensor, *_: object) -> bool:
        return not tensor.requires_grad

    return [
        *(detecting(owner, name, lambda *_: True) for owner, name in torch_private.AUTOGRAD_ENTRIES),
        *(detecting(Tensor, name, has_no_gradient) for name in ("register_hook", "retain_grad")),
    ]


@contextlib.contextmanager
def gradients_enabled(model: nn.Module) -> Iterator[None]:
    """Enable gradients for one call of the model, and keep its `backward()` from reading or changing any `grad`.

    A trace has gradients enabled already. Its parameters are copies, but with the `grad` that earlier calls have left.
    """
    parameters = list(model.parameters())
    gradients = _exchange_gradients(parameters, [None] * len(parameters))
    try:
        with contextlib.nullcontext() if torch_private.is_exporting() else torch.enable_grad():
            yield
    finally:
        _exchange_gradients(parameters, gradients)


def _exchange_gradients(parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Set each parameter's `grad`, and return the earlier ones. No tracer sees this, as it is no part of the model."""
    with torch_private.DisableTorchFunction():
        earlier = [parameter.grad for parameter in parameters]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
    return earlier
