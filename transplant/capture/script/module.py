"""A plain module in place of a TorchScript one: it holds the same tensors, and export can trace it."""

import copy
import inspect
from typing import Any

import torch
from torch import nn

from transplant._support.torch_private import is_exporting
from transplant.capture.script.decompile import python_function
from transplant.errors import UnsupportedError


class _Part(nn.Module):
    def __init__(self, script: Any, known: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._script = _Hidden(script)
        for name, weight in script.named_parameters(recurse=False, remove_duplicate=False):
            twin = nn.Parameter(weight.detach(), weight.requires_grad)
            self._parameters[name] = known.setdefault(weight.data_ptr() or id(weight), twin)
        self._buffers.update({name: x.detach() for name, x in script.named_buffers(recurse=False)})
        self._modules.update({name: _Part(child, known) for name, child in script._modules.items()})
        self.eval()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "_script" not in vars(self) or not self._script.module._c.hasattr(name):
                raise
        held = self._script.module._c.getattr(name)
        own = {x.data_ptr(): key for key, x in self._script.module.named_parameters(recurse=False)}
        # A recurrent layer lists its parameters once more.
        return (
            [self._parameters[own[x.data_ptr()]] if _is_among(x, own) else x for x in held]
            if type(held) is list
            else held
        )


def _is_among(thing: object, addresses: dict[int, str]) -> bool:
    return isinstance(thing, torch.Tensor) and thing.data_ptr() in addresses


class _Hidden:
    """Keeps the script out of the model's submodules."""

    def __init__(self, module: Any) -> None:
        self.module = module


def plain_twin(script: Any) -> nn.Module:
    """Real runs are those of TorchScript itself, on a copy in eval mode."""
    if not script._c._has_method("forward"):
        raise UnsupportedError("The TorchScript module has no `forward`. Wrap the method that you need in one.")
    script = copy.deepcopy(script).cpu().float()
    for part in (part for part in script.modules() if part._c.hasattr("training")):
        part._c.setattr("training", False)
    function: Any = python_function(script.forward.inlined_graph, script.forward.schema)
    defaults = [inspect.Parameter.empty] * len(function.parameter_names) + list(function.__defaults__)
    pairs = zip(function.parameter_names, defaults[len(function.__defaults__) :], strict=True)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(name.replace(".", "_"), kind, default=usual) for name, usual in pairs]
    )

    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        given = signature.bind(self, *args, **kwargs)
        given.apply_defaults()
        if is_exporting() or torch.is_grad_enabled():
            return function(*given.args)
        with torch.jit.optimized_execution(False):
            return script(*given.args[1:])

    forward.__wrapped__, forward.__signature__ = function, signature  # type: ignore[attr-defined]
    twin: nn.Module = type(script.original_name, (_Part,), {"forward": forward})(script, {})
    return twin
