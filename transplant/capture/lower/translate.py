"""Translates the FX graph of an exported program into nodes of transplant's graph.

Each operator becomes a call of its mapping, and the markers of branches and loops become `If` and `While` nodes. The
program must already be functional, apart from writes that can be read as their out-of-place variants. Operators without
a usable mapping are collected, so that capture can decompose them, or list them all in one error.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from transplant import registry
from transplant._support.torch_private import schema_of
from transplant._support.trees import as_list, leaves, map_leaves
from transplant.capture import locations
from transplant.capture.control.symbolic.numbers import SYMBOLIC
from transplant.capture.lower import regions
from transplant.capture.lower.fx_nodes import operator_name
from transplant.capture.lower.operator_call import OperatorCall, match_mapping
from transplant.capture.lower.symbols import SizeTranslator
from transplant.capture.trace import leaf_modules
from transplant.capture.trace.leaf_modules import LEAF_CALL_OPERATOR
from transplant.errors import UnsupportedError
from transplant.ir import Graph, GraphValue, Node, Scope, make_body
from transplant.reference import torch_forms
from transplant.registry.control import IF, WHILE
from transplant.registry.dtypes import DTYPES
from transplant.registry.values import Arguments

_MODEL_PREFIX = "model."  # Export traces a wrapper that holds the user's model under this attribute.


@dataclass(frozen=True)
class UnmappedOperator:
    """One call of an operator that has no mapping, or whose arguments its mapping cannot take.

    Attributes:
        name: The operator's name, such as "aten.special_zeta".
        target: The overload that the FX node calls.
        module: The path of the innermost module that contains the call.
        place: The source location in the model.
        reason: Why the mapping has refused the call. It is empty if no mapping has given a reason.
    """

    name: str
    target: Any
    module: str
    place: str
    reason: str


class StoredKeys(NamedTuple):
    """Identifies a parameter or a buffer of the model."""

    keys: tuple[str, ...]  # its keys in the state_dict; a tied tensor has several
    is_parameter: bool


class Translation:
    """The result of translating one exported program. The constructor does all the work.

    Args:
        program: The exported program.
        axes: The name of each dynamic input axis that a size expression may use, by export's symbol.
        aliases: Maps each key of the model's state_dict to all keys of the same tensor.

    Attributes:
        inputs: The model's inputs.
        nodes: The top-level nodes in execution order. They are incomplete if `unmapped` is not empty.
        outputs: The model's outputs.
        stored: The values that stand for parameters and buffers. No node defines them yet.
        unmapped: The calls that could not be translated.
    """

    def __init__(
        self, program: ExportedProgram, axes: dict[sympy.Expr, str], aliases: dict[str, tuple[str, ...]]
    ) -> None:
        self.inputs: list[GraphValue] = []
        self.nodes: list[Node] = []
        self.stored: dict[GraphValue, StoredKeys] = {}
        self.unmapped: list[UnmappedOperator] = []
        self._sizes = SizeTranslator()
        # The translated result of each FX node: a graph value, a number, a sympy expression, or a list of those.
        self._results: dict[fx.Node, Any] = {}
        # The FX nodes that depend only on constants, with their real results. None means "not computed yet".
        self._constants: dict[fx.Node, Any] = {}
        self._translate_placeholders(program, axes, aliases)
        returned = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
        output_nodes = [node for output_spec, node in returned if output_spec.kind is OutputKind.USER_OUTPUT]
        self._regions = regions.assign_regions(program.graph, output_nodes)
        self._live = {node for members in self._regions.values() for node in members}
        self._region: regions.RegionPath = ()
        self._translate_region()
        self.outputs = [self._results[node] for node in output_nodes]

    def _translate_placeholders(
        self, program: ExportedProgram, axes: dict[sympy.Expr, str], aliases: dict[str, tuple[str, ...]]
    ) -> None:
        """Sorts the graph's placeholders into inputs, stored tensors and constants. Tied tensors share one value."""
        placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        value_by_keys: dict[tuple[str, ...], GraphValue] = {}
        for input_spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
            value = _translate_example(node.meta.get("val"))
            key = str(input_spec.target).removeprefix(_MODEL_PREFIX)
            if input_spec.kind is InputKind.USER_INPUT:
                self.inputs.append(value)
                self._sizes.record_tensor(value)
                for axis, length in enumerate(value.shape):
                    if length in axes:
                        self._sizes.record_named_axis(value, axis, axes[length])
            elif key in aliases:
                value = value_by_keys.setdefault(aliases[key], value)
                self.stored.setdefault(value, StoredKeys(aliases[key], input_spec.kind is InputKind.PARAMETER))
            elif node.users and input_spec.kind not in (InputKind.TOKEN, InputKind.CUSTOM_OBJ):  # Those are no tensors.
                self._constants[node] = {**program.state_dict, **program.constants}[input_spec.target]
                self._add_constant(node, value, self._constants[node])
            self._results[node] = value

    def _translate_region(self) -> None:
        """Translates the FX nodes of the current region, and records the sizes that their results make readable."""
        for node in self._regions[self._region]:
            result = self._translate_node(node)
            self._results[node] = result
            defined = result
            if isinstance(result, list) and operator_name(node) != regions.ENTER and self.nodes:
                defined = self.nodes[-1].outputs  # A node does not define the results after the last one that is read.
            for value in leaves(defined, GraphValue):
                self._sizes.record_tensor(value)

    def _translate_argument(self, node: fx.Node) -> object:
        """Returns what stands for an FX node in an argument. For a number, that is its symbolic expression."""
        return self._results[node] if node in self._results else _translate_example(node.meta.get("val"))

    def _translate_node(self, node: fx.Node) -> object:
        """Adds the nodes that one FX node needs, if any, and returns what stands for its result."""
        name = operator_name(node)
        result = _translate_example(node.meta.get("val"))
        if all(source in self._constants for source in node.all_input_nodes) and _can_be_precomputed(node):
            self._constants[node] = None
        if node.target is operator.getitem:
            return self._results[node.args[0]][node.args[1]]
        if name == regions.ENTER:  # Its results are the inputs of a loop's body.
            return result
        if name in (regions.MERGE, regions.LEAVE):
            self._add_control_flow(node, result)
            return result
        if name == "transplant::renamed":  # It gives the same tensor, with shorter expressions for its sizes.
            return self._results[node.args[0]]
        if regions.is_whole_copy(node):
            return self._results[node.args[1]]
        if name == "aten::scalar_tensor":
            source = self._sizes.find_item_source(fx.map_arg(node.args[0], self._translate_argument), result)
            if source is not None:
                return source
        if not any(leaves(result, GraphValue)):  # A number needs no node, because its readers compute it.
            if name in ("aten::item", "aten::_local_scalar_dense") and isinstance(result, sympy.Basic):
                self._sizes.record_item(result, self._results[node.args[0]])
            return result
        return self._translate_operator(node, result)

    def _translate_operator(self, node: fx.Node, result: GraphValue | list[GraphValue]) -> object:
        """Translates an operator that gives tensors, and returns what stands for its result.

        If no mapping takes the call, an operator on constants is computed now, and any other is added to `unmapped`.
        """
        reason = ""
        try:
            translated = self._add_mapping_call(node, result)
            if translated is not None:
                return translated
        except UnsupportedError as problem:
            reason = str(problem)
        if node in self._constants:
            for value, tensor in zip(as_list(result), as_list(self._compute_constant(node)), strict=True):
                self._add_constant(node, value, tensor)
        else:
            scopes = _scopes_of(node)
            module = scopes[-1].path if scopes else ""
            name = operator_name(node).replace("::", ".")
            self.unmapped.append(UnmappedOperator(name, node.target, module, locations.of_node(node), reason))
        return result

    def _add_mapping_call(
        self, node: fx.Node, result: GraphValue | list[GraphValue]
    ) -> GraphValue | list[GraphValue] | None:
        """Adds the node that calls the mapping of an operator or of a leaf module.

        Returns:
            `result`, or an existing value if the operator computes nothing. None if no mapping applies.

        Raises:
            UnsupportedError: The mapping cannot take the call's arguments.
        """
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._translate_argument)
        used = {user.args[1] for user in node.users if user.target is operator.getitem and user in self._live}
        # If no result is read, the operator is needed for a data-dependent size, which its first result gives.
        outputs = as_list(result)[: max(used, default=0) + 1]
        name = operator_name(node)
        if name == LEAF_CALL_OPERATOR:
            self._add_leaf_module(node, args, outputs)
            return result
        schema = schema_of(node.target)
        if not schema:
            return None
        if name == "transplant::dropout":  # It has protected an eval-mode dropout, and holds that one's name.
            input, rate, name = args
            schema = schema_of(torch.ops.aten.dropout.default)
            args = (input, rate, False)
        args = map_leaves(args, complex, lambda number: self._add_complex_number(node, number, outputs[0]))
        matched = match_mapping(OperatorCall(name, schema, args, kwargs, as_list(result)[0], used))
        if matched is None:
            return None
        if isinstance(matched, GraphValue):
            return [matched] if isinstance(result, list) else matched
        dtype = matched.arguments.get("dtype")
        if dtype is not None and dtype not in DTYPES:
            raise UnsupportedError(f"the dtype {dtype} has no counterpart in the converted model")
        self._add_node(node, matched.type, matched.arguments, outputs)
        return result

    def _add_leaf_module(self, node: fx.Node, args: Sequence[Any], outputs: list[GraphValue]) -> None:
        """Adds the node for a module that was traced as one opaque operator, and names it after the module."""
        tensors, call_id = args
        call = leaf_modules.CALLS[call_id]
        added = self._add_node(node, call.alias.name, leaf_modules.layer_arguments(call, tensors), outputs)
        added.keys = [f"{call.path}.{key}".lstrip(".") for key in call.module_copy.state_dict()]
        added.name = call.path

    def _add_node(self, origin: fx.Node, layer_type: str, arguments: Arguments, outputs: list[GraphValue]) -> Node:
        """Appends a node with the module scopes and source line of `origin`. Symbolic sizes become size expressions."""
        alias = registry.find(layer_type)
        own_input = None
        if alias.mapping.tensor_parameters:
            own_input = next(leaves(arguments.get(alias.mapping.tensor_parameters[0]), GraphValue), None)
        if layer_type == "reshape":
            arguments = {**arguments, "shape": _with_inferred_length(arguments["shape"])}
        arguments = map_leaves(arguments, sympy.Basic, lambda size: self._sizes.translate(size, own_input))
        node = Node(alias, arguments, outputs, _scopes_of(origin), locations.of_node(origin, with_code=False))
        self.nodes.append(node)
        return node

    def _add_constant(self, node: fx.Node, value: GraphValue, tensor: torch.Tensor) -> None:
        """Adds the nodes that define `value` as this tensor. A `tensor` node cannot be empty or complex."""
        origin = next(iter(node.users)) if node.op == "placeholder" else node  # A placeholder has no source line.
        if not tensor.numel():
            self._add_node(origin, "zeros", {"size": value.shape, "dtype": value.dtype}, [value])
        elif tensor.is_complex():
            real, imag = (GraphValue(torch_forms.dtype_name(tensor.real.dtype), value.shape) for _ in range(2))
            self._add_constant(node, real, tensor.real)
            self._add_constant(node, imag, tensor.imag)
            self._add_node(origin, "complex", {"real": real, "imag": imag}, [value])
        else:
            self._add_node(origin, "tensor", {"data": torch_forms.to_numpy(tensor), "dtype": value.dtype}, [value])

    def _add_complex_number(self, reader: fx.Node, number: complex, result: GraphValue) -> GraphValue:
        """Adds a scalar tensor for a complex number such as `1j`, which a spec cannot write as an argument."""
        value = GraphValue("complex128" if result.dtype == "complex128" else "complex64", [])
        self._add_constant(reader, value, torch.tensor(number, dtype=getattr(torch, value.dtype)))
        return value

    def _add_control_flow(self, closer: fx.Node, outputs: list[GraphValue]) -> None:
        """Adds the `If` node for a `merge` marker, or the `While` node for a `leave` marker, with its bodies."""
        condition = closer.args[0]
        arguments: Arguments = {"condition": self._results[condition]}
        if operator_name(closer) == regions.MERGE:
            _, _, then_results, else_results, *_ = closer.args
            alias = IF
            bodies = [
                self._translate_body(regions.BodyId(closer, 0), [], then_results, "then"),
                self._translate_body(regions.BodyId(closer, 1), [], else_results, "else"),
            ]
        else:
            _, initial_values, body_inputs, body_outputs, *_ = closer.args
            arguments["carried"] = [self._results[value] for value in initial_values]
            alias = WHILE
            bodies = [self._translate_body(regions.BodyId(closer, 0), body_inputs, body_outputs, "body")]
        # The guard evaluator has noted the line of the `if` or `while` statement under the first marker's id.
        first_marker = closer.args[-1][0]
        where = condition.meta["val"].fake_mode.shape_env.guard_evaluator.segments[first_marker].where
        self.nodes.append(Node(alias, arguments, outputs, _scopes_of(closer), where, bodies=bodies))

    def _translate_body(self, body: regions.BodyId, inputs: list[fx.Node], outputs: list[fx.Node], name: str) -> Graph:
        """Translates one body, which lies directly inside the current region, into a graph of its own."""
        outer_nodes, outer_region = self.nodes, self._region
        body_nodes: list[Node] = []
        self.nodes, self._region = body_nodes, (*outer_region, body)
        with self._sizes.nested_scope():
            self._translate_region()
        self.nodes, self._region = outer_nodes, outer_region
        return make_body(
            map(self._results.__getitem__, inputs), body_nodes, map(self._results.__getitem__, outputs), name
        )

    def _compute_constant(self, node: fx.Node) -> torch.Tensor:
        """Computes, in PyTorch, the result of a node that depends only on constants. Each node is computed once."""
        if self._constants[node] is None:
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._compute_constant)
            args = map_leaves(args, torch.Tensor, torch.clone)  # The operator may write in place.
            with torch.no_grad():
                self._constants[node] = node.target(*args, **kwargs)
        return self._constants[node]


