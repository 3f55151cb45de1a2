"""Routes the model's calls of `random` and `np.random` to PyTorch, so that they are fed and traced like its own draws.

A function that has no override here is refused when the model calls it. Left alone, its result would become a constant.
"""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from transplant._support.patches import Patch, patched_all
from transplant._support.trees import as_list
from transplant.capture import locations
from transplant.errors import UnsupportedError

Override = Callable[..., object]
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


def _drawn(draw: Callable[..., torch.Tensor], size: object) -> Any:
    return draw([]).item() if size is None else draw(as_list(size)).double().numpy()


def _uniform(low: Any = 0.0, high: Any = 1.0, size: object = None) -> object:
    return low + (high - low) * _drawn(torch.rand, _size_for(size, low, high))


def _normal(loc: Any = 0.0, scale: Any = 1.0, size: object = None) -> object:
    return loc + scale * _drawn(torch.randn, _size_for(size, loc, scale))


def _size_for(size: object, *parameters: object) -> object:
    shapes = [
        getattr(parameter, "shape", np.shape(parameter) if type(parameter) is list else ()) for parameter in parameters
    ]
    return list(torch.broadcast_shapes(*shapes)) if size is None and any(shapes) else size


def _below(count: int) -> Any:
    """A whole number from 0 to count - 1."""
    number = torch.randint(count, []).item()
    torch._check(number >= 0)
    torch._check(number < count)
    return number


def _randrange(start: int, stop: int | None = None, step: int = 1) -> object:
    if stop is None:
        start, stop = 0, start
    return start + step * _below(-((start - stop) // step))


def _numpy_randint(low: int, high: int | None = None, size: object = None) -> object:
    if high is None:
        low, high = 0, low
    return _randrange(low, high) if size is None else torch.randint(low, high, as_list(size)).numpy()


@locations.relay
def _choice(seq: Sequence[object]) -> object:
    return seq[_below(len(seq))]


_PYTHON: dict[str, Override] = {
    "random": _uniform,
    "uniform": lambda a, b: _uniform(a, b),
    "gauss": lambda mu=0.0, sigma=1.0: _normal(mu, sigma),
    "normalvariate": lambda mu=0.0, sigma=1.0: _normal(mu, sigma),
    "randrange": _randrange,
    "randint": lambda a, b: _randrange(a, b + 1),
    "choice": _choice,
}
_NUMPY: dict[str, Override] = {
    "random": lambda size=None: _uniform(size=size),
    "random_sample": lambda size=None: _uniform(size=size),
    "uniform": _uniform,
    "normal": _normal,
    "standard_normal": lambda size=None: _normal(size=size),
    "rand": lambda *size: _uniform(size=size or None),
    "randn": lambda *size: _normal(size=size or None),
    "randint": _numpy_randint,
}
_DRAWING_NOTHING = ("seed", "getstate", "setstate", "get_state", "set_state")


def unsupported_draw(source: str) -> UnsupportedError:
    return UnsupportedError(
        f"The model draws random numbers from {source}, which is not reproduced. Use one of the functions that "
        "docs/real-code.md lists, or make the noise an input of the model."
    )


def _override_of(function: Any) -> Override | None:
    """What takes the place of a method of a global generator. None for anything else."""
    generator, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if not isinstance(generator, random.Random | np.random.RandomState) or name in _DRAWING_NOTHING:
        return None
    overrides = _PYTHON if isinstance(generator, random.Random) else _NUMPY

    @locations.relay
    def draw(*args: object, **kwargs: object) -> object:
        if not locations.is_called_by_user():
            return function(*args, **kwargs)
        if name not in overrides:
            raise unsupported_draw(f"`{name}` at {locations.here()}")
        return overrides[name](*args, **kwargs)

    return draw


def drawn_by_torch(model_globals: Iterable[tuple[dict[str, Any], str]]) -> contextlib.AbstractContextManager[None]:
    """`model_globals` are the global names that the model reads. They may hold these functions, imported by name."""
    exported = [(vars(module), name) for module in (random, np.random) for name in module.__all__]
    patches: list[Patch] = []
    for namespace, name in [*exported, *model_globals]:
        function = namespace.get(name)
        if callable(function) and not isinstance(function, type) and (override := _override_of(function)):
            patches.append((namespace, name, override))
    return patched_all([*patches, (np.random, "default_rng", _only_with_a_seed(np.random.default_rng))])


def _only_with_a_seed(make_generator: Override) -> Override:
    """A generator that is made from a seed on each call gives constants. One without a seed does not."""

    @locations.relay
    def make(seed: object = None) -> object:
        if seed is None and locations.is_called_by_user():
            raise unsupported_draw(f"a new generator at {locations.here()}")
        return make_generator(seed)

    return make


def state_of(generator: object) -> bytes:
    """Changes with each draw from a generator of Python's or NumPy's."""
    return b"" if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


@contextlib.contextmanager
def seeds_noted(found: list[str]) -> Iterator[None]:
    """A model that sets a seed draws the same numbers on every call, which no other generator would."""

    def note(*_: object, **__: object) -> None:
        found.append(locations.here())

    setters = [(torch, "manual_seed"), (torch.random, "manual_seed"), (np.random, "seed"), (random, "seed")]
    with patched_all((owner, name, note) for owner, name in setters):
        yield
