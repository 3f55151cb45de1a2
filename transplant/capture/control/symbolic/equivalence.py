"""Proves that one arm of a branch also computes the other arm's result, so that the model needs no branch.

    if pad > 0:                    ->     x = F.pad(x, (0, pad))
        x = F.pad(x, (0, pad))

The *general* arm is the one that is kept, and the *special* arm is dropped. The proof compares the two traced graphs
under the path condition of the special arm, where operators such as a padding by zero do nothing. Two nodes are equal
if, after skipping such identities, they are the same node, call the same operator on equal arguments, or move the same
elements to the same positions. No step depends on what a tensor holds.

`fork_merge` tries this before it emits a branch. A proof that fails only costs that branch.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from transplant._support.torch_private import get_proxy_mode, is_fake, name_of, node_of, outside_export, schema_of
from transplant._support.trees import leaves
from transplant.capture.control.symbolic.numbers import NUMBERS, SYMBOLIC, dtype_of, expression_of
from transplant.capture.trace.custom_ops import REAL_FUNCTIONS


def _aten_names(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


# These give back their input's numbers whenever the result has the input's shape and dtype.
_IDENTITY_AT_THE_SAME_SHAPE = _aten_names("""
    narrow view reshape flatten unflatten expand repeat contiguous clone alias to type_as
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
""")
_RESIZES = _aten_names("""
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d upsample_linear1d
    upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
