"""Makes a private, plain copy of the caller's module: unwrapped, in eval mode, on the CPU, in float32."""

import contextlib
import copy
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from transplant.errors import TransplantError, UnsupportedError, first_line

# PyTorch's own reparametrizations become plain weights, as they do when a checkpoint is read.
_FOLDED_PARAMETRIZATIONS = ("_WeightNorm", "_SpectralNorm", "_Orthogonal")


def plain_copy(module: Any, notes: list[str]) -> nn.Module:
    """The copy shares the parameters' memory, so `watch` must see that nothing writes them."""
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError(
            "A TorchScript module cannot be captured. Convert the Python class, or pass the archive as the "
            "checkpoint of a config."
        )
    if not isinstance(module, nn.Module):
        raise TransplantError(f"Expected a torch.nn.Module, not {type(module).__name__}.")
    module = _unwrapped(module)
    memo: dict[int, Any] = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise TransplantError(f"'{name}' has no values yet. Run the model once, or load its weights.")
        own = as_float32(dense(name, tensor).detach().cpu())
        is_parameter = isinstance(tensor, nn.Parameter)
        memo[id(tensor)] = nn.Parameter(own, tensor.requires_grad) if is_parameter else own.clone()
    if other := {str(it.dtype) for it in module.parameters() if it.is_floating_point()} - {"torch.float32"}:
        notes.append(f"The model's {' and '.join(sorted(other))} weights are converted, and checked, in float32.")
    for part in module.modules():
        for name, attribute in vars(part).items():
            if isinstance(attribute, torch.Tensor) and id(attribute) not in memo:
                memo[id(attribute)] = as_float32(dense(name, attribute).detach().cpu()).clone()
    try:
        module = copy.deepcopy(module, memo)
    except Exception as problem:
        raise UnsupportedError(f"The module cannot be copied: {first_line(problem)}") from None
    for part in list(module.modules()):
        for name, child in part.named_children():
            setattr(part, name, _unwrapped(child))
    with contextlib.suppress(NotImplementedError):  # an exported program's module has no other mode
        module.eval()
    for part in list(module.modules()):
        part.training, part._compiled_call_impl = False, None
        _fold_weights(part)
    return module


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
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return module


@torch.no_grad()
def _fold_weights(module: nn.Module) -> None:
    for hook in list(module._forward_pre_hooks.values()):
        if type(hook).__name__ in ("WeightNorm", "SpectralNorm") and type(hook).__module__.startswith("torch."):
            getattr(nn.utils, "remove_weight_norm" if type(hook).__name__ == "WeightNorm" else "remove_spectral_norm")(
                module, hook.name
            )
    if not parametrize.is_parametrized(module):
        return
    chains = module.parametrizations
    if all(type(step).__name__ in _FOLDED_PARAMETRIZATIONS for chain in chains.values() for step in chain):
        weights = {
            name: nn.Parameter(
                getattr(module, name).detach().clone(), any(it.requires_grad for it in chain.parameters())
            )
            for name, chain in chains.items()
        }
        # `remove_parametrizations` would edit a class that this copy shares with the caller's module.
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        for name, weight in weights.items():
            setattr(module, name, weight)


def tied_keys(module: nn.Module) -> dict[str, str]:
    """Each key of the `state_dict` that is a further name of an earlier one."""
    first: dict[int, str] = {}
    state = module.state_dict(keep_vars=True)
    names = {key: first.setdefault(id(tensor), key) for key, tensor in state.items() if torch.is_tensor(tensor)}
    return {key: twin for key, twin in names.items() if key != twin and not key.endswith("num_batches_tracked")}


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return {key: tensor for key, tensor in module.state_dict().items() if torch.is_tensor(tensor)}
