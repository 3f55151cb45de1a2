"""Says a TorchScript graph as a Python function, which is then traced like any other."""

import itertools
import linecache
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from transplant._support.torch_private import is_fake, outside_export, parse_schema
from transplant._support.trees import map_leaves
from transplant.errors import UnsupportedError

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "remainder": "%", "pow": "**", "eq": "==",
          "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "__and__": "&", "__or__": "|"}  # fmt: skip
# For numbers, lists and dicts. The numbers in braces are the node's inputs.
_PLAIN = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()},
    **{name: f"math.{name}({{all}})" for name in ("floor", "ceil", "sqrt", "log", "exp")},
    "neg": "-{0}",
    "abs": "abs({0})",
    "round": "float(round({0}))",
    "min": "min({all})",
    "max": "max({all})",
}
_ALWAYS = {
    "size": "list({0}.shape) if {count} == 1 else {0}.shape[{last}]",
    "dim": "{0}.dim()",
    "numel": "{0}.numel()",
    "len": "len({0})",
    "item": "{0}.item()",
    "Int": "int({0})",
    "IntImplicit": "int({0})",
    "Float": "float({0})",
    "FloatImplicit": "float({0})",
    "Bool": "bool({0})",
    "ScalarImplicit": "{0}.item() if isinstance({0}, torch.Tensor) else {0}",
    "NumToTensor": "{0}",
    "__getitem__": "{0}[{1}]",
    "TupleIndex": "{0}[{1}]",
    "_set_item": "{0}.__setitem__({1}, {2}) or {0}",
    "__is__": "{0} is {1}",
    "__isnot__": "{0} is not {1}",
    "__not__": "not {0}",
    "__contains__": "{1} in {0}",
    "__range_length": "len(range({all}))",
    "__derive_index": "{1} + {0} * {2}",
    "append": "{0}.append({1}) or {0}",
    "extend": "{0}.extend({1})",
    "insert": "{0}.insert({1}, {2})",
    "pop": "{0}.pop(*[{all}][1:])",
    "reverse": "{0}.reverse()",
    "list": "list({0})",
    "keys": "list({0})",
    "values": "list({0}.values())",
    "items": "list({0}.items())",
    "tolist": "{0}.tolist()",
    "format": "{0}",
    "str": "str({0})",
    "dtype": "{0}.dtype",
    "device": "torch.device('cpu')",
    "layout": "torch.strided",
    "data": "{0}.detach()",
    "is_cuda": "False",
    "is_nested": "False",
    "is_floating_point": "{0}.is_floating_point()",
    "requires_grad": "False",
    "is_scripting": "True",
    "unchecked_cast": "{0}",
    "unchecked_unwrap_optional": "{0}",
    "Uninitialized": "None",
    "warn": "None",
    "Print": "None",
    "ListConstruct": "[{all}]",
    "TupleConstruct": "tuple([{all}])",
    "DictConstruct": "dict(zip([{all}][::2], [{all}][1::2]))",
    "ListUnpack": "{0}",
    "TupleUnpack": "{0}",
    "tensor": "torch.tensor({0}, dtype=as_dtype({1}))",
    "as_tensor": "torch.as_tensor({0}, dtype=as_dtype({1}))",
    "unbind": "{0}.unbind({1})",
    "equal": "torch.equal({0}, {1})",
    "cat": "torch.cat({0}, {1})",
    "stack": "torch.stack({0}, {1})",
}
_DTYPES = "uint8 int8 int16 int32 int64 half float double chalf cfloat cdouble bool qint8 quint8 qint32 bfloat16"
_ON_SIZES: dict[str, Callable[..., object]] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "neg": operator.neg,
    "div": lambda a, b, mode=None: NotImplemented if mode is None else a // b if mode == "floor" else math.trunc(a / b),
}
_files = itertools.count()


def python_function(graph: Any, schema: Any) -> Callable[..., object]:
    """Of an inlined graph. No text of the graph's goes into the source: names and constants lie in a table."""
    writer = _Writer()
    parameters = [writer.name(value) for value in graph.inputs()]
    lines = [f"def scripted({', '.join(parameters)}):", *writer.block(graph, "    ")]
    lines.append(f"    return {', '.join(map(writer.name, graph.outputs()))}")
    file, text = f"TorchScript code {next(_files)}", "\n".join(lines) + "\n"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    names: dict[str, Any] = {"torch": torch, "math": math, "table": tuple(writer.table), "as_dtype": _as_dtype}
    exec(compile(text, file, "exec"), names)
    function, arguments = names["scripted"], list(schema.arguments)
    function.__defaults__ = tuple(argument.default_value for argument in arguments if argument.has_default_value())
    function.parameter_names = [argument.name for argument in arguments]
    return function  # type: ignore[no-any-return]


def _as_dtype(code: object) -> object:
    return getattr(torch, _DTYPES.split()[code]) if isinstance(code, int) else code


