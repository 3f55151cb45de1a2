"""Decomposes PyTorch's random operators into `rand` and `randn`, and injects fixed noise in place of those two.

PyTorch and TensorFlow have different generators, so a model that draws random numbers can only be compared if both
sides receive the same noise. Capture uses these decompositions, so that a graph draws only through `rand` and `randn`.
`NoiseInjection` applies the same decompositions to the original model, so that both consume the noise in the same way.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from transplant._support import torch_private
from transplant._support.injected_noise import NOISE_PERIOD, fixed_noise
from transplant._support.torch_private import OperatorInterceptor, OpOverload, schema_of

_MAX_INTEGER_RANGE = 2**20  # In a wider range, scaling a float32 would favour some integers over others.


def _normal(mean: Tensor | float = 0, std: Tensor | float = 1, size: Sequence[int] | None = None) -> Tensor:
    """Draws from a normal distribution. Without `size`, the shape is that of the tensors among `mean` and `std`."""
    shape = size or torch.broadcast_shapes(*(part.shape for part in (mean, std) if isinstance(part, Tensor)))
    return torch.randn(shape) * std + mean


def _bernoulli(self: Tensor, p: Tensor | float | None = None) -> Tensor:
    """Draws booleans in the shape of `self`, true with the probability `p`. Without `p`, `self` holds that."""
    return torch.rand(self.shape) >= 1 - (self if p is None else p)


def _randint(size: Sequence[int], high: int, low: int = 0) -> Tensor:
    """Draws integers from `low` up to, but not including, `high`. Returns NotImplemented for too wide a range."""
    if not isinstance(high - low, torch.SymInt) and high - low > _MAX_INTEGER_RANGE:
        return NotImplemented
    return (torch.rand(size) * (high - low)).long().clamp(max=high - low - 1) + low


def _exponential(size: Sequence[int], lambd: float = 1) -> Tensor:
    """Draws from an exponential distribution by inverting its distribution function. The result is never zero."""
    return -torch.log1p(-torch.rand(size).clamp(min=2.0**-25)) / lambd


def _multinomial(self: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """Draws indices with the weights in `self`, by an exponential race.

    Each candidate gets an arrival time from an exponential distribution whose rate is its weight. The chance of
    arriving first is then proportional to the weight. With replacement, each sample has a race of its own.
    """
    if replacement:
        return (self.unsqueeze(-2) / _exponential([*self.shape[:-1], num_samples, self.shape[-1]])).argmax(-1)
    return (self / _exponential(self.shape)).topk(num_samples).indices


def _native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Returns the result of dropout and its mask, or NotImplemented outside training and for `p == 1`."""
    if train is False or p >= 1:
        return NotImplemented  # type: ignore[no-any-return]
    is_kept = _bernoulli(input, 1 - p)
    return input * (is_kept / (1 - p)), is_kept


# Each decomposition names those arguments of the operator that it needs. If the operator has a `self` tensor, `size` is
# that tensor's shape. The argument `from` is called `from_`.
_DECOMPOSITIONS: dict[str, Callable[..., Tensor | tuple[Tensor, ...]]] = {
    "rand_like": lambda size: torch.rand(size),
    "randn_like": lambda size: torch.randn(size),
    "normal": _normal,
    "normal_functional": _normal,
    "uniform": lambda size, from_=0, to=1: torch.rand(size) * (to - from_) + from_,
    "bernoulli": _bernoulli,
    "randint": _randint,
    "randint_like": _randint,
    "random": lambda size, to=None, from_=0: NotImplemented if to is None else _randint(size, to, from_),
    "randperm": lambda n: torch.rand(n).argsort(),
    "exponential": _exponential,
    "log_normal": lambda size, mean=1, std=2: _normal(mean, std, size).exp(),
    "multinomial": _multinomial,
    "native_dropout": _native_dropout,
}


def decomposed_operators() -> list[OpOverload]:
    """Returns every overload of the out-of-place random operators that `decompose_random_op` handles."""
    packets = [getattr(torch.ops.aten, name) for name in _DECOMPOSITIONS]
    return [getattr(packet, overload) for packet in packets for overload in packet.overloads()]


def _base_name(operator: object) -> str:
    """Returns an operator's name without the namespace and the in-place suffix: "normal" for `aten::normal_`."""
    return torch_private.name_of(operator).removeprefix("aten::").removesuffix("_")


def _arguments_by_name(operator: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> dict[str, Any]:
    names = [argument.name.replace("from", "from_") for argument in schema_of(operator).arguments]
    return dict(zip(names, args, strict=False)) | kwargs


def decompose_random_op(operator: OpOverload, *args: object, **kwargs: object) -> Tensor | tuple[Tensor, ...]:
    """Draws from the operator's distribution, using only `torch.rand` and `torch.randn`. It writes to no argument.

    Returns NotImplemented for a call that it cannot reproduce. That includes complex numbers, and a call with a
    `generator`, which the model may seed so as to get the same numbers on each call.
    """
    name = _base_name(operator)
    arguments = _arguments_by_name(operator, args, kwargs)
    if arguments.get("generator") is not None:
        return NotImplemented
    dtype = arguments.get("dtype")
    template = arguments.get("self")
    if isinstance(template, Tensor):
        if template.is_complex():
            return NotImplemented
        arguments["size"] = template.shape
        if dtype is None and name != "multinomial":  # There `self` holds the weights, and the result holds indices.
            dtype = template.dtype
    decomposition = _DECOMPOSITIONS[name]
    parameters = inspect.signature(decomposition).parameters
    result = decomposition(**{key: arguments[key] for key in parameters if key in arguments})
    return result.to(dtype) if dtype and isinstance(result, Tensor) else result


class NoiseInjection(OperatorInterceptor):
    """A dispatch mode that injects fixed noise into PyTorch's random operators, so that every run draws the same.

    Each call of `rand` or `randn` reads a fixed table from its start. The other random operators are decomposed into
    those two. A call that has no decomposition runs as usual.

    Attributes:
        count: How many calls have received fixed noise.
    """

    count = 0

    def on_call(self, func: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Runs one operator, with fixed noise if it is random."""
        name = _base_name(func)
        result: Any = NotImplemented
        if name in ("rand", "randn") and kwargs.get("generator") is None:
            size = _arguments_by_name(func, args, kwargs)["size"]
            noise = torch.from_numpy(fixed_noise(is_normal=name == "randn"))
            result = noise[torch.arange(math.prod(size)) % NOISE_PERIOD].reshape(size).to(kwargs.get("dtype"))
        elif name in _DECOMPOSITIONS:
            with self:  # PyTorch turns the mode off in here, but the decomposition's own draws must reach it.
                result = decompose_random_op(func, *args, **kwargs)
        if result is NotImplemented:
            return func(*args, **kwargs)
        self.count += 1
        destination = kwargs.get("out", args[0]) if schema_of(func).is_mutable else None
        if not isinstance(destination, Tensor):
            return result
        if destination.shape != result.shape:
            destination.resize_(result.shape)
        return destination.copy_(result)
