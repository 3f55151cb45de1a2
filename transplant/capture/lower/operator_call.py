"""Matches the arguments of one ATen call with those of its mapping."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from transplant import ir, registry
from transplant._support.torch_private import FunctionSchema
from transplant._support.trees import leaves, map_leaves
from transplant.errors import UnsupportedError
from transplant.reference import torch_forms
from transplant.registry import Form, admits, takes_list
from transplant.registry.layout import Layout
from transplant.registry.sizes import Size
from transplant.registry.values import Arguments, Value
from transplant.spec.arguments import choices

# These say where and how a result is stored or computed, never what its numbers are.
_PLACEMENT = {
    "device",
    "layout",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "copy",
    "cudnn_enabled",
    "cudnn_enable",
    "implicit",
}


class OperatorCall:
    """What an `aten_form` gets as `op`."""

    def __init__(
        self,
        name: str,
        schema: FunctionSchema,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        result: ir.GraphValue,
        used: set[int],
    ) -> None:
        self.qualified, self.name, self.result, self._used = name, name.split("::")[1], result, used
        self.positional: list[Any] = []
        self.arguments: dict[str, Any] = {}
        self.at_default: set[str] = set()
        for index, argument in enumerate(schema.arguments):
            given = args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
            given = map_leaves(given, torch.dtype, torch_forms.dtype_name)
            key = "input" if argument.name == "self" else argument.name
            if not argument.kwarg_only:
                self.positional.append(given)
            if key not in _PLACEMENT:
                self.arguments[key] = given
            if given is None or (argument.has_default_value() and given == argument.default_value):
                self.at_default.add(key)

    def uses(self, index: int) -> bool:
        """Whether anything reads that result of the operator."""
        return index in self._used


def spec_call(op: OperatorCall) -> tuple[str, Arguments] | ir.GraphValue | None:
    """The spec's type and arguments, with defaults left out; or the tensor that the call merely returns."""
    entry = registry.operators().get(op.qualified)
    if entry is None:
        return None
    rewritten = (entry.name, _by_name(entry, op)) if isinstance(entry, Form) else entry(op, *op.positional)
    if isinstance(rewritten, ir.GraphValue) or not rewritten:
        return rewritten or None
    form = registry.find(rewritten[0])
    parameters, arguments = form.mapping.signature.parameters, {}
    for name, given in rewritten[1].items():
        if name not in parameters:
            if name in op.at_default:
                continue
            raise UnsupportedError(f"its argument '{name}' is not reproduced")
        given = _simplified(form, name, given)
        default = parameters[name].default
        if default is parameters[name].empty or not (given is None or (given == default and _alike(given, default))):
            _check_kinds(name, given, parameters[name].annotation)
            arguments[name] = given
    if missing := [
        name for name, parameter in parameters.items() if parameter.default is parameter.empty and name not in arguments
    ]:
        raise UnsupportedError(f"this overload lacks '{missing[0]}'")
    return form.name, arguments


def _alike(given: object, default: object) -> bool:
    return isinstance(given, bool) == isinstance(default, bool)


def _by_name(form: Form, op: OperatorCall) -> Arguments:
    """Where ATen has another name for a required argument, the position decides."""
    names = list(form.mapping.signature.parameters)
    renamed = {}
    for index, (name, given) in enumerate(op.arguments.items()):
        stands_in = name not in names and index < len(names) and names[index] not in op.arguments
        required = stands_in and form.mapping.signature.parameters[names[index]].default is form.mapping.signature.empty
        renamed[names[index] if required else name] = given
    return renamed


def _simplified(form: Form, name: str, given: object) -> object:
    parameter = form.mapping.signature.parameters[name]
    if not isinstance(given, list):
        return given
    if not given and parameter.default is None and name == "stride":
        return None
    takes_one = {int, float} & set(choices(parameter.annotation))
    per_axis = form.mapping.layout.needs == Layout.CHANNELS_LAST or (name == "dim" and len(given) == 1)
    same = len(set(given)) == 1 and type(given[0]) in (int, float)
    return given[0] if takes_one and per_axis and same and "unpool" not in form.name else given


def _check_kinds(name: str, given: object, annotation: object) -> None:
    if annotation is Any:
        return
    if any(leaves(given, ir.GraphValue)) and not admits(annotation, Value):
        raise UnsupportedError(f"its argument '{name}' is a tensor, where only a number is reproduced")
    if any(True for _ in leaves(given, sympy.Basic)) and not admits(annotation, Size):
        raise UnsupportedError(f"its argument '{name}' depends on a dynamic size; give that axis a number")
    if any(True for _ in leaves(given, complex)) or (isinstance(given, list) and not takes_list(annotation)):
        raise UnsupportedError(f"its argument '{name}' is of a kind that is not reproduced")
    if choices(annotation) == [Value] and not isinstance(given, ir.GraphValue):
        raise UnsupportedError(f"its argument '{name}' is a number, where only a tensor is reproduced")
