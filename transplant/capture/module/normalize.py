"""What makes a module plain. These change it in place: `Loan` calls them, and puts it back."""

import contextlib
import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from transplant.capture.module.quantized import float_twin
from transplant.capture.script.module import plain_twin
from transplant.checkpoints.selection import is_counter
from transplant.errors import TransplantError, UnsupportedError

# PyTorch's own reparametrizations become plain weights, as they do when a checkpoint is read.
_FOLDED_PARAMETRIZATIONS = ("_WeightNorm", "_SpectralNorm", "_Orthogonal")
_NORM_HOOKS = {"WeightNorm": nn.utils.remove_weight_norm, "SpectralNorm": nn.utils.remove_spectral_norm}


def checked(module: object) -> nn.Module:
    """The model inside any wrappers, if it can be captured."""
    if not isinstance(module, nn.Module):
        raise TransplantError(f"Expected a torch.nn.Module, not {type(module).__name__}.")
    module = _unwrapped(module)
    for name, tensor in _own_tensors(module):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise TransplantError(f"'{name}' has no values yet. Run the model once, or load its weights.")
        dense(name, tensor)
    return module


def to_eval_mode(module: nn.Module) -> None:
    """Also unwrapped, and on the CPU."""
    waiting, plain = [module], functools.cache(_unwrapped)
    for part in waiting:
        part._modules.update({name: plain(child) for name, child in part._modules.items() if child is not None})
        waiting += part.children()
    with contextlib.suppress(NotImplementedError):  # an exported program's module has no other mode
        module.eval()
    for part in module.modules():
        vars(part).update(training=False, _compiled_call_impl=None)
    for _, tensor in _own_tensors(module):
        if not tensor.is_cpu:
            tensor.data = tensor.data.cpu()


def narrow(module: nn.Module, later: Collection[int]) -> set[torch.dtype]:
    """Makes all floats float32 and reparametrized weights plain, and returns the other float types that it met.

    It leaves the tensors whose ids are in `later`.
    """
    others = set()
    for _, tensor in _own_tensors(module):
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            others.add(tensor.dtype)
            if id(tensor) not in later:
                widen(tensor)
    for part in list(module.modules()):
        _fold_weights(part)
    return others


def widen(tensor: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.data.float()


def _own_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Without the attributes that have no values: loaders leave such behind, and a run shows whether one is read."""
    pairs = (pair for part in module.modules() for pair in vars(part).items())
    attributes = [(name, x) for name, x in pairs if isinstance(x, torch.Tensor) and not x.is_meta]
    return [*module.named_parameters(), *module.named_buffers(), *attributes]


def unbuffered_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and plain attributes, by every path. Export lets a model write neither."""
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, part in module.named_modules(remove_duplicate=False)
        for name, tensor in (*vars(part).items(), *part._parameters.items())
        if isinstance(tensor, torch.Tensor)
    }


def dense(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError(
            f"'{name}' is a sparse or nested tensor. Give the model a plain one, from to_dense() or to_padded_tensor()."
        )
    if tensor.is_quantized:
        raise UnsupportedError(f"'{name}' is quantized. Convert the float model, and quantize the .tflite file.")
    return tensor


def as_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _unwrapped(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        elif isinstance(module, torch.jit.ScriptModule):
            return plain_twin(module)
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return float_twin(module)


def reparametrized(module: nn.Module) -> list[str]:
    """The paths of the modules whose weights `narrow` folds."""
    return [path or "the model" for path, part in module.named_modules() if _norm_hooks(part) or _is_foldable(part)]


def _norm_hooks(module: nn.Module) -> list[Any]:
    hooks = module._forward_pre_hooks.values()
    return [hook for hook in hooks if type(hook).__name__ in _NORM_HOOKS and type(hook).__module__.startswith("torch.")]


def _is_foldable(module: nn.Module) -> bool:
    chains = module.parametrizations.values() if parametrize.is_parametrized(module) else []
    return bool(chains) and all(type(step).__name__ in _FOLDED_PARAMETRIZATIONS for chain in chains for step in chain)


@torch.no_grad()
def _fold_weights(module: nn.Module) -> None:
    for hook in _norm_hooks(module):
        _NORM_HOOKS[type(hook).__name__](module, hook.name)
    if _is_foldable(module):
        chains = module.parametrizations
        weights = {
            name: nn.Parameter(
                getattr(module, name).detach().clone(), any(parameter.requires_grad for parameter in chain.parameters())
            )
            for name, chain in chains.items()
        }
        # `remove_parametrizations` would edit a class that cannot be put back.
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        for name, weight in weights.items():
            setattr(module, name, weight)


def tied_keys(module: nn.Module) -> dict[str, str]:
    """Each key of the `state_dict` that is a further name of an earlier one."""
    first: dict[int, str] = {}
    state = module.state_dict(keep_vars=True)
    names = {key: first.setdefault(id(tensor), key) for key, tensor in state.items() if torch.is_tensor(tensor)}
    return {key: twin for key, twin in names.items() if key != twin and not is_counter(key)}


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return {key: tensor for key, tensor in module.state_dict().items() if torch.is_tensor(tensor)}
