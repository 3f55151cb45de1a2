"""Turns the operators of an exported graph into calls of mappings, and collects those that have none."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram

from transplant import registry
from transplant._support.torch_private import schema_of
from transplant._support.trees import as_list, leaves, map_leaves
from transplant.capture import locations
from transplant.capture.control.symbolic.numbers import SYMBOLIC
from transplant.capture.lower import regions
from transplant.capture.lower.decomposition import name_of
from transplant.capture.lower.operator_call import OperatorCall, spec_call
from transplant.capture.lower.symbols import SizeNames
from transplant.capture.trace import leaf_modules
from transplant.errors import UnsupportedError
from transplant.ir import Graph, GraphValue, Node, Scope, body_of
from transplant.reference import torch_forms
from transplant.registry.control import IF, WHILE
from transplant.registry.values import Arguments


@dataclass(frozen=True)
class Unmapped:
    name: str
    target: Any
    module: str
    place: str
    reason: str


class StoredKeys(NamedTuple):
    """A parameter or a buffer."""

    keys: tuple[str, ...]  # its names in the state_dict
    is_parameter: bool


class Translation:
    """`nodes` lead from `inputs` to `outputs`, unless `unmapped` lists something."""

    def __init__(
        self, program: ExportedProgram, axes: dict[sympy.Expr, str], aliases: dict[str, tuple[str, ...]]
    ) -> None:
        self.nodes: list[Node] = []
        self.unmapped: list[Unmapped] = []
        self.inputs: list[GraphValue] = []
        self.stored: dict[GraphValue, StoredKeys] = {}
        self.sizes = SizeNames()
        self.values: dict[Any, Any] = {}
        self.constants: dict[Any, Any] = {}  # None for one that is not computed yet
        signature = program.graph_signature
        placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        stored: dict[tuple[str, ...], GraphValue] = {}
        for given, node in zip(signature.input_specs, placeholders, strict=True):
            value, key = _described(node.meta.get("val")), str(given.target).removeprefix("model.")
            if given.kind.name == "USER_INPUT":
                self.inputs.append(value)
                self.sizes.see(value)
                for axis, length in enumerate(value.shape):
                    if length in axes:
                        self.sizes.named.setdefault(length, self.sizes.symbol_of(value, axes[length], axis))
            elif key in aliases:
                value = stored.setdefault(aliases[key], value)
                self.stored.setdefault(value, StoredKeys(aliases[key], given.kind.name == "PARAMETER"))
            elif node.users and given.kind.name not in ("TOKEN", "CUSTOM_OBJ"):  # neither holds numbers
                self.constants[node] = {**program.state_dict, **program.constants}[given.target]
                self.add_constant(node, value, self.constants[node])
            self.values[node] = value
        pairs = zip(signature.output_specs, program.graph.output_node().args[0], strict=True)
        outputs = [node for given, node in pairs if given.kind.name == "USER_OUTPUT"]
        self.regions = regions.by_region(program.graph, outputs)
        self.live = {node for members in self.regions.values() for node in members}
        self.region: regions.Region = ()
        self.add_region()
        self.outputs = [self.values[node] for node in outputs]

    def add_region(self) -> None:
        for node in self.regions[self.region]:
            self.values[node] = result = self.add_node(node)
            is_cut = isinstance(result, list) and name_of(node) != regions.ENTER  # to the results that are read
            for value in leaves(self.nodes[-1].outputs if is_cut and self.nodes else result, GraphValue):
                self.sizes.see(value)

    def argument(self, node: fx.Node) -> object:
        """A number counts by its expression, whichever nodes computed it."""
        return self.values[node] if node in self.values else _described(node.meta.get("val"))

    def add_node(self, node: fx.Node) -> object:
        result = _described(node.meta.get("val"))
        if all(source in self.constants for source in node.all_input_nodes) and _is_pure(node):
            self.constants[node] = None
        if node.target is operator.getitem:
            return self.values[node.args[0]][node.args[1]]
        if name_of(node) in (regions.MERGE, regions.LEAVE):
            self.add_control(node, result)
        if name_of(node) in (regions.MERGE, regions.ENTER, regions.LEAVE):
            return result
        if name_of(node) == "transplant::renamed":
            return self.values[node.args[0]]
        if regions.is_whole_copy(node):
            return self.values[node.args[1]]
        if name_of(node) == "aten::scalar_tensor" and (
            same := self.sizes.scalar_of(fx.map_arg(node.args[0], self.argument), result)
        ):
            return same
        if not any(leaves(result, GraphValue)):
            if name_of(node) in ("aten::item", "aten::_local_scalar_dense") and isinstance(result, sympy.Basic):
                self.sizes.see_item(result, self.values[node.args[0]])
            return result
        used = {user.args[1] for user in node.users if user.target is operator.getitem and user in self.live}
        reason = ""
        try:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.argument)
            if (done := self.add_call(node, args, kwargs, result, used)) is not None:
                return done
        except UnsupportedError as problem:
            reason = str(problem)
        if node in self.constants:
            for value, tensor in zip(as_list(result), as_list(self.computed(node)), strict=True):
                self.add_constant(node, value, tensor)
        else:
            path = next((scope.path for scope in reversed(_scopes(node))), "")
            name = name_of(node).replace("::", ".")
            self.unmapped.append(Unmapped(name, node.target, path, locations.of_node(node), reason))
        return result

    def add_call(self, node: fx.Node, args: Any, kwargs: Any, result: Any, used: set[int]) -> Any:
        outputs = result[: max(used) + 1] if used else [result]
        if name_of(node) == "transplant::whole":
            call = leaf_modules.CALLS[args[1]]
            record = self.add(node, call.form.name, leaf_modules.layer_arguments(call, args[0]), outputs)
            record.keys = [f"{call.path}.{key}".lstrip(".") for key in call.twin.state_dict()]
            record.name = call.path
            return result
        if not schema_of(node.target):
            return None
        name, schema = name_of(node), schema_of(node.target)
        if name == "transplant::dropout":
            name, schema, args = args[2], schema_of(torch.ops.aten.dropout.default), (*args[:2], False)
        call_or_tensor = spec_call(OperatorCall(name, schema, args, kwargs, as_list(result)[0], used))
        if isinstance(call_or_tensor, GraphValue):
            return [call_or_tensor] if used else call_or_tensor
        if call_or_tensor:
            self.add(node, *call_or_tensor, outputs)
        return result if call_or_tensor else None

    def add(self, node: fx.Node, type: str, arguments: Arguments, outputs: list[GraphValue]) -> Node:
        slots = registry.find(type).mapping.tensor_parameters
        own = next(leaves(arguments.get(slots[0]), GraphValue), None) if slots else None
        if (
            type == "reshape"
            and sum(isinstance(length, sympy.Basic) for length in arguments["shape"]) == 1
            and 0 not in arguments["shape"]
        ):
            arguments = {
                **arguments,
                "shape": [-1 if isinstance(length, sympy.Basic) else length for length in arguments["shape"]],
            }
        arguments = map_leaves(arguments, sympy.Basic, lambda size: self.sizes.expression(size, own))
        self.nodes.append(
            Node(registry.find(type), arguments, outputs, _scopes(node), locations.of_node(node, with_code=False))
        )
        return self.nodes[-1]

    def add_constant(self, node: fx.Node, value: GraphValue, tensor: torch.Tensor) -> None:
        reader = next(iter(node.users)) if node.op == "placeholder" else node
        if not tensor.numel():
            self.add(reader, "zeros", {"size": value.shape, "dtype": value.dtype}, [value])
        elif tensor.is_complex():
            parts = [GraphValue(torch_forms.dtype_name(tensor.real.dtype), value.shape) for _ in range(2)]
            for part, numbers in zip(parts, (tensor.real, tensor.imag), strict=True):
                self.add_constant(node, part, numbers)
            self.add(reader, "complex", {"real": parts[0], "imag": parts[1]}, [value])
        else:
            self.add(reader, "tensor", {"data": torch_forms.to_numpy(tensor), "dtype": value.dtype}, [value])

    def add_control(self, node: fx.Node, results: list[GraphValue]) -> None:
        condition, starts, first, second, *_ = node.args
        arguments: Arguments = {"condition": self.values[condition]}
        if name_of(node) == regions.MERGE:
            form, bodies = IF, [self.body(node, 0, [], first, "then"), self.body(node, 1, [], second, "else")]
        else:
            arguments["carried"] = [self.values[start] for start in starts]
            form, bodies = WHILE, [self.body(node, 0, first, second, "body")]
        where = condition.meta["val"].fake_mode.shape_env.judge.stretches[node.args[-1][0]].where
        self.nodes.append(Node(form, arguments, results, _scopes(node), where, bodies=bodies))

    def body(self, closer: fx.Node, side: int, inputs: list[fx.Node], outputs: list[fx.Node], name: str) -> Graph:
        outer, self.nodes, self.region = (self.nodes, self.region), [], (*self.region, (closer, side))
        with self.sizes.within():
            self.add_region()
        inner, (self.nodes, self.region) = self.nodes, outer
        return body_of(map(self.values.__getitem__, inputs), inner, map(self.values.__getitem__, outputs), name)

    def computed(self, node: fx.Node) -> torch.Tensor:
        if self.constants[node] is None:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.computed)
            args = map_leaves(args, torch.Tensor, torch.clone)  # the operator may write in place
            with torch.no_grad():
                self.constants[node] = node.target(*args, **kwargs)
        return self.constants[node]


def _is_pure(node: fx.Node) -> bool:
    random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return not random and not name_of(node).startswith("transplant::")


def _described(example: object) -> Any:
    """Values for the tensors in an exported node's result, and sympy expressions for its dynamic sizes."""

    def plain(number: torch.SymInt) -> float | sympy.Expr:
        expr = number.node.expr
        if expr in (sympy.true, sympy.false):
            return bool(expr)
        return int(expr) if expr.is_Integer else float(expr) if expr.is_number and not expr.is_Boolean else expr

    def value(tensor: torch.Tensor) -> GraphValue:
        return GraphValue(torch_forms.dtype_name(tensor.dtype), map_leaves(list(tensor.shape), SYMBOLIC, plain))

    return map_leaves(map_leaves(example, SYMBOLIC, plain), torch.Tensor, value)


def _scopes(node: fx.Node) -> tuple[Scope, ...]:
    stack = (node.meta.get("nn_module_stack") or {}).items()
    inner = [(call, path, kind) for call, (path, kind) in stack if path.startswith("model.")]
    return tuple(Scope(path.removeprefix("model."), str(kind).rsplit(".", 1)[-1], call) for call, path, kind in inner)
