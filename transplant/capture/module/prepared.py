"""Borrows the caller's own module. Its hooks and closures point at it and not at a copy, so only it can be run."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from transplant._support.torch_private import OperatorWatch, OpOverload, is_exporting, schema_of
from transplant._support.trees import leaves
from transplant.capture.module import normalize
from transplant.capture.module.precision import Precision
from transplant.capture.module.reachability import (
    GlobalsContainer,
    MutableContainer,
    Reachable,
    Snapshot,
    TensorOrArray,
    copy_of,
    is_plain,
    same_numbers,
)


class PreparedModule:
    """Inside `applied`, `model` is plain: unwrapped, in eval mode, on the CPU, in float32. Outside, it is as it was."""

    def __init__(self, module: object) -> None:
        self.model = normalize.checked(module)
        self.containers: list[MutableContainer] = []
        self._tensors: dict[int, torch.Tensor] = {}
        self._memory: list[TensorOrArray] = []
        self._is_lent = False
        self.iterators: set[int] = set()  # the ids of those that the model holds
        self.rewritten: list[str] = []  # the parameters and plain attributes that `forward` writes in place
        self._look()
        callers = self._state()
        try:
            self._to_eval_mode(callers)
            self._look()
            self._given = self._state()
            self.folded = normalize.reparametrized(self.model)
            halves = [x for x in self.model.parameters() if x.is_floating_point() and x.element_size() < 4]
            # These are float32 only while lent, so that no such copy lives beside the Keras model's.
            self._halves = {} if self.folded else {id(x): (x, x.data) for x in halves}
            self.precision = Precision(normalize.narrow(self.model, self._halves))
            self._look()
            self._plain = self._state()
        finally:
            callers.restore()

    @contextlib.contextmanager
    def applied(self, as_given: bool = False) -> Iterator[None]:
        """`as_given` keeps the module's own dtypes. Only the outermost call changes anything."""
        if self._is_lent and not as_given:
            yield
            return
        outer, was_lent = self._state(), self._is_lent
        try:
            self._is_lent = True
            (self._given if as_given else self._plain).restore()
            for parameter, _ in () if as_given else self._halves.values():
                normalize.widen(parameter)
            with self.precision.as_given() if as_given else self.precision.in_float32():
                yield
        finally:
            self._is_lent = was_lent
            outer.restore()

    @contextlib.contextmanager
    def rolled_back(self) -> Iterator[None]:
        """Whatever a run writes in here is put back, so each run finds the module as the caller left it."""
        with self.applied():
            if is_exporting():  # no real tensor changes then, and reading one would be traced
                state, numbers = Snapshot(self.containers), []
            else:
                state, numbers = self._state(), [(memory, copy_of(memory)) for memory in self._memory]
            try:
                yield
            finally:
                state.restore()
                for memory, copy in numbers:
                    if not same_numbers(memory, copy):
                        (memory if isinstance(memory, np.ndarray) else memory.data)[...] = copy

    def model_globals(self) -> list[tuple[dict[str, Any], str]]:
        """Each global name that the model's code spells, with the namespace in which it is looked up."""
        containers = [holder for holder in self.containers if isinstance(holder, GlobalsContainer)]
        return list({(id(h.owner), name): (h.owner, name) for h in containers for name in h.keys or ()}.values())

    def weights(self) -> dict[str, torch.Tensor]:
        """The state of the lent model, in tensors that outlast the loan."""
        state = self.model.state_dict(keep_vars=True).items()
        return {key: self._halves.get(id(x), (x, x))[1].detach() for key, x in state if torch.is_tensor(x)}

    def note_rewritten(self, parameters: Collection[torch.Tensor]) -> bool:
        """From now on, their numbers are put back after each run. Returns whether one of them is new."""
        ids, named = set(map(id, parameters)), normalize.unbuffered_tensors(self.model).items()
        new = {key: parameter for key, parameter in named if id(parameter) in ids and key not in self.rewritten}
        self.rewritten += new
        self._memory += new.values()
        return bool(new)

    def _look(self) -> None:
        reach, known = Reachable(self.model), {(id(holder.owner), str(holder.keys)) for holder in self.containers}
        self.containers += [holder for holder in reach.containers if (id(holder.owner), str(holder.keys)) not in known]
        self.iterators |= reach.iterators
        plain = [memory for memory in reach.memory.values() if is_plain(memory)]
        self._tensors |= {id(memory): memory for memory in plain if isinstance(memory, torch.Tensor)}
        # Parameters are too large to copy for each run. `ParameterGuard` finds those that are written.
        self._memory = [memory for memory in plain if not isinstance(memory, nn.Parameter)]

    def _state(self) -> "_State":
        return _State(self.containers, list(self._tensors.values()))

    def _to_eval_mode(self, callers: "_State") -> None:
        with ParameterGuard(self.model, with_buffers=True) as guard:
            normalize.to_eval_mode(self.model)
        if guard.before:  # its own `train` writes weights, as adapters that merge do
            callers.restore()
            for tensor in self._tensors.values():
                tensor.data = tensor.data.clone()
            normalize.to_eval_mode(self.model)


class _State(Snapshot):
    """Also which memory each tensor stands for: an assignment to `data` changes that, and keeps the object."""

    def __init__(self, containers: list[MutableContainer], tensors: list[torch.Tensor]) -> None:
        super().__init__(containers)
        self.data = [(tensor, tensor.data) for tensor in tensors]

    def restore(self) -> None:
        super().restore()
        for tensor, data in self.data:
            if (tensor.data_ptr(), tensor.dtype, tensor.shape) != (data.data_ptr(), data.dtype, data.shape):
                tensor.data = data


def written_by(operator: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> Iterator[torch.Tensor]:
    for index, argument in enumerate(schema_of(operator).arguments if schema_of(operator) else ()):
        if argument.alias_info and argument.alias_info.is_write:
            yield from leaves(args[index] if index < len(args) else kwargs.get(argument.name), torch.Tensor)


class ParameterGuard(OperatorWatch):
    """The parameters are the caller's, so those that were `written` inside get their numbers back at its end."""

    def __init__(self, model: nn.Module, with_buffers: bool = False) -> None:
        super().__init__()
        guarded = [*normalize.unbuffered_tensors(model).values(), *(model.buffers() if with_buffers else ())]
        self.guarded = [(tensor, tensor.data) for tensor in guarded if is_plain(tensor) and tensor.numel()]
        self.by_address = {_address(data): data for _, data in self.guarded}
        self.before: dict[int | None, torch.Tensor] = {}
        self.written: list[torch.Tensor] = []

    def on_call(self, func: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
        for address in map(_address, written_by(func, args, kwargs)):
            if address in self.by_address and address not in self.before:
                whole = torch.empty(0, dtype=torch.uint8).set_(self.by_address[address].untyped_storage())
                self.before[address] = whole.clone()
        return func(*args, **kwargs)

    def __exit__(self, *problem: object) -> None:
        super().__exit__(*problem)
        for address, numbers in self.before.items():
            self.by_address[address].untyped_storage().copy_(numbers.untyped_storage())
        self.written = [x for x, data in self.guarded if _address(data) in self.before or _address(x) != _address(data)]


def _address(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None
