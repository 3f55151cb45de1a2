"""Keeps whole what export would take apart or pin to one size, by swapping it for an opaque operator."""

import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import nn

from transplant import registry
from transplant._support.torch_private import outside_export, pytree
from transplant.capture.module.flatten import CallArguments
from transplant.capture.overrides import packed_sequences
from transplant.capture.trace.stock_modules import TRACEABLE_FORWARDS, shape_rule
from transplant.errors import UnsupportedError
from transplant.reference import packing, torch_forms
from transplant.registry import Form
from transplant.registry.values import Arguments

Entry = TypeVar("Entry")


@dataclass
class WholeCall:
    """One call of a module that stays one layer."""

    form: Form
    path: str
    twin: nn.Module  # with real weights, which export swaps for fake ones in the module itself
    leaves: list[Any]  # of the arguments; None in place of a tensor
    places: list[int]  # of the tensors among the leaves
    structure: Any
    results: Any = None  # their structure

    def arguments(self, tensors: list[object]) -> CallArguments:
        given = dict(zip(self.places, tensors, strict=True))
        return cast(
            CallArguments,
            pytree.tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(self.leaves)], self.structure),
        )

    def run(self, tensors: list[object], forward: Callable[..., object] | None = None) -> list[torch.Tensor]:
        args, kwargs = self.arguments(tensors)
        leaves, structure = pytree.tree_flatten((forward or self.twin.forward)(*args, **kwargs))
        self.results = [None if torch.is_tensor(leaf) else [leaf] for leaf in leaves], structure
        return [leaf for leaf in leaves if torch.is_tensor(leaf)]


CALLS: dict[int, WholeCall] = {}
_ids = itertools.count()
_library = torch.library.Library("transplant", "DEF")
_library.define("whole(Tensor[] tensors, int call) -> Tensor[]")
_library.define("dropout(Tensor input, float p, str kind) -> Tensor")
_library.impl("dropout", lambda input, p, kind: input.clone(), "CompositeExplicitAutograd")
_library.impl("whole", lambda tensors, call: CALLS[call].run(tensors), "CPU")


@torch.library.register_fake("transplant::whole", lib=_library)
def _whole_results(tensors: list[torch.Tensor], call: int) -> list[torch.Tensor]:
    if rule := shape_rule(CALLS[call].twin):
        return CALLS[call].run(tensors, functools.partial(rule, CALLS[call].twin))
    try:
        shapes = _probed(CALLS[call], tensors)
    except Exception:
        shapes = None
    if shapes is None:
        return [result.clone() for result in CALLS[call].run(tensors)]
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in shapes]


def _probed(call: WholeCall, tensors: list[torch.Tensor]) -> list[tuple[list[int | torch.SymInt], torch.dtype]] | None:
    """The results' shapes where real runs at three sizes show each length to be fixed, or one of the inputs'."""
    dynamic = {
        length.node.expr: length for tensor in tensors for length in tensor.shape if isinstance(length, torch.SymInt)
    }
    trials = [
        {
            expr: length.node.hint * scale + (index + 1) * (scale - 1)
            for index, (expr, length) in enumerate(dynamic.items())
        }
        for scale in ((1, 2, 3) if dynamic else (1,))
    ]
    shapes = [
        [
            [sizes[length.node.expr] if isinstance(length, torch.SymInt) else length for length in x.shape]
            for x in tensors
        ]
        for sizes in trials
    ]
    dtypes = [tensor.dtype for tensor in tensors]
    with outside_export(), torch.no_grad():
        runs = [
            call.run([torch.ones(shape, dtype=dtype) for shape, dtype in zip(row, dtypes, strict=True)])
            for row in shapes
        ]
    known = {tuple(sizes[expr] for sizes in trials): length for expr, length in dynamic.items()}
    found = []
    for results in zip(*runs, strict=True):
        lengths = list(zip(*(result.shape for result in results), strict=True))
        if not all(len(set(column)) == 1 or column in known for column in lengths):
            return None
        found.append(([known.get(column, column[0]) for column in lengths], results[0].dtype))
    return found


def entry_for(module: nn.Module, by_class: dict[str, Entry]) -> Entry | None:
    for kind in type(module).__mro__:
        if entry := by_class.get(f"{kind.__module__}.{kind.__qualname__}"):
            return entry
        if "forward" in vars(kind):  # a subclass that computes something else
            return None
    return None


def _is_altered(module: nn.Module, form: Form) -> bool:
    """Whether one of PyTorch's modules holds other tensors than its class does, as after pruning or with adapters."""
    if not form.mapping.weights or not _class_path(form).startswith("torch.nn."):
        return False
    shapes = {key: tuple(tensor.shape) for key, tensor in module.state_dict().items()}
    try:
        given = _held_arguments(module, form, set())
        plain = torch_forms.construct(form, torch_forms.told_arguments(form, shapes, given))
    except Exception:
        return True
    return shapes != {key: tuple(tensor.shape) for key, tensor in plain.state_dict().items()}


