"""Loads a checkpoint into the user's model class as its owner would: through the model's own `load_state_dict`.

So load hooks, `set_extra_state` and overridden methods all run. Every tensor must still be accounted for.
"""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from transplant._support.state_dict_private import load_hooks_of, versions_of, with_versions
from transplant.capture.module import normalize
from transplant.checkpoints import Checkpoint, Expected, Weights, account
from transplant.checkpoints.accounting import fits
from transplant.checkpoints.messages import listed
from transplant.checkpoints.reparametrized import whole_key
from transplant.checkpoints.selection import is_counter, without_wrappers
from transplant.errors import CheckpointError, first_line

StateDict = OrderedDict[str, object]

_LOADING_METHODS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
_COMPARED_VALUES = 64  # These first values of a parameter tell whether loading has changed it.


def own_loading_code(model: nn.Module) -> str | None:
    """Names the first function that runs when weights are loaded and is not part of PyTorch, if there is one."""
    for module in model.modules():
        methods = [getattr(type(module), name) for name in _LOADING_METHODS]
        for function in (*methods, *load_hooks_of(module)):
            while isinstance(function, functools.partial):
                function = function.func
            if not str(getattr(function, "__module__", "")).startswith("torch."):
                return str(getattr(function, "__qualname__", type(function).__name__))
    return None


@dataclass
class Loader:
    """Makes instances of a class that hold a checkpoint's weights.

    Attributes:
        name: The class, as the config names it.
        key: Picks the set of weights, as `--key` does.
        ignore: Patterns of the checkpoint's tensors that the class need not take.
        unused: Patterns of the class's tensors that are known to affect no output. The checkpoint may lack these.
    """

    instantiate: Callable[[], nn.Module]
    name: str
    checkpoint: Checkpoint
    key: str | None = None
    tied: dict[str, str] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    unused: Sequence[str] = ()

    def load(self) -> tuple[nn.Module, list[str]]:
        """Returns the loaded model, and notes for the report."""
        model = self.instantiate()
        weights = self._selected(model)
        if own_loading_code(model) is None:
            return model, self._fill(model, weights)
        if any(name != stored for name, stored in weights.stored.items()):
            # That code may rename keys, and convert their tensors as it does. So it first gets the file's own keys.
            with contextlib.suppress(CheckpointError):
                return model, self._fill(model, self.checkpoint.as_stored(weights))
            model = self.instantiate()
        try:
            return model, self._fill(model, weights)
        except CheckpointError:
            if self.checkpoint.versions(weights) is not None:
                raise
        # A safetensors file holds no versions of its modules, and some classes need one, as torchvision's MNASNet does.
        model = self.instantiate()
        return model, self._fill(model, weights, assumes_current_versions=True)

    def _selected(self, model: nn.Module) -> Weights:
        keys = list(normalize.tensors_of(model))
        transposed = [
            f"{path}.weight" for path, part in model.named_modules() if getattr(part, "transposed", 0) is True
        ]
        weights = self.checkpoint.select([key for key in keys if not is_counter(key)], self.key, transposed)
        wrapped = {key: without_wrappers(key) for key in keys if key not in weights}
        return weights.with_ties({**normalize.tied_keys(model), **self.tied, **wrapped})

    def _fill(self, model: nn.Module, weights: Weights, assumes_current_versions: bool = False) -> list[str]:
        _remove_reparametrizations(model, weights)
        state = self._state_dict(model, weights, assumes_current_versions)
        given, initial = list(state), _first_values(model)
        try:
            missing, unexpected = _load_state_dict(model, state)
        except MemoryError:
            raise
        except Exception as problem:
            # A shape that differs is the usual cause, and the accounting explains it best.
            self._account(model, weights, taken=normalize.tensors_of(model))
            raise CheckpointError(
                f"{self.name} fails to load {weights.origin}: {type(problem).__name__}: {first_line(problem)}"
            ) from problem
        if own_loading_code(model):
            missing += _still_initial(model, initial, weights)
        absent = [key for key in missing if key not in weights and self._is_unused(key)]
        missing = [key for key in dict.fromkeys(missing) if key not in absent and not is_counter(key)]
        taken = [key for key in given if key in weights and key not in unexpected]
        notes = self._account(model, weights, taken + missing)
        if missing:
            raise CheckpointError(
                f"The loading code of {self.name} leaves {listed(missing)} at the initial values, although "
                f"{weights.origin} holds them. Check the arguments that the class is built with."
            )
        offered = self.checkpoint.extra_state_keys(weights)
        spare = [key for key in offered if key in unexpected or key not in given]
        if spare := [key for key in spare if not self._is_ignored(key)]:
            raise CheckpointError(
                f"{weights.origin} holds the extra state {listed(spare)}, which {self.name} does not take. "
                f"If the model does not need it, say so in the config: `ignore: [{spare[0]!r}]`."
            )
        _fill_with_nan(model, absent)
        return weights.notes + notes

    def _state_dict(self, model: nn.Module, weights: Weights, assumes_current_versions: bool) -> StateDict:
        """The file's entries in their own dtypes, and the model's keys that the file holds under other names."""
        own = model.state_dict()
        stored = self.checkpoint.sets[weights.set_name]
        state = StateDict((name, stored[key]) for name, key in weights.stored.items())
        for key in own:
            if key in weights and key not in state:
                state[key] = weights[key]
        if own_loading_code(model):
            state.update(self.checkpoint.other_entries(weights))
        return with_versions(state, versions_of(own) if assumes_current_versions else self.checkpoint.versions(weights))

    def _account(self, model: nn.Module, weights: Weights, taken: Collection[str]) -> list[str]:
        tensors = {key: x for key, x in normalize.tensors_of(model).items() if not nn.parameter.is_lazy(x)}
        learned = dict(model.named_parameters(remove_duplicate=False))
        expected = {
            key: Expected(tuple(tensors[key].shape) if key in tensors else None, self.name, key not in learned)
            for key in taken
            if key in weights or not self._is_unused(key)
        }
        # A pattern for the class's own tensors is about the layers, and is checked with them.
        known = [*tensors, *self.checkpoint.other_keys(weights)]
        spare = [key for key in weights if key not in expected]
        return account(weights, expected, [one for one in self.ignore if fits(one, *spare) or not fits(one, *known)])

    def _is_unused(self, key: str) -> bool:
        return any(fits(pattern, key) for pattern in self.unused)

    def _is_ignored(self, key: str) -> bool:
        return any(fits(pattern, key) for pattern in self.ignore)