""")
# These do nothing if their second argument, a list of widths or shifts, holds only zeros.
_PADDINGS = _aten_names("pad constant_pad_nd roll")
_NEUTRAL_OPERANDS = {"aten::add": 0, "aten::sub": 0, "aten::mul": 1, "aten::div": 1}
# These only move numbers, so running them once on distinct numbers shows what they do to all.
_MOVEMENTS = _aten_names("slice narrow select view reshape flatten unflatten permute transpose unsqueeze squeeze cat")
# These take nothing but the dtype from the argument of this name.
_DTYPE_ONLY_ARGUMENTS = {"aten::type_as": "other"} | dict.fromkeys(_aten_names("new_zeros new_ones new_full"), "self")
_ATTENTION = "aten::scaled_dot_product_attention"
_MAX_MOVED_ELEMENTS = 2**24


class _NotOnlyMovements(Exception):
    """A tensor is computed by other operators than those that only move numbers, or has a size that is not fixed."""


class _NotConstant(Exception):
    """A tensor depends on an input, on a weight, or on a size that the path condition does not fix."""


class EquivalenceProver:
    """Compares values of the general arm of one branch with those of its special arm.

    Each predicate of this class returns True only for what it has proved, under the special arm's path condition.

    Args:
        arm_nodes: The graph nodes that were traced inside the two arms. Older ones may be added, if no write in place
            has changed their results. Any other node is equal only to itself.
        simplify: Simplifies an expression under the special arm's path condition.
    """

    def __init__(self, arm_nodes: set[fx.Node], simplify: Callable[[sympy.Basic], sympy.Basic]) -> None:
        self._arm_nodes = arm_nodes
        self._simplify = functools.cache(simplify)
        self._are_equal_nodes = functools.cache(self._compare_nodes)
        # After a write in place, a node's operator and arguments no longer tell its value.
        self._has_writes = any(getattr(schema_of(node.target), "is_mutable", False) for node in arm_nodes)

    def are_equal(self, general: object, special: object) -> bool:
        """Return whether two tensors, or two numbers, are equal for all inputs that take the special arm."""
        if isinstance(general, Tensor) and isinstance(special, Tensor):
            if not is_fake(special):
                return not self._has_writes and self._computes(node_of(general), special)
            nodes = node_of(general), node_of(special)
            return not self._has_writes and None not in nodes and self._are_equal_nodes(*nodes)
        return self._are_equal_arguments(general, special)

    def _are_equal_arguments(self, one: object, other: object) -> bool:
        """Compare two arguments of operators: nodes, numbers, lists of those, or constants such as a dtype."""
        one = _unwrap_number(one)
        other = _unwrap_number(other)
        if isinstance(one, fx.Node) and isinstance(other, fx.Node):
            return self._are_equal_nodes(one, other)
        if isinstance(one, NUMBERS) and isinstance(other, NUMBERS):
            return dtype_of(one) == dtype_of(other) and self._are_equal_numbers(one, other)
        if isinstance(one, list | tuple) and isinstance(other, list | tuple):
            return len(one) == len(other) and all(map(self._are_equal_arguments, one, other))
        return type(one) is type(other) and bool(one == other)

    def _are_equal_numbers(self, one: object, other: object) -> bool:
        """Compare two numbers by value. Each may be plain, symbolic, a sympy expression, or the node of a number."""
        left = self._simplify(expression_of(_unwrap_number(one)))
        right = self._simplify(expression_of(_unwrap_number(other)))
        if left == right:
            return True
        are_integers = getattr(left, "is_integer", False) and getattr(right, "is_integer", False)
        return bool(are_integers) and self._simplify(sympy.Eq(left, right)) is sympy.true

    def _have_equal_types(self, one: fx.Node, other: fx.Node) -> bool:
        """Return whether two nodes give tensors of the same dtype and shape, or neither gives a tensor."""
        first = one.meta.get("val")
        second = other.meta.get("val")
        if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
            return not isinstance(first, Tensor) and not isinstance(second, Tensor)
        return first.dtype == second.dtype and self._are_equal_arguments(list(first.shape), list(second.shape))

    def _compare_nodes(self, one: fx.Node, other: fx.Node) -> bool:
        """Return whether two nodes compute the same value. `_are_equal_nodes` caches this."""
        one = self._skip_identities(one)
        other = self._skip_identities(other)
        if one is other:
            return True
        if not self._have_equal_types(one, other):
            return False
        if other.op == "get_attr":
            return self._computes(one, _stored_constant(other))
        return self._are_equal_calls(one, other) or self._are_equal_movements(one, other)

    def _are_equal_calls(self, one: fx.Node, other: fx.Node) -> bool:
        """Return whether two nodes inside the arms call the same deterministic operator on equal arguments."""
        if one.target != other.target or not {one, other} <= self._arm_nodes:
            return False
        if one.target is operator.getitem:
            return self._are_equal_arguments(one.args, other.args)
        if not _is_deterministic(one) or not _is_deterministic(other):
            return False
        first = _arguments_by_name(one)
        second = _arguments_by_name(other)
        if name_of(one.target) == _ATTENTION and self._are_equal_numbers(first["key"].meta["val"].shape[-2], 1):
            del first["is_causal"], second["is_causal"]  # A causal mask hides nothing of a single key.
        names = first.keys() - {_DTYPE_ONLY_ARGUMENTS.get(name_of(one.target))}  # The results' dtypes are equal.
        return all(self._are_equal_arguments(first[name], second[name]) for name in sorted(names))

    def _skip_identities(self, node: fx.Node) -> fx.Node:
        """Go back from a node, past the operators inside the arms that do nothing under the path condition."""
        while node in self._arm_nodes:
            source = self._identity_input(node)
            if source is None:
                break
            node = source
        return node

    def _identity_input(self, node: fx.Node) -> fx.Node | None:
        """Return the input that the node passes on unchanged under the path condition, or None if there is none."""
        name = name_of(node.target)
        if name == "aten::cat":
            # A part that is as long as the result leaves no room for the others.
            parts = node.args[0]
            whole = next((part for part in parts if self._have_equal_types(part, node)), None)
            return whole if all(part is whole or self._has_reliable_shape(part) for part in parts) else None
        source = node.args[0] if node.args else None
        if not isinstance(source, fx.Node) or not name or not self._have_equal_types(source, node):
            return None
        if name == "aten::slice":
            is_identity = self._is_full_slice(node)
        elif name in _RESIZES:  # A scale factor can move the sampling positions even where the size stays.
            is_identity = _arguments_by_name(node).get("output_size") is not None
        elif name in _PADDINGS:
            is_identity = all(self._are_equal_numbers(width, 0) for width in node.args[1])
        elif name in _NEUTRAL_OPERANDS and len(node.args) == 2 and not node.kwargs:
            operand = _unwrap_number(node.args[1])
            is_identity = isinstance(operand, NUMBERS) and self._are_equal_numbers(operand, _NEUTRAL_OPERANDS[name])
        else:
            is_identity = name in _IDENTITY_AT_THE_SAME_SHAPE or name == "transplant::renamed"
        return source if is_identity else None

    def _is_full_slice(self, node: fx.Node) -> bool:
        """Return whether a slice takes its whole axis, going by its bounds.

        Its traced shape does not tell. `x[:-pad]` was traced for a positive `pad` and has the length `n - pad`, but
        `x[:-0]` is empty.
        """
        arguments = _arguments_by_name(node)
        start = _unwrap_number(arguments["start"])
        end = _unwrap_number(arguments["end"])
        length = expression_of(arguments["self"].meta["val"].shape[arguments["dim"]])
        starts_at_zero = start is None or self._are_equal_numbers(start, 0)
        reaches_the_end = (
            end is None
            or self._are_equal_numbers(end, length)
            or self._simplify(expression_of(end) >= length) is sympy.true
        )
        return starts_at_zero and reaches_the_end and self._are_equal_numbers(arguments["step"], 1)

    def _has_reliable_shape(self, node: fx.Node) -> bool:
        """Return whether the shape that was traced in one arm also holds under the other arm's path condition.

        Only the expression for the length of a slice changes with the path condition. So the shape is reliable if no
        slice inside the arms leads to the node.
        """
        if node not in self._arm_nodes:
            return True
        name = name_of(node.target)
        if name.startswith("aten::new_"):  # `x.new_zeros(shape)` takes only the dtype from `x`.
            return True
        return name != "aten::slice" and all(map(self._has_reliable_shape, node.all_input_nodes))

    def _are_equal_movements(self, one: fx.Node, other: fx.Node) -> bool:
        """Return whether two chains of views and concatenations put the same elements in the same positions.

        Each element of the tensors from before the branch gets a distinct number. Both chains then run on those real
        tensors, and their results are compared. All sizes must be constants under the path condition.
        """
        numbered_inputs: dict[fx.Node, Tensor] = {}

        def run(node: fx.Node) -> object:
            if isinstance(node.meta.get("val"), SYMBOLIC):
                return self._constant_size(node.meta["val"])
            node = self._skip_identities(node)
            if node in self._arm_nodes and name_of(node.target) in _MOVEMENTS:
                args, kwargs = fx.map_arg((node.args, node.kwargs), run)
                # A skipped `contiguous` may leave strides that `view` rejects.
                function = torch.reshape if name_of(node.target) == "aten::view" else node.target
                return function(*args, **kwargs)
            if node in self._arm_nodes or not isinstance(node.meta.get("val"), Tensor):
                raise _NotOnlyMovements
            if node not in numbered_inputs:
                shape = list(map(self._constant_size, node.meta["val"].shape))
                if math.prod(shape) > _MAX_MOVED_ELEMENTS:
                    raise _NotOnlyMovements
                first_number = _MAX_MOVED_ELEMENTS * len(numbered_inputs)
                numbered_inputs[node] = torch.arange(first_number, first_number + math.prod(shape)).reshape(shape)
            return numbered_inputs[node]

        try:
            with outside_export():
                return bool(torch.equal(run(one), run(other)))
        except (_NotOnlyMovements, RuntimeError, IndexError):
            return False

    def _computes(self, result: fx.Node | None, constant: Tensor) -> bool:
        """Return whether a node gives exactly this real tensor, such as a table that an earlier call has cached.

        The node's operators are run. That is a proof, since they may read only sizes that the path condition fixes.
        """

        @functools.cache
        def run(node: fx.Node) -> object:
            if isinstance(node.meta.get("val"), SYMBOLIC):
                number = self._simplify(expression_of(node.meta["val"]))
                if not number.is_number:
                    raise _NotConstant
                return int(number) if isinstance(node.meta["val"], torch.SymInt) else float(number)
            if node not in self._arm_nodes or not (node.target is operator.getitem or _is_deterministic(node)):
                raise _NotConstant
            dtype_only = _DTYPE_ONLY_ARGUMENTS.get(name_of(node.target))
            templates = {}
            if dtype_only:
                template = _arguments_by_name(node)[dtype_only]
                templates[template] = torch.zeros([], dtype=template.meta["val"].dtype)
            operands = {source: run(source) for source in node.all_input_nodes if source not in templates}
            args, kwargs = fx.map_arg((node.args, node.kwargs), (operands | templates).__getitem__)
            return node.target(*args, **kwargs)

        try:
            with outside_export():
                value = None if result is None else run(result)
                return isinstance(value, Tensor) and value.dtype == constant.dtype and torch.equal(value, constant)
        except (_NotConstant, RuntimeError, IndexError):
            return False

    def _constant_size(self, size: object) -> int:
        """Return the one value that a size has under the path condition, or raise `_NotOnlyMovements`."""
        value = self._simplify(expression_of(size))
        if not value.is_Integer:
            raise _NotOnlyMovements
        return int(value)


def _is_deterministic(node: fx.Node) -> bool:
    """Return whether a node's result depends on its arguments alone. That of a marker or a leaf module does not."""
    if getattr(node.target, "overloadpacket", None) in REAL_FUNCTIONS:
        return True
    return name_of(node.target).startswith("aten::") and not is_random(node)


