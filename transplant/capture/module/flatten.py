"""Gives any module the interface of the converted model: a flat list of tensors in, and one out."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from transplant._support.torch_private import is_exporting, pytree
from transplant.capture import locations
from transplant.capture.module.mutated_weights import as_copies
from transplant.capture.module.prepared import PreparedModule
from transplant.capture.overrides.random_numbers import drawn_by_torch
from transplant.capture.state.lifted import LiftedState
from transplant.capture.state.writes import WriteLog
from transplant.errors import SpecError, TransplantError, did_you_mean
from transplant.reference.draws import FedDraws
from transplant.reference.torch_forms import from_numpy, one_thread
from transplant.spec.model import Cut, next_of

ResultPath = tuple[int | str, ...]
CallArguments = tuple[Sequence[object], Mapping[str, object]]  # the arguments and keywords of a `forward`


class FlatModule(nn.Module):
    """`arrange` turns the flat inputs into the model's arguments and keywords. Read `model` only while it is lent."""

    def __init__(
        self,
        prepared: PreparedModule,
        arrange: Callable[[Sequence[torch.Tensor]], CallArguments],
        method: str = "forward",
    ) -> None:
        super().__init__()
        self.prepared, self.model, self.arrange = prepared, prepared.model, arrange
        self.draws = True  # random numbers, until a run shows that it does not; it is fed fixed ones in their place
        self.has_caches, self.cut = False, Cut()
        self.drifting: set[str] = set()  # the paths of what the second real call has changed again
        self.lifted_state: LiftedState | None = None
        self.method = method
        self.given: set[str] = set()  # the parameters of `forward` that get a value

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Leaves no trace in the model."""
        with self.prepared.rolled_back(), FedDraws() if self.draws else contextlib.nullcontext():
            return tuple(result.clone() for _, result in self.results(tensors) if isinstance(result, torch.Tensor))

    def traced_results(self, tensors: Sequence[torch.Tensor], log: WriteLog) -> list[tuple[ResultPath, object]]:
        with self.prepared.rolled_back(), as_copies(self.model, self.prepared.rewritten):
            return self.results(tensors, log)

    @one_thread()
    def results(self, tensors: Sequence[torch.Tensor], log: WriteLog | None = None) -> list[tuple[ResultPath, object]]:
        """The model's results, and then its next state. The `log` gets all other writes to the model."""
        cut = len(tensors) - len(self.lifted_state.state) if self.lifted_state else len(tensors)
        with log.recording(self.model) if log else contextlib.nullcontext():
            if self.lifted_state is None:
                return self._own_results(tensors)
            with self.lifted_state.holding(tensors[cut:]):
                results = self._own_results(tensors[:cut])
                following = zip(self.lifted_state.state, self.lifted_state.next_state(tensors[cut:]), strict=True)
                return results + [((next_of(name),), tensor) for name, tensor in following]

    @locations.model_entry
    def _called(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return (self.model if self.method == "forward" else getattr(self.model, self.method))(*args, **kwargs)

    def _own_results(self, tensors: Sequence[torch.Tensor]) -> list[tuple[ResultPath, object]]:
        args, kwargs = self.arrange(tensors)
        may_draw = self.draws or is_exporting()  # A trace also takes the paths that no real run has taken.
        with drawn_by_torch(self.prepared.model_globals()) if may_draw else contextlib.nullcontext():
            if self.cut.outputs:
                return list(_leaves(self._chosen(args, kwargs), ()))
            return list(_leaves(self._called(args, kwargs), ()))

    def _chosen(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        """A name counts as an output's before it does as a module's. A module that is called again gives a list."""
        modules = dict(self.model.named_modules(remove_duplicate=False))
        taps: dict[str, list[object]] = {path: [] for path in self.cut.outputs if path in modules}
        with contextlib.ExitStack() as hooks:
            for path, calls in taps.items():
                hooks.enter_context(modules[path].register_forward_hook(functools.partial(_tap, calls)))
            results = list(_leaves(self._called(args, kwargs), ()))
        tensors = [result for _, result in results if isinstance(result, torch.Tensor)]
        own = dict(zip(output_names(results, []), tensors, strict=True)) if tensors else {}
        found = {path: calls if calls[1:] else calls[0] for path, calls in taps.items() if calls} | own
        for name in (name for name in self.cut.outputs if name not in found):
            cause = "That module is never called." if name in modules else "There is no such output or module."
            hint = did_you_mean(name, [*own, *modules.keys() - {name}])
            raise SpecError(f"'outputs' names '{name}'. {cause}{hint} The outputs are: {', '.join(own)}.")
        return {name: found[name] for name in self.cut.outputs}


def _tap(calls: list[object], module: nn.Module, args: object, result: object) -> None:
    """Copies, since the next layer may work in place."""
    found = {path: leaf.clone() for path, leaf in _leaves(result, ()) if isinstance(leaf, torch.Tensor)}
    named = {"_".join(map(str, path)): tensor for path, tensor in found.items()}
    calls.append(named if len(named) != 1 else next(iter(named.values())))


def _leaves(thing: object, path: ResultPath) -> Iterator[tuple[ResultPath, object]]:
    if isinstance(thing, Mapping):
        parts: Any = [(str(key), part) for key, part in thing.items()]
    elif isinstance(thing, list | tuple):
        parts = enumerate(thing)
    elif dataclasses.is_dataclass(thing) and not type(thing).__module__.startswith("transplant."):
        parts = [(field.name, getattr(thing, field.name)) for field in dataclasses.fields(thing)]
    else:
        yield from [] if thing is None else [(path, thing)]
        return
    for key, part in parts:
        yield from _leaves(part, (*path, key))


def output_names(results: list[tuple[ResultPath, object]], notes: list[str]) -> list[str]:
    """Dict outputs keep their keys; the rest are numbered by their place among all."""
    wanted: list[tuple[str, ResultPath]] = []
    for path, result in results:
        keyed = next((path[index:] for index, key in enumerate(path) if isinstance(key, str)), ())
        name = "_".join(map(str, keyed)) or f"output_{len(wanted)}"
        if isinstance(result, torch.Tensor):
            wanted.append((name, keyed))
        else:
            notes.append(f"The output '{name}' is left out: it is no tensor but a {type(result).__name__}.")
    names = [name for name, _ in wanted]
    for name in [name for name, count in Counter(names).items() if count > 1]:
        # A key that spells the name keeps it, before one that was joined or numbered.
        _, *others = sorted(
            (place for place, own in enumerate(names) if own == name), key=lambda place: wanted[place][1] != (name,)
        )
        for place in others:
            names[place] = next(
                other for number in itertools.count(place) if (other := f"{name}_{number}") not in names
            )
            notes.append(f"Output {place} is named '{names[place]}', because another is named '{name}'.")
    if not names:
        raise TransplantError("The model returns no tensor.")
    return names


def from_examples(
    prepared: PreparedModule, args: Sequence[object], kwargs: Mapping[str, object], method: str = "forward"
) -> tuple[FlatModule, dict[str, torch.Tensor]]:
    """The flat model, and its example tensors by name. A NumPy array counts as a tensor.

    Any other argument stays fixed at the example's value.
    """
    leaves, structure = pytree.tree_flatten_with_path((tuple(args), dict(kwargs)))
    positional = positional_names(prepared.model, len(args), method)
    tensors, positions = {}, []
    for place, ((group, first, *rest), leaf) in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) or _is_numeric_array(leaf):
            keys = [getattr(key, dataclasses.fields(key)[0].name) for key in (first, *rest)]
            name = "_".join(map(str, [positional[keys[0]] if group.idx == 0 else keys[0], *keys[1:]]))
            tensors[name if name not in tensors else f"{name}_{place}"] = (
                leaf if torch.is_tensor(leaf) else from_numpy(leaf)
            )
            positions.append(place)
    if not tensors:
        raise TransplantError("The example inputs hold no tensor. Pass a tuple of tensors, such as (x,).")

    def arrange(given: Sequence[torch.Tensor]) -> CallArguments:
        replaced = {
            place: tensor if torch.is_tensor(leaves[place][1]) else tensor.detach().numpy()
            for place, tensor in zip(positions, given, strict=True)
        }
        return cast(
            CallArguments,
            pytree.tree_unflatten([replaced.get(place, leaf) for place, (_, leaf) in enumerate(leaves)], structure),
        )

    flat = FlatModule(prepared, arrange, method)
    flat.given = {*positional, *kwargs}
    return flat, tensors


def _is_numeric_array(thing: object) -> bool:
    return isinstance(thing, np.ndarray) and thing.dtype.kind in "biufc"


def from_names(prepared: PreparedModule, names: list[str]) -> FlatModule:
    """Passes the inputs by keyword where `forward` has all their names, else by position."""
    parameters = inspect.signature(prepared.model.forward).parameters
    by_keyword = all(name in parameters and parameters[name].kind in _KEYWORD_KINDS for name in names)
    flat = FlatModule(prepared, lambda given: ((), dict(zip(names, given, strict=True))) if by_keyword else (given, {}))
    flat.given = set(names if by_keyword else positional_names(prepared.model, len(names)))
    return flat


def left_out_tensors(flat: FlatModule) -> list[str]:
    """A note on `forward`'s optional tensors that the example does not give."""
    names = [
        name
        for name, parameter in inspect.signature(getattr(flat.model, flat.method)).parameters.items()
        if name not in flat.given
        and parameter.default is None
        and (parameter.annotation is parameter.empty or "Tensor" in str(parameter.annotation))
    ]
    advice = "Keras ignores such a key in a dict of inputs: to use one, add it to the example."
    return [f"The model is converted without its optional {', '.join(names)}. {advice}"] if names else []


_KEYWORD_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def positional_names(model: nn.Module, count: int, method: str = "forward") -> list[str]:
    names: list[str] = []
    for name, parameter in inspect.signature(getattr(model, method)).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{name}_{index}" for index in range(count - len(names))]
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(name)
    return (names + [f"input_{index}" for index in range(len(names), count)])[:count]