class _Writer:
    def __init__(self) -> None:
        self.table: list[object] = []

    def name(self, value: Any) -> str:
        return f"v{value.unique()}"

    def held(self, thing: object) -> str:
        self.table.append(thing)
        return f"table[{len(self.table) - 1}]"

    def assign(self, targets: Any, values: Any, indent: str) -> Iterator[str]:
        names = [self.name(target) for target in targets]
        pairs = [(name, self.name(value)) for name, value in zip(names, values, strict=True)]
        yield (
            f"{indent}{', '.join(a for a, _ in pairs)} = {', '.join(b for _, b in pairs)}" if pairs else f"{indent}pass"
        )

    def block(self, block: Any, indent: str) -> Iterator[str]:
        for node in block.nodes():
            kind, inner = node.kind(), indent + "    "
            given, outputs = list(node.inputs()), list(node.outputs())
            if kind == "prim::If":
                for heading, side in zip((f"if {self.name(given[0])}:", "else:"), node.blocks(), strict=True):
                    yield from (
                        indent + heading,
                        *self.block(side, inner),
                        *self.assign(outputs, side.outputs(), inner),
                    )
            elif kind == "prim::Loop":
                yield from self.loop(node, given, indent)
            elif kind == "prim::RaiseException":
                yield f"{indent}raise RuntimeError({self.name(given[0])})"
            elif not outputs:
                yield indent + self.expression(node, given)
            else:
                comma = "," * kind.endswith("Unpack")
                yield f"{indent}{', '.join(map(self.name, outputs))}{comma} = {self.expression(node, given)}"

    def loop(self, node: Any, given: list[Any], indent: str) -> Iterator[str]:
        (body,), (most, first_test, *starts), inner = node.blocks(), given, indent + "    "
        (counter, *carried), (test, *ends) = body.inputs(), body.outputs()
        yield from self.assign(carried, starts, indent)
        if most.toIValue() == 2**63 - 1:
            yield from (
                f"{indent}{self.name(counter)} = {self.name(first_test)}",
                f"{indent}while {self.name(counter)}:",
            )
            last = [f"{inner}{self.name(counter)} = {self.name(test)}"]
        else:
            yield f"{indent}for {self.name(counter)} in range({self.name(most)} if {self.name(first_test)} else 0):"
            last = [f"{inner}if not {self.name(test)}:", f"{inner}    break"]
        yield from (*self.block(body, inner), *self.assign(carried, ends, inner), *last)
        yield from self.assign(node.outputs(), carried, indent)

    def expression(self, node: Any, given: list[Any]) -> str:
        (space, name), names = node.kind().split("::"), list(map(self.name, given))
        has_tensors = any(str(value.type()) == "Tensor" for value in given)
        if name == "Constant":
            constant = node.output().toIValue() if "Function" not in node.output().type().kind() else None
            return f"list({self.held(constant)})" if isinstance(constant, list) else self.held(constant)
        if name in ("GetAttr", "SetAttr"):
            return f"{name.lower()}({', '.join([names[0], self.held(node.s('name')), *names[1:]])})"
        if name == "isinstance":
            return f"isinstance({names[0]}, {self.held(tuple(_python_type(kind) for kind in node.tys_('types')))})"
        if name == "slice" and not has_tensors:
            return "{}[{}:{}:{}]".format(*names)
        template = _ALWAYS.get(name) or (
            None if has_tensors else _PLAIN.get(name.removesuffix("_") if name[-2:] != "__" else name)
        )
        if template and space in ("aten", "prim"):
            return template.format(*names, all=", ".join(names), count=len(names), last=names[-1] if names else "")
        if space == "prim" or node.schema() == "(no schema)":
            raise UnsupportedError(
                f"The TorchScript code uses {node.kind()}, which is not reproduced. Convert the Python class."
            )
        schema = parse_schema(node.schema())
        overload = getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")
        return f"{self.held(_caller(overload, schema))}({', '.join(names)})"


def _python_type(kind: Any) -> type:
    known: dict[str, type] = {
        "TensorType": Tensor,
        "IntType": int,
        "FloatType": float,
        "BoolType": bool,
        "StringType": str,
    }
    return {**known, "ListType": list, "TupleType": tuple, "DictType": dict}.get(kind.kind(), type(None))


def _caller(overload: Callable[..., object], schema: Any) -> Callable[..., object]:
    on_sizes = _ON_SIZES.get(schema.name.split("::")[1].removesuffix("_"))

    def call(*given: Any) -> object:
        # A trace computes with sizes as tensors. They stay numbers here, or export would take them for data.
        if on_sizes and any(
            not isinstance(x, Tensor) and str(a.type) == "Tensor" for a, x in zip(schema.arguments, given, strict=False)
        ):
            numbers = map_leaves(given, Tensor, _plain_integer)
            if (
                not any(isinstance(x, Tensor | float) for x in numbers)
                and (size := on_sizes(*numbers)) is not NotImplemented
            ):
                return size
        args, kwargs = [], {}
        for argument, thing in zip(schema.arguments, given, strict=True):
            if "Tensor" in str(argument.type):
                thing = map_leaves(thing, (int, float, torch.SymInt, torch.SymFloat), _as_tensor)
            thing = _as_dtype(thing) if argument.name == "dtype" else thing
            if argument.kwarg_only:
                kwargs[argument.name] = thing
            else:
                args.append(thing)
        return overload(*args, **kwargs)

    return call


def _plain_integer(tensor: Tensor) -> object:
    if is_fake(tensor) or tensor.ndim or tensor.dtype != torch.int64:
        return tensor
    with outside_export():
        return tensor.item()


def _as_tensor(number: object) -> Tensor:
    return torch.scalar_tensor(number, dtype=torch.int64 if isinstance(number, int | torch.SymInt) else torch.float32)