def _with_inferred_length(shape: list[int | sympy.Expr]) -> list[int | sympy.Expr]:
    """Replaces the only dynamic length of a reshape's shape by -1, so that it needs no size expression.

    A shape with a 0 stays as it is, because the length cannot be inferred for an empty tensor.
    """
    if sum(isinstance(length, sympy.Basic) for length in shape) != 1 or 0 in shape:
        return shape
    return [-1 if isinstance(length, sympy.Basic) else length for length in shape]


def _can_be_precomputed(node: fx.Node) -> bool:
    """Whether the node may run ahead of time on constant inputs: it is neither random nor one of our own."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return not is_random and getattr(node.target, "namespace", None) != "transplant"


def _translate_example(example: object) -> Any:
    """Converts export's example of a result: each tensor to a new graph value, and each symbolic number to sympy."""

    def new_value(tensor: torch.Tensor) -> GraphValue:
        shape = map_leaves(list(tensor.shape), SYMBOLIC, _translate_number)
        return GraphValue(torch_forms.dtype_name(tensor.dtype), shape)

    return map_leaves(map_leaves(example, SYMBOLIC, _translate_number), torch.Tensor, new_value)


def _translate_number(number: torch.SymInt) -> float | sympy.Expr:
    """Returns the sympy expression of a symbolic int, float or bool, or a Python number if it is constant."""
    expression = number.node.expr
    if expression in (sympy.true, sympy.false):
        return bool(expression)
    if expression.is_Integer:
        return int(expression)
    if expression.is_number and not expression.is_Boolean:
        return float(expression)
    return expression


def _scopes_of(node: fx.Node) -> tuple[Scope, ...]:
    """Returns the calls of the model's submodules that contain an FX node, outermost first."""
    module_stack: Mapping[str, tuple[str, object]] = node.meta.get("nn_module_stack") or {}
    return tuple(
        Scope(path.removeprefix(_MODEL_PREFIX), str(module_class).rsplit(".", 1)[-1], call)
        for call, (path, module_class) in module_stack.items()
        if path.startswith(_MODEL_PREFIX)
    )
