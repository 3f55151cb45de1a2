"""Gives captured calls their modules back: `conv2d(x, conv.weight)` becomes the `Conv2d` named `conv`."""

import inspect
import itertools
from collections import defaultdict

from torch import Tensor, nn

from transplant import registry
from transplant._support.patches import warnings_ignored
from transplant._support.trees import leaves
from transplant.capture.lower.translate import StoredKeys
from transplant.checkpoints.selection import is_counter
from transplant.ir import Expression, GraphValue, Node, Scope
from transplant.reference import torch_forms
from transplant.registry import Form, Shapes
from transplant.registry.values import Arguments
from transplant.spec.wiring import relative


def lift(nodes: list[Node], stored: dict[GraphValue, StoredKeys], model: nn.Module) -> None:
    under: dict[str, Shapes] = defaultdict(dict)
    state = model.state_dict()
    for key, tensor in state.items():
        prefix, _, local = key.rpartition(".")
        under[prefix][local] = tuple(getattr(tensor, "shape", ()))
    for node in nodes:
        form = node.form
        if not form.is_module and form.mapping.weights:
            _lift_weighted(node, stored, under)
        elif node.name is not None:
            shapes = {key[len(node.name) :].lstrip("."): tuple(state[key].shape) for key in node.keys}
            node.arguments = _untold(form, shapes, node.arguments)
    leaf_paths = {path for path, module in model.named_modules(remove_duplicate=False) if not any(module.children())}
    calls = [node for node in nodes if node.type != "tensor"]
    for scopes, group in itertools.groupby(calls, lambda node: node.scopes[-1:]):
        if scopes and scopes[0].path in leaf_paths:
            _name_call(list(group), scopes[0], stored)


def _module_form(form: Form, rank: int) -> Form | None:
    modules = [other for other in form.mapping.forms if other.is_module]
    spatial = form.spatial_rank or max(rank - 2, 1)
    return next((other for other in modules if other.spatial_rank in (None, spatial)), None)


def _accepts(form: Form, arguments: Arguments) -> bool:
    known = {*inspect.signature(torch_forms.target_of(form)).parameters, *torch_forms.forward_parameters(form)}
    return known.issuperset(arguments)


def _lift_weighted(node: Node, stored: dict[GraphValue, StoredKeys], under: dict[str, Shapes]) -> None:
    function = node.form
    names = [name.rstrip("?") for name in function.mapping.weights]
    weights = {name: node.arguments[name] for name in names if node.arguments.get(name) is not None}
    rest = {name: argument for name, argument in node.arguments.items() if name not in names}
    form = _module_form(function, len(next(leaves(rest, GraphValue)).shape))
    if (
        not form
        or not weights
        or not stored.keys() >= set(weights.values())
        or any(leaves(rest, Expression))
        or not _accepts(form, rest)
    ):
        return
    homes = [
        {key.rpartition(".")[0] for key in stored[weight].keys if key.rpartition(".")[2] == name}
        for name, weight in weights.items()
    ]
    learned = [name for name, weight in weights.items() if stored[weight].is_parameter]
    inside = [scope.path for scope in node.scopes[-1:]]
    for prefix in sorted(set.intersection(*homes), key=lambda home: (home not in inside, home)):
        given = {name: argument for name, argument in rest.items() if not isinstance(argument, GraphValue)}
        if (switches := _switches(form, under[prefix], given, weights, learned)) is not None:
            node.form, node.name = form, prefix
            node.arguments = _untold(form, under[prefix], {**rest, **switches})
            node.keys = [f"{prefix}.{name}".lstrip(".") for name in weights]
            return


def _switches(
    form: Form, shapes: Shapes, given: Arguments, weights: dict[str, GraphValue], learned: list[str]
) -> dict[str, bool] | None:
    """The flags with which PyTorch's class holds exactly these tensors, or None where it cannot."""

    def held(flags: dict[str, bool]) -> dict[str, Tensor]:
        with warnings_ignored():
            module = torch_forms.construct(form, torch_forms.told_arguments(form, shapes, {**given, **flags}))
        state = module.state_dict(keep_vars=True).items()
        return {name: tensor for name, tensor in state if not is_counter(name)}

    flags: dict[str, bool] = {}
    try:
        state = held(flags)
        for flag, name in form.mapping.switches.items():
            if (name in state) != (name in weights):
                flags[flag] = name in weights
                state = held(flags)
    except Exception:
        return None
    fits = {name: list(tensor.shape) for name, tensor in state.items()} == {
        name: x.shape for name, x in weights.items()
    }
    return flags if fits and all(isinstance(state[name], nn.Parameter) for name in learned) else None


def _untold(form: Form, shapes: Shapes, arguments: Arguments) -> Arguments:
    """The arguments without those that the checkpoint tells or that are the defaults."""
    kept, parameters = dict(arguments), form.mapping.signature.parameters
    for name, given in arguments.items():
        rest = {other: argument for other, argument in kept.items() if other != name}
        told = torch_forms.told_arguments(form, shapes, rest).get(name, ...)
        default = parameters[name].default if name in parameters else ...
        if given == (default if told is ... else told):
            kept = rest
    return kept


def _name_call(nodes: list[Node], scope: Scope, stored: dict[GraphValue, StoredKeys]) -> None:
    """One call of a module without submodules: its main operation carries its name."""
    if any(node.name is not None for node in nodes):
        return
    weights, weighted = set(stored), []
    for node in nodes:
        if weights.intersection(node.reads()):
            weights.update(node.outputs if node.form.mapping.view else ())
            weighted.append(node)
    main = (weighted or nodes)[-1]
    main.name, function = scope.path, main.form
    module = next((other for other in function.mapping.forms if other.is_module and other.name == scope.kind), None)
    same_rank = module and function.spatial_rank in (None, module.spatial_rank)
    if module and same_rank and not function.mapping.weights and _accepts(module, main.arguments):
        main.form = module


def with_declarations(nodes: list[Node], outputs: list[GraphValue], stored: dict[GraphValue, StoredKeys]) -> list[Node]:
    """Adds a node for each bare parameter and buffer: before its first use, in the module that owns it."""
    ordered: list[Node] = []
    waiting = dict(stored)
    for node in [*nodes, None]:
        scopes = node.scopes if node else ()
        for value in node.reads() if node else outputs:
            if tensor := waiting.pop(value, None):
                paths = list(enumerate(["", *(scope.path for scope in scopes)]))
                depth, key = next(
                    (depth, key) for depth, path in paths[::-1] for key in tensor.keys if relative(key, path)
                )
                place = len(ordered)
                while depth < len(scopes) and place and ordered[place - 1].scopes[: depth + 1] == scopes[: depth + 1]:
                    place -= 1
                form = registry.find("Parameter" if tensor.is_parameter else "Buffer")
                ordered.insert(
                    place, Node(form, {}, [value], scopes[:depth], node.where if node else "", key, keys=[key])
                )
        ordered += [node] if node else []
    return ordered