def _stored_constant(node: fx.Node) -> Tensor:
    """Return the real tensor that a `get_attr` node of the running trace stands for."""
    return operator.attrgetter(node.target)(get_proxy_mode().tracer.root)


def nodes_computing(tensors: Iterable[Tensor]) -> set[fx.Node]:
    """Return the operators from whose results the values of these tensors are computed, with the tensors' own."""
    found: set[fx.Node] = set()
    pending = [node_of(tensor) for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is None or node in found or node.op != "call_function" or isinstance(node.meta.get("val"), NUMBERS):
            continue
        found.add(node)
        sources = node.all_input_nodes
        dtype_only = _DTYPE_ONLY_ARGUMENTS.get(name_of(node.target))
        if dtype_only:
            sources = list(leaves(_arguments_by_name(node) | {dtype_only: None}, fx.Node))
        pending += sources
    return found


def is_random(node: fx.Node) -> bool:
    """Return whether a node draws random numbers.

    PyTorch tags dropout and attention as random, but they draw nothing in eval mode or with a rate of zero.
    """
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = _arguments_by_name(node)
    return all(arguments.get(name, True) for name in ("train", "training", "dropout_p"))


def _unwrap_number(argument: object) -> object:
    """Return the number that a node computes. Any other argument is returned as it is."""
    if isinstance(argument, fx.Node) and isinstance(argument.meta.get("val"), NUMBERS):
        return argument.meta["val"]
    return argument


def _arguments_by_name(node: fx.Node) -> dict[str, Any]:
    """Return all arguments of an operator's call by their names in its schema, with the defaults filled in."""
    parameters = schema_of(node.target).arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
