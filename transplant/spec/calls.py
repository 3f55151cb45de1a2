"""Turns one layer of a spec into the arguments of its mapping."""

from collections.abc import Callable
from typing import Any

from transplant.errors import SpecError, did_you_mean
from transplant.ir import GraphValue
from transplant.registry import ALL_WEIGHTS, Form, takes_list
from transplant.registry.values import Arguments
from transplant.spec.arguments import Namespace, coerce
from transplant.spec.fields import key_hint
from transplant.spec.parse import LAYER_KEYS


class ArgumentError(SpecError):
    """Lets the expansion point at the argument's own line."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def weight_parameters(form: Form) -> set[str]:
    """The parameters that come from the checkpoint, not from the spec."""
    return {ALL_WEIGHTS, *(name.rstrip("?") for name in form.mapping.weights)} if form.is_module else set()


def spec_arguments(form: Form) -> dict[str, object]:
    """What a layer of this type may say, with each argument's annotation."""
    mapping, hidden = form.mapping, weight_parameters(form)
    known = {
        name: parameter.annotation for name, parameter in mapping.signature.parameters.items() if name not in hidden
    }
    if form.is_module:
        known = {
            **dict.fromkeys(mapping.told, bool | int | list[int]),
            **dict.fromkeys(mapping.switches, bool),
            **known,
        }
    return known


def choose_form(form: Form, given: Arguments, input_count: int) -> Form:
    """`conv2d` that is given no weight can only mean the module `Conv2d`."""
    needed = [name for name in form.mapping.weights if name not in given]
    if form.is_module or not needed or input_count > 1 or "weight" in given:
        return form
    twins = [
        other for other in form.mapping.forms if other.is_module and other.name.lower() == form.name.replace("_", "")
    ]
    required = any(not name.endswith("?") for name in needed)
    return twins[0] if twins and required else form


def tensor_slots(form: Form, given: Arguments) -> list[str]:
    """The parameters that `inputs` fills, in order."""
    hidden = weight_parameters(form)
    return [name for name in form.mapping.tensor_parameters if name not in given and name not in hidden]


def needs_input(form: Form, given: Arguments) -> bool:
    parameters = form.mapping.signature.parameters
    return any(parameters[name].default is parameters[name].empty for name in tensor_slots(form, given))


def bind(
    form: Form, inputs: list[GraphValue], given: Arguments, scope_of: Callable[[GraphValue | None], Namespace]
) -> tuple[Arguments, Arguments]:
    """The build function's arguments, and those that only PyTorch's constructor takes."""
    parameters, known = form.mapping.signature.parameters, spec_arguments(form)
    for key in given:
        if key not in known:
            hint = key_hint(key, [*known, *LAYER_KEYS] if did_you_mean(key, LAYER_KEYS) else list(known))
            raise ArgumentError(key, f"{form.name} has no argument '{key}'.{hint}")
    arguments: dict[str, Any] = {}
    rest = list(inputs)
    for name in tensor_slots(form, given):
        if rest and takes_list(parameters[name].annotation):
            arguments[name], rest = rest, []
        elif rest:
            arguments[name] = rest.pop(0)
    if rest:
        takes = len(inputs) - len(rest)
        raise ArgumentError("inputs", f"{form.name} takes {takes} input{'s' * (takes != 1)}, not {len(inputs)}.")
    scope, hidden = scope_of(inputs[0] if inputs else None), weight_parameters(form)
    module_arguments = {}
    for key, value in given.items():
        try:
            coerced = coerce(key, value, known[key], scope)
        except SpecError as problem:
            raise ArgumentError(key, str(problem)) from problem
        if key in parameters and key not in hidden:
            arguments[key] = coerced
        else:
            module_arguments[key] = coerced
    optional = hidden | (set(form.mapping.told) if form.is_module else set())
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments and name not in optional:
            place = " List it in 'inputs'." if name in form.mapping.tensor_parameters else ""
            raise SpecError(f"{form.name} needs '{name}'.{place}")
    return {name: arguments[name] for name in parameters if name in arguments}, module_arguments