def _load_state_dict(model: nn.Module, state: StateDict) -> tuple[list[str], list[str]]:
    """Returns the missing and the unexpected keys.

    A hook collects them, because an overridden `load_state_dict` need not take `strict` or return anything.
    """
    missing: list[str] = []
    unexpected: list[str] = []

    def collect(module: nn.Module, keys: Any) -> None:
        missing[:], unexpected[:] = keys.missing_keys, keys.unexpected_keys
        keys.missing_keys.clear()
        keys.unexpected_keys.clear()

    with nn.Module.register_load_state_dict_post_hook(model, collect), torch.no_grad():
        model.load_state_dict(state)
    return missing, unexpected


def _first_values(model: nn.Module) -> dict[str, torch.Tensor]:
    parameters = {key: x for key, x in model.named_parameters() if not nn.parameter.is_lazy(x) and not x.is_meta}
    return {key: _first_of(x) for key, x in parameters.items()}


def _first_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten()[:_COMPARED_VALUES].to("cpu", torch.complex64)


def _still_initial(model: nn.Module, initial: dict[str, torch.Tensor], weights: Weights) -> Iterator[str]:
    """The parameters that keep their random initial values. A class's own loading code may not report them."""
    for key, values in _first_values(model).items():
        if key not in initial or not torch.equal(values, initial[key]) or (values == values[:1]).all():
            continue
        shape = tuple(model.get_parameter(key).shape)
        candidates = [key] if key in weights else [name for name in weights if weights.shapes[name] == shape]
        if not any(torch.equal(_first_of(weights[name]), values) for name in candidates):
            yield key


def _fill_with_nan(model: nn.Module, keys: Collection[str]) -> None:
    """If a tensor that the checkpoint lacks is used after all, NaN makes the conversion fail."""
    for key, tensor in normalize.tensors_of(model).items():
        if key in keys and tensor.is_floating_point():
            tensor.fill_(torch.nan)


def _remove_reparametrizations(model: nn.Module, weights: Weights) -> None:
    """Removes `weight_norm`, `spectral_norm` and pruning wherever the checkpoint was saved after their removal."""
    keys = normalize.tensors_of(model)
    for key in dict.fromkeys(whole_key(key) for key in keys if key not in weights):
        path, _, name = key.rpartition(".")
        if key not in weights.stored or key in keys:
            continue
        removals = (parametrize.remove_parametrizations, nn.utils.remove_weight_norm, nn.utils.remove_spectral_norm)
        for remove in (*removals, prune.remove):
            with contextlib.suppress(ValueError):  # Each raises this where the weight is not of its kind.
                remove(model.get_submodule(path), name)
