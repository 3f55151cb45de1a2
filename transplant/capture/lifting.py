"""Gives captured calls their modules back: `conv2d(x, conv.weight)` becomes the `Conv2d` named `conv`."""

import inspect
import itertools
import warnings
from collections import defaultdict
from typing import Any

from torch import nn

from transplant import registry, torch_forms
from transplant.capture.records import Handle, Record, SizeText
from transplant.nested import leaves
from transplant.registry import Form, Shapes


def lift(records: list[Record], model: nn.Module) -> None:
    under: dict[str, Shapes] = defaultdict(dict)
    state = model.state_dict()
    for key, tensor in state.items():
        prefix, _, local = key.rpartition(".")
        under[prefix][local] = tuple(getattr(tensor, "shape", ()))
    for record in records:
        form = registry.find(record.type)
        if not form.is_module and form.mapping.weights:
            _lift_weighted(record, form, under)
        elif record.name is not None:
            shapes = {key[len(record.name) :].lstrip("."): tuple(state[key].shape) for key in record.keys}
            record.arguments = _untold(form, shapes, record.arguments)
    leaf_paths = {path for path, module in model.named_modules(remove_duplicate=False) if not any(module.children())}
    calls = [record for record in records if record.type != "tensor"]
    for scopes, group in itertools.groupby(calls, lambda record: record.scopes[-1:]):
        if scopes and scopes[0].path in leaf_paths:
            _name_call(list(group), scopes[0].path, scopes[0].kind)


def _module_form(form: Form, rank: int) -> Form | None:
    modules = [it for it in form.mapping.forms if it.is_module]
    spatial = form.spatial_rank or max(rank - 2, 1)
    return next((it for it in modules if it.spatial_rank in (None, spatial)), None)


def _accepts(form: Form, arguments: dict[str, Any]) -> bool:
    known = {*inspect.signature(torch_forms.target_of(form)).parameters, *torch_forms.forward_parameters(form)}
    return known.issuperset(arguments)


def _lift_weighted(record: Record, function: Form, under: dict[str, Shapes]) -> None:
    names = [name.rstrip("?") for name in function.mapping.weights]
    weights = {name: record.arguments[name] for name in names if record.arguments.get(name) is not None}
    rest = {name: it for name, it in record.arguments.items() if name not in names}
    form = _module_form(function, len(next(leaves(rest, Handle)).shape))
    if not form or not weights or any(leaves(rest, SizeText)) or not _accepts(form, rest):
        return
    homes = [
        {key.rpartition(".")[0] for key in it.keys if key.rpartition(".")[2] == name} for name, it in weights.items()
    ]
    inside = [scope.path for scope in record.scopes[-1:]]
    for prefix in sorted(set.intersection(*homes), key=lambda it: (it not in inside, it)):
        given = {name: it for name, it in rest.items() if not isinstance(it, Handle)}
        if (switches := _switches(form, under[prefix], given, weights)) is not None:
            record.type, record.name, record.reads_weights = form.name, prefix, True
            record.arguments = _untold(form, under[prefix], {**rest, **switches})
            record.keys = [f"{prefix}.{name}".lstrip(".") for name in weights]
            return


def _switches(form: Form, shapes: Shapes, given: dict[str, Any], weights: dict[str, Handle]) -> dict[str, bool] | None:
    """The flags with which PyTorch's class holds exactly these tensors, or None where it cannot."""

    def held(flags: dict[str, bool]) -> Any:
        with warnings.catch_warnings(action="ignore"):
            module = torch_forms.construct(form, torch_forms.told_arguments(form, shapes, {**given, **flags}))
        state = module.state_dict(keep_vars=True).items()
        return {name: it for name, it in state if name != "num_batches_tracked"}

    flags: dict[str, bool] = {}
    try:
        state = held(flags)
        for flag, name in form.mapping.switches.items():
            if (name in state) != (name in weights):
                flags[flag] = name in weights
                state = held(flags)
    except Exception:
        return None
    same_shapes = {name: list(it.shape) for name, it in state.items()} == {
        name: it.shape for name, it in weights.items()
    }
    learned = (
        all(isinstance(state[name], nn.Parameter) for name, it in weights.items() if it.is_parameter)
        if same_shapes
        else False
    )
    return flags if learned else None


def _untold(form: Form, shapes: Shapes, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments without those that the checkpoint tells or that are the defaults."""
    kept, parameters = dict(arguments), form.mapping.signature.parameters
    for name, given in arguments.items():
        rest = {other: it for other, it in kept.items() if other != name}
        told = torch_forms.told_arguments(form, shapes, rest).get(name, ...)
        default = parameters[name].default if name in parameters else ...
        if given == (default if told is ... else told):
            kept = rest
    return kept


def _name_call(records: list[Record], path: str, kind: str) -> None:
    """One call of a module without submodules: its main operation carries its name."""
    if any(record.name is not None for record in records):
        return
    weighted = [record for record in records if any(handle.keys for handle in record.reads())]
    main = (weighted or records)[-1]
    main.name, function = path, registry.find(main.type)
    module = next((it for it in function.mapping.forms if it.is_module and it.name == kind), None)
    same_rank = module and function.spatial_rank in (None, module.spatial_rank)
    if module and same_rank and not function.mapping.weights and _accepts(module, main.arguments):
        main.type = module.name
