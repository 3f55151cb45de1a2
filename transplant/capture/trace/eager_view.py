"""Hides the trace from the model's code, so that it takes the paths that it takes when it really runs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from transplant._support import torch_private
from transplant._support.patches import patched, patched_all, redirected
from transplant.capture import locations
from transplant.capture.control.python.builtins import is_instance

# Its export paths only skip shortcuts that depend on values, such as dropping a mask that hides nothing. Tracing both
# sides of those would double every attention layer. The check still compares the result with the eager model.
_WITH_TRUSTED_EXPORT_PATHS = "transformers"


@contextlib.contextmanager
def as_if_eager(model_globals: Iterable[tuple[dict[str, Any], str]]) -> Iterator[None]:
    """`is_compiling()` and `is_grad_enabled()` are false for the model, and a symbolic size is an instance of `int`."""
    namespaces = [namespace for namespace, name in model_globals if name == "isinstance" and name not in namespace]
    with (
        redirected(torch.compiler.is_compiling, _hidden(torch_private.is_compiling)),
        redirected(torch.compiler.is_exporting, _hidden(torch_private.is_exporting)),
        patched(torch, "is_grad_enabled", _hidden(torch.is_grad_enabled)),
        patched_all((namespace, "isinstance", is_instance) for namespace in namespaces),
    ):
        yield


def _hidden(flag: Callable[[], bool]) -> Callable[[], bool]:
    def answer() -> bool:
        # A wrapper such as `torch._dynamo.is_compiling` answers for its own caller.
        for frame in locations.running_frames():
            code = frame.f_code
            is_wrapper = code.co_name.startswith("is_") or code is answer.__code__ or locations.is_relay(code)
            if not is_wrapper:
                is_trusted = locations.package_of(frame) == _WITH_TRUSTED_EXPORT_PATHS
                return flag() and (is_trusted or not locations.is_users(code.co_filename))
        return flag()

    return answer
