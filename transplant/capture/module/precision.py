"""A module of another float type, or under autocast, is converted in float32. This keeps what that would change."""

import contextlib
import types
from collections.abc import Iterator

import torch

from transplant._support.patches import patched, patched_all
from transplant.capture import locations
from transplant.reference.torch_forms import dtype_name

_FINFO, _ENTER, _EXIT = torch.finfo, torch.autocast.__enter__, torch.autocast.__exit__
_FLOAT32 = torch.finfo(torch.float32)


class Precision:
    """`dtypes` are those, other than float32, that the module as given computes in."""

    def __init__(self, weight_dtypes: set[torch.dtype]) -> None:
        self.weight_dtypes = weight_dtypes
        self.autocasts: dict[torch.dtype, str] = {}  # each with its place
        self._asked: dict[tuple[types.CodeType, int], torch.dtype] = {}  # what each call of `finfo` was about

    @property
    def dtypes(self) -> set[torch.dtype]:
        return self.weight_dtypes | set(self.autocasts)

    def __str__(self) -> str:
        weights = [f"has {dtype_name(dtype)} weights or buffers" for dtype in sorted(self.weight_dtypes, key=str)]
        casts = [
            f"runs in {dtype_name(dtype)} under autocast{at and f' at {at}'}" for dtype, at in self.autocasts.items()
        ]
        return " and ".join(weights + casts)

    @contextlib.contextmanager
    def as_given(self) -> Iterator[None]:
        @locations.relay
        def finfo(dtype: torch.dtype = torch.float32) -> object:
            self._asked[_call_site()] = dtype
            return _FINFO(dtype)

        with _replaced(finfo, _ENTER, _EXIT):
            yield

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        """`finfo(x.dtype).eps` stays the number that it is in the module as given, and autocast does nothing."""

        @locations.relay
        def finfo(dtype: torch.dtype = torch.float32) -> object:
            given = self._asked.get(_call_site(), dtype)
            if dtype != torch.float32 or given == dtype:
                return _FINFO(dtype)
            own = _FINFO(given)
            most, tiny = min(own.max, _FLOAT32.max), max(own.tiny, _FLOAT32.tiny)
            limits = {"max": most, "min": -most, "tiny": tiny, "smallest_normal": tiny}
            return types.SimpleNamespace(eps=own.eps, resolution=own.resolution, bits=32, dtype="float32", **limits)

        def enter(context: torch.autocast) -> torch.autocast:
            if context._enabled and context.device == "cpu":
                self.autocasts.setdefault(context.fast_dtype, locations.describe(locations.model_frames()))
            return context

        with torch.autocast("cpu", enabled=False), _replaced(finfo if self._asked else _FINFO, enter, lambda *_: False):
            yield


@contextlib.contextmanager
def modules_in_place() -> Iterator[None]:
    """`module.to(x.device)` in `forward` changes nothing, but would swap the traced weights, which export forbids."""
    move = torch.nn.Module.to

    def to(module: torch.nn.Module, *args: object, **kwargs: object) -> torch.nn.Module:
        by_dtype = {x.dtype: x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point()}
        stays = all(x.new_empty(0).to(*args, **kwargs).dtype == dtype for dtype, x in by_dtype.items())
        return module if stays else move(module, *args, **kwargs)

    with patched(torch.nn.Module, "to", to):
        yield


def _replaced(finfo: object, enter: object, exit: object) -> contextlib.AbstractContextManager[None]:
    return patched_all(
        [(torch, "finfo", finfo), (torch.autocast, "__enter__", enter), (torch.autocast, "__exit__", exit)]
    )


@locations.relay
def _call_site() -> tuple[types.CodeType, int]:
    frame = locations.caller()
    return frame.f_code, frame.f_lasti