def _class_path(form: Form) -> str:
    if isinstance(form.mapping.whole, str):
        return form.mapping.whole
    kind = torch_forms.target_of(form)
    return f"{kind.__module__}.{kind.__qualname__}"


def whole_forms() -> dict[str, Form]:
    return {_class_path(form): form for form in registry.forms().values() if form.is_module and form.mapping.whole}


@contextlib.contextmanager
def kept_whole(model: nn.Module) -> Iterator[None]:
    forms, swapped, first_id = whole_forms(), [], next(_ids)
    for path, module in model.named_modules():
        if "forward" in vars(module):  # the caller's own replacement
            continue
        if (form := entry_for(module, forms)) and not _is_altered(module, form):
            module.forward = _swapped_forward(form, path, _twin_of(module))
            swapped.append(module)
        elif (traceable := entry_for(module, TRACEABLE_FORWARDS)) and (forward := traceable(module)):
            module.forward = forward
            swapped.append(module)
    try:
        yield
    finally:
        for module in swapped:
            del module.forward
        for key in [key for key in CALLS if key > first_id]:
            del CALLS[key]


def _twin_of(module: nn.Module) -> nn.Module:
    """It holds the same tensors in dicts of its own."""
    twin = object.__new__(type(module))
    vars(twin).update(
        {name: copy.copy(held) if isinstance(held, dict | list) else held for name, held in vars(module).items()}
    )
    twin._modules.update({name: _twin_of(child) for name, child in module._modules.items() if child is not None})
    return twin


def _swapped_forward(form: Form, path: str, twin: nn.Module) -> Callable[..., object]:
    def forward(*args: Any, **kwargs: Any) -> object:
        if any(isinstance(given, nn.utils.rnn.PackedSequence) for given in (*args, *kwargs.values())):
            if not isinstance(twin, nn.RNNBase):
                raise packed_sequences.refusal(
                    f"the mapping of '{path}' takes tensors. Pass it a padded batch and its lengths."
                )
            with_lengths = copy.copy(twin)
            with_lengths.forward = functools.partial(packing.run_packed, twin.forward, twin.batch_first)
            return packed_sequences.through_layer(
                _swapped_forward(form, path, with_lengths), twin.batch_first, *args, **kwargs
            )
        return one_step(args, kwargs)

    @torch.overrides.wrap_torch_function(lambda *given: pytree.tree_leaves(given))
    def one_step(args: object, kwargs: object) -> object:
        """One call for whatever watches PyTorch's functions."""
        leaves, structure = pytree.tree_flatten((args, kwargs))
        places = [index for index, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
        fixed = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]
        CALLS[key := next(_ids)] = call = WholeCall(form, path, twin, fixed, places, structure)
        results = iter(torch.ops.transplant.whole([leaves[place] for place in places], key))
        others, structure = call.results
        return pytree.tree_unflatten([other[0] if other else next(results) for other in others], structure)

    return forward


def layer_arguments(call: WholeCall, tensors: list[object]) -> Arguments:
    """The spec's arguments for a whole module: those of this call, and those that its attributes hold."""
    form, mapping = call.form, call.form.mapping
    args, kwargs = call.arguments(tensors)
    signature = inspect.signature(call.twin.forward)
    ours = {theirs: name for name, theirs in torch_forms.forward_parameters(form).items()}
    arguments = {}
    for index, (name, given) in enumerate(signature.bind(*args, **kwargs).arguments.items()):
        if name in ours or index == 0:
            arguments[ours.get(name, mapping.tensor_parameters[0])] = list(given) if type(given) is tuple else given
        elif given is not signature.parameters[name].default:
            raise UnsupportedError(f"the mapping of {form.name} does not reproduce its argument '{name}'")
    return arguments | _held_arguments(call.twin, form, set(arguments))


def _held_arguments(module: nn.Module, form: Form, passed: set[str]) -> Arguments:
    mapping, arguments = form.mapping, {}
    weights = (name.rstrip("?") for name in mapping.weights)
    own = {registry.ALL_WEIGHTS, *weights, *torch_forms.forward_parameters(form), *passed}
    for name in [*(name for name in mapping.signature.parameters if name not in own), *mapping.told, *mapping.switches]:
        if isinstance(held := getattr(module, name, ...), bool | int | float | str | tuple | list | None):
            arguments[name] = held
        elif name not in mapping.told and name not in mapping.switches:
            raise UnsupportedError(f"its mapping takes '{name}', but the module has no plain attribute of that name")
    return arguments
