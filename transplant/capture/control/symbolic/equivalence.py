"""Proves that one side of a branch also computes the other side's result, so that the model needs no branch.

    if pad > 0:                    ->     x = F.pad(x, (0, pad))
        x = F.pad(x, (0, pad))

The *general* side is the one that is kept. The proof compares the two traced graphs under the path condition of the
*special* side, where operators such as a padding by zero do nothing. No step depends on what a tensor holds.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from transplant._support.torch_private import name_of, node_of, outside_export, schema_of
from transplant.capture.control.symbolic.guards import expression_of
from transplant.capture.control.symbolic.numbers import NUMBERS, SYMBOLIC, dtype_of


def _operators(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


# These give back their input's numbers whenever the result has the input's shape and dtype.
_IDENTITY_AT_THE_SAME_SHAPE = _operators("""
    narrow view reshape flatten unflatten expand repeat contiguous clone alias to type_as
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
""")
_RESIZES = _operators("""
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d upsample_linear1d
    upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
""")
_PADDINGS = _operators("pad constant_pad_nd roll")
_NEUTRAL_OPERANDS = {"aten::add": 0, "aten::sub": 0, "aten::mul": 1, "aten::div": 1}
# These only move numbers, so running them once on distinct numbers shows what they do to all.
_MOVEMENTS = _operators("slice narrow select view reshape flatten unflatten permute transpose unsqueeze squeeze cat")
_ATTENTION = "aten::scaled_dot_product_attention"
_MAX_MOVED_NUMBERS = 2**24


class _NotOnlyMovements(Exception):
    """A tensor is computed by other operators than those that only move numbers, or has a size that is not fixed."""


class Equivalence:
    """Compares values of the two sides of one branch.

    Args:
        inner: The nodes that were traced inside the two sides.
        simplify: Simplifies an expression under the special side's path condition.
    """

    def __init__(self, inner: set[fx.Node], simplify: Callable[[sympy.Basic], sympy.Basic]) -> None:
        self.inner, self.simplify = inner, functools.cache(simplify)
        self.same_nodes = functools.cache(self._same_nodes)
        self.has_writes = any(getattr(schema_of(node.target), "is_mutable", False) for node in inner)

    def holds(self, general: object, special: object) -> bool:
        """Whether two tensors, or two numbers, are equal wherever the special side is taken."""
        if isinstance(general, Tensor) and isinstance(special, Tensor):
            nodes = node_of(general), node_of(special)
            return not self.has_writes and None not in nodes and self.same_nodes(*nodes)
        return self._same(general, special)

    def _same(self, one: Any, other: Any) -> bool:
        one, other = _number_or_itself(one), _number_or_itself(other)
        if isinstance(one, fx.Node) and isinstance(other, fx.Node):
            return self.same_nodes(one, other)
        if isinstance(one, NUMBERS) and isinstance(other, NUMBERS):
            return dtype_of(one) == dtype_of(other) and self._equal(one, other)
        if isinstance(one, list | tuple) and isinstance(other, list | tuple):
            return len(one) == len(other) and all(map(self._same, one, other))
        return type(one) is type(other) and bool(one == other)

    def _equal(self, one: object, other: object) -> bool:
        left, right = (self.simplify(expression_of(_number_or_itself(number))) for number in (one, other))
        if left == right:
            return True
        are_whole = getattr(left, "is_integer", False) and getattr(right, "is_integer", False)
        return bool(are_whole) and self.simplify(sympy.Eq(left, right)) is sympy.true

    def _same_shape(self, one: fx.Node, other: fx.Node) -> bool:
        first, second = one.meta.get("val"), other.meta.get("val")
        if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
            return not isinstance(first, Tensor) and not isinstance(second, Tensor)
        return first.dtype == second.dtype and self._same(list(first.shape), list(second.shape))

    def _same_nodes(self, one: fx.Node, other: fx.Node) -> bool:
        one, other = self._past_identities(one), self._past_identities(other)
        if one is other:
            return True
        return self._same_shape(one, other) and (self._same_calls(one, other) or self._same_movements(one, other))

    def _same_calls(self, one: fx.Node, other: fx.Node) -> bool:
        if one.target != other.target or not {one, other} <= self.inner:
            return False
        if one.target is operator.getitem:
            return self._same(one.args, other.args)
        if not name_of(one.target).startswith("aten::") or is_random(one) or is_random(other):
            return False
        first, second = _arguments(one), _arguments(other)
        if name_of(one.target) == _ATTENTION and self._equal(first["key"].meta["val"].shape[-2], 1):
            del first["is_causal"], second["is_causal"]  # A causal mask hides nothing of a single key.
        return all(self._same(first[name], second[name]) for name in first)

    def _past_identities(self, node: fx.Node) -> fx.Node:
        while node in self.inner and (source := self._unchanged_input(node)) is not None:
            node = source
        return node

    def _unchanged_input(self, node: fx.Node) -> fx.Node | None:
        """The input that the node merely passes on under the path condition, if there is one."""
        name = name_of(node.target)
        if name == "aten::cat":
            # A part that is as long as the result leaves no room for the others.
            whole = next((part for part in node.args[0] if self._same_shape(part, node)), None)
            return whole if all(part is whole or self._has_its_traced_shape(part) for part in node.args[0]) else None
        source = node.args[0] if node.args else None
        if not isinstance(source, fx.Node) or not name or not self._same_shape(source, node):
            return None
        if name == "aten::slice":
            is_identity = self._takes_everything(node)
        elif name in _RESIZES:
            is_identity = _arguments(node).get("output_size") is not None
        elif name in _PADDINGS:
            is_identity = all(self._equal(width, 0) for width in node.args[1])
        elif name in _NEUTRAL_OPERANDS and len(node.args) == 2 and not node.kwargs:
            operand = _number_or_itself(node.args[1])
            is_identity = isinstance(operand, NUMBERS) and self._equal(operand, _NEUTRAL_OPERANDS[name])
        else:
            is_identity = name in _IDENTITY_AT_THE_SAME_SHAPE or name == "transplant::renamed"
        return source if is_identity else None

    def _takes_everything(self, node: fx.Node) -> bool:
        """The traced shape does not tell: `x[:-pad]` was traced for a positive `pad`, and `x[:-0]` is empty."""
        given = _arguments(node)
        start, end = (_number_or_itself(given[name]) for name in ("start", "end"))
        length = expression_of(given["self"].meta["val"].shape[given["dim"]])
        reaches_the_end = (
            end is None or self._equal(end, length) or self.simplify(expression_of(end) >= length) is sympy.true
        )
        return (start is None or self._equal(start, 0)) and self._equal(given["step"], 1) and reaches_the_end

    def _has_its_traced_shape(self, node: fx.Node) -> bool:
        """Whether no slice inside the branch leads to the node. Only their lengths change with the path condition."""
        if node not in self.inner:
            return True
        return name_of(node.target) != "aten::slice" and all(map(self._has_its_traced_shape, _shape_sources(node)))

    def _same_movements(self, one: fx.Node, other: fx.Node) -> bool:
        """Numbers the elements of the tensors from before the branch, and compares where they end up on each side."""
        numbered: dict[fx.Node, Tensor] = {}

        def run(node: fx.Node) -> object:
            if isinstance(node.meta.get("val"), SYMBOLIC):
                return self._fixed(node.meta["val"])
            node = self._past_identities(node)
            if node in self.inner and name_of(node.target) in _MOVEMENTS:
                args, kwargs = fx.map_arg((node.args, node.kwargs), run)
                is_view = name_of(node.target) == "aten::view"
                return (torch.reshape if is_view else node.target)(*args, **kwargs)
            if node in self.inner or not isinstance(node.meta.get("val"), Tensor):
                raise _NotOnlyMovements
            if node not in numbered:
                shape, first = list(map(self._fixed, node.meta["val"].shape)), _MAX_MOVED_NUMBERS * len(numbered)
                if math.prod(shape) > _MAX_MOVED_NUMBERS:
                    raise _NotOnlyMovements
                numbered[node] = torch.arange(first, first + math.prod(shape)).reshape(shape)
            return numbered[node]

        try:
            with outside_export():
                return bool(torch.equal(run(one), run(other)))
        except (_NotOnlyMovements, RuntimeError, IndexError):
            return False

    def _fixed(self, number: object) -> int:
        value = self.simplify(expression_of(number))
        if not value.is_Integer:
            raise _NotOnlyMovements
        return int(value)


def is_random(node: fx.Node) -> bool:
    """Dropout and attention are tagged as random, but draw nothing in eval mode."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = _arguments(node)
    return all(given.get(name, True) for name in ("train", "training", "dropout_p"))


def _shape_sources(node: fx.Node) -> list[fx.Node]:
    takes_only_a_dtype = name_of(node.target).startswith("aten::new_")
    return [] if takes_only_a_dtype else node.all_input_nodes


def _number_or_itself(argument: object) -> object:
    is_number = isinstance(argument, fx.Node) and isinstance(argument.meta.get("val"), NUMBERS)
    return argument.meta["val"] if is_number else argument  # type: ignore[attr-defined]


def _arguments(node: fx.Node) -> dict[str, Any]:
    parameters = schema_of(node.target).arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
