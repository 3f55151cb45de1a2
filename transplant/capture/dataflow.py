"""Finds what each value of a traced graph depends on, and gives values that are computed alike the same fingerprint.

This is taint tracking and value numbering in one forward pass. It reads the graph while export is still building it, so
it follows writes in place through the memory that they reach.
"""

import operator
from collections.abc import Collection, Iterable
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from transplant._support import torch_private
from transplant._support.torch_private import memory_of, name_of, node_of, schema_of
from transplant._support.trees import as_list, leaves
from transplant.capture import opaque, regions
from transplant.capture.control.equivalence import is_random
from transplant.capture.control.numbers import SYMBOLIC
from transplant.capture.own_operators import define

# Stands for whatever an earlier call has left at `path`. It has the shape and the dtype of `like`.
LEFT_BY_AN_EARLIER_CALL = define(
    "left_earlier",
    lambda like, path: like.clone(),
    lambda like, path: like.new_empty(like.shape),
    default="Tensor like, str path",
)
INPUT, SIZE = "<the inputs' values>", "<the inputs' sizes>"
_ZERO, _CONSTANT = "zero", "constant"
_COPIES = {"aten::clone", "aten::item", "aten::_local_scalar_dense", "aten::scalar_tensor", "aten::detach"}
_COPIES |= {"transplant::renamed", "transplant::require"}
_ONLY_A_SHAPE_OF_THE_OTHERS = ("aten::type_as", "aten::expand_as", "aten::view_as", "aten::reshape_as", "aten::to")
# Where these share memory with their input, they give that very tensor.
_RETURNING_THEIR_INPUT = (
    "aten::to",
    "aten::type_as",
    "aten::contiguous",
    "aten::alias",
    "aten::detach",
    "aten::detach_",
)
_MAKING_ZEROS = ("aten::zeros", "aten::zeros_like", "aten::new_zeros")


class Role(Enum):
    KEPT = "the value is the source itself on some path"
    DATA = "the value is computed from the source"
    CONTROL = "the source chooses the value"


class Taint(NamedTuple):
    source: object  # `INPUT`, `SIZE`, the path of a place in the model, or a loop's carried value
    role: Role


class Provenance(NamedTuple):
    taints: frozenset[Taint] = frozenset()
    fingerprint: object = _CONSTANT

    @property
    def sources(self) -> set[object]:
        return {taint.source for taint in self.taints}

    def taints_as(self, role: Role) -> frozenset[Taint]:
        """The taints of something that is computed from this value, or chosen by it."""
        return frozenset(Taint(source, own if own is Role.CONTROL else role) for source, own in self.taints)


class Dataflow:
    """Analyses the graph that is being traced, as far as it has got.

    Args:
        inputs: The model's input tensors.
        tells_constants_apart: If false, all tensors that no input's values reach have one fingerprint. A table from a
            cache is then like the table that the first call computes.
    """

    def __init__(self, inputs: Collection[Tensor], tells_constants_apart: bool) -> None:
        self.inputs, self.tells_constants_apart = set(map(node_of, inputs)), tells_constants_apart
        self.contents: dict[int, Provenance] = {}  # of each memory, now
        self.views: dict[fx.Node, Provenance] = {}  # how a node looks at its memory, unless it is all of it
        self.several: dict[fx.Node, list[Provenance]] = {}  # of the nodes that give a list
        self.symbols: dict[object, Provenance] = {}
        self.starts: dict[fx.Node, list[Provenance]] = {}  # of the loops
        self.last: fx.Node | None = None

    def of(self, thing: object) -> Provenance:
        """The provenance of a tensor or a number that the model holds now, or of all those in a list or a dict."""
        nodes = list(torch_private.traced_graph().nodes)
        for node in nodes[nodes.index(self.last) + 1 if self.last else 0 :]:
            self._visit(node)
        self.last = nodes[-1]
        return self._of(thing)

    def _of(self, thing: Any) -> Provenance:
        if isinstance(thing, Tensor):
            return self._of(node) if (node := node_of(thing)) else Provenance()
        value = thing.meta.get("val") if isinstance(thing, fx.Node) else thing
        if isinstance(value, SYMBOLIC):
            return self._of_number(value.node.expr)
        if isinstance(thing, fx.Node) and isinstance(value, Tensor):
            contents = self.contents.get(memory_of(value), Provenance())
            return self._computed("view", [contents, self.views[thing]]) if thing in self.views else contents
        if isinstance(value, list | tuple | dict):
            parts = list(map(self._of, value.values() if isinstance(value, dict) else value))
            return Provenance(_union(part.taints for part in parts), tuple(part.fingerprint for part in parts))
        return Provenance(fingerprint=repr(value) if isinstance(value, int | float | str | torch.dtype) else None)

    def _of_number(self, expression: Any) -> Provenance:
        size = frozenset([Taint(SIZE, Role.DATA)])
        parts = {symbol: self.symbols.get(symbol, Provenance(size, str(symbol))) for symbol in expression.free_symbols}
        if expression.is_Symbol:
            return parts[expression]
        renamed = {symbol: type(symbol)(f"v{hash(part.fingerprint)}") for symbol, part in parts.items()}
        taints = _union(part.taints_as(Role.DATA) for part in parts.values())
        return Provenance(taints, _structure(expression, renamed))

    def _computed(self, operation: object, operands: list[Provenance]) -> Provenance:
        taints = _union(operand.taints_as(Role.DATA) for operand in operands)
        return self._made(taints, hash((operation, *(operand.fingerprint for operand in operands))))

    def _made(self, taints: frozenset[Taint], fingerprint: object) -> Provenance:
        is_variable = any(source == INPUT or not isinstance(source, str) for source, _ in taints)
        return Provenance(taints, fingerprint if is_variable or self.tells_constants_apart else _CONSTANT)

    def _visit(self, node: fx.Node) -> None:
        value, name = node.meta.get("val"), name_of(node.target)
        if isinstance(value, SYMBOLIC) and name not in _COPIES:
            return
        first = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
        if name in (regions.MERGE, regions.ENTER, regions.LEAVE):
            visit = {regions.MERGE: self._merge, regions.ENTER: self._enter, regions.LEAVE: self._leave}[name]
            self.several[node] = visit(node)
        elif getattr(schema_of(node.target), "is_mutable", False) and name != "aten::detach_":
            self._write(node)
        elif first and self._is_view(node, first):
            if name in _RETURNING_THEIR_INPUT or "dropout" in name:
                self.views |= {node: self.views[first]} if first in self.views else {}
            else:
                others = [self._of([arg for arg in node.args[1:] if not _is_tensor(arg)]), self._of(node.kwargs)]
                how = [self.views.get(first, Provenance()), *others]
                self.views[node] = Provenance(
                    _union(part.taints for part in how), (name, *(p.fingerprint for p in how))
                )
        elif node.target is operator.getitem:
            self._define(value, self.several[node.args[0]][node.args[1]])
        elif isinstance(value, list | tuple):
            whole = self._result(node)
            self.several[node] = [self._made(whole.taints, (whole.fingerprint, index)) for index in range(len(value))]
        else:
            self._define(value, self._result(node))

    def _is_view(self, node: fx.Node, first: fx.Node) -> bool:
        if node.target is operator.getitem:
            return first in self.views
        own, source = (next(leaves(one.meta.get("val"), Tensor), None) for one in (node, first))
        return own is not None and source is not None and memory_of(own) == memory_of(source)

    def _define(self, value: object, provenance: Provenance) -> None:
        if isinstance(value, Tensor):
            self.contents[memory_of(value)] = provenance
        # A number that depends on an earlier call is no constant, even if the tensor that it comes from counts as one.
        places = tuple(sorted(str(source) for source in provenance.sources - {INPUT, SIZE} if isinstance(source, str)))
        is_constant = provenance.fingerprint == _CONSTANT
        number = provenance._replace(fingerprint=places) if is_constant and places else provenance
        for length in leaves(list(value.shape) if isinstance(value, Tensor) else value, SYMBOLIC):
            for symbol in filter(torch_private.is_from_values, length.node.expr.free_symbols):
                self.symbols.setdefault(symbol, provenance if isinstance(value, Tensor) else number)

    def _result(self, node: fx.Node) -> Provenance:
        name = name_of(node.target)
        if node in self.inputs:
            return Provenance(frozenset([Taint(INPUT, Role.DATA)]), node.name)
        if node.op != "call_function":
            return self._made(frozenset(), node.name if node.op == "placeholder" else torch_private.constant_text(node))
        if name == "transplant::left_earlier":
            return self._made(frozenset([Taint(node.args[1], Role.KEPT)]), node.args[1])
        if name in _COPIES or name == "aten::lift_fresh_copy":
            source = self._of(node.args[0])
            return self._made(*source) if isinstance(node.meta.get("val"), Tensor) else source
        if is_random(node):
            return Provenance(frozenset([Taint(INPUT, Role.DATA)]), name)
        operands = self._operands(node)
        result = self._computed(name.removesuffix("_"), operands)
        if not self.tells_constants_apart:
            return result
        tensors = [operand for operand, arg in zip(operands, node.args, strict=False) if _is_tensor(arg)]
        zeros = [operand for operand in tensors if operand.fingerprint == _ZERO]
        if name in _MAKING_ZEROS or (name == "aten::mul" and zeros == tensors):
            return result._replace(fingerprint=_ZERO)
        if name == "aten::add" and len(tensors) == 2 and zeros and not node.kwargs:
            return tensors[tensors[0] in zeros]
        return result

    def _operands(self, node: fx.Node) -> list[Provenance]:
        name, arguments = name_of(node.target), [*node.args, *node.kwargs.values()]
        if name in ("transplant::whole", "aten::cat"):
            # A layer that gets zeros as its state does what it does without a state, and the check has shown that here.
            parts = [self._of(part) for part in node.args[0]]
            if name == "aten::cat":
                parts = [part for part, arg in zip(parts, node.args[0], strict=True) if not _is_empty(arg)]
                return [*parts, self._of(node.args[1:])]
            layer = Provenance(fingerprint=opaque.CALLS[node.args[1]].path)
            return [layer, *(part for part in parts if part.fingerprint != _ZERO)]
        if name.endswith("_like") or name.startswith("aten::new_"):
            arguments[0] = list(arguments[0].meta["val"].shape)
        elif name in _ONLY_A_SHAPE_OF_THE_OTHERS:
            arguments[1:] = [list(arg.meta["val"].shape) if _is_tensor(arg) else arg for arg in arguments[1:]]
        return list(map(self._of, arguments))

    def _write(self, node: fx.Node) -> None:
        target = node.kwargs.get("out", node.args[0])
        for written in as_list(target):
            if not _is_tensor(written):
                continue
            memory, is_whole = memory_of(written.meta["val"]), written not in self.views
            if is_whole and name_of(node.target) in ("aten::copy_", "aten::fill_", "aten::zero_"):
                self.contents[memory] = self._made(*self._of(node.args[1])) if node.args[1:] else Provenance()
            elif is_whole:
                self.contents[memory] = self._result(node)
            else:
                self.contents[memory] = self._computed(
                    "write", [self.contents.get(memory, Provenance()), self._result(node)]
                )
                self.views[node] = self.views[written]

    def _merge(self, node: fx.Node) -> list[Provenance]:
        condition, merged = self._of(node.args[0]), []
        places = frozenset(source for source in condition.sources if isinstance(source, str)) - {INPUT, SIZE}
        chooser = places if condition.fingerprint == _CONSTANT else condition.fingerprint
        for one, other in zip(map(self._of, node.args[2]), map(self._of, node.args[3]), strict=True):
            if one == other and INPUT in one.sources:
                merged.append(one)
                continue
            is_alike = one.fingerprint == other.fingerprint and INPUT in one.sources
            fingerprint = one.fingerprint if is_alike else hash((chooser, one.fingerprint, other.fingerprint))
            merged.append(self._made(one.taints | other.taints | condition.taints_as(Role.CONTROL), fingerprint))
        return merged

    def _enter(self, node: fx.Node) -> list[Provenance]:
        self.starts[node] = starts = list(map(self._of, node.args[0]))
        return [
            Provenance(frozenset([Taint((node, index), Role.KEPT)]), hash(("carried", start.fingerprint)))
            for index, start in enumerate(starts)
        ]

    def _leave(self, node: fx.Node) -> list[Provenance]:
        """Each result depends on its own start and end, and on those of the carried values that its end reads."""
        condition, _, entered, (again, *ends), *_ = node.args
        loop = entered[0].args[0]
        starts, ends = self.starts[loop], list(map(self._of, ends))
        controls = [self._of(condition), self._of(again)]
        results = []
        for index in range(len(starts)):
            parts, reached = [*controls, starts[index], ends[index]], [index]
            for part in parts:  # The list grows.
                carried = sorted(
                    source[1] for source in part.sources if isinstance(source, tuple) and source[0] is loop
                )
                for other in (other for other in carried if other not in reached):
                    reached.append(other)
                    parts += [starts[other], ends[other]]
            taints = _union(part.taints_as(Role.CONTROL if part in controls else Role.DATA) for part in parts)
            outer = frozenset(t for t in taints if not (isinstance(t.source, tuple) and t.source[0] is loop))
            results.append(self._made(outer, hash(tuple(part.fingerprint for part in parts))))
        return results


def _union(sets: Iterable[frozenset[Taint]]) -> frozenset[Taint]:
    return frozenset[Taint]().union(*sets)


def _structure(expression: Any, names: dict[Any, Any]) -> object:
    if expression.is_Atom:
        return str(names.get(expression, expression))
    operands = [_structure(operand, names) for operand in expression.args]
    is_unordered = expression.is_Add or expression.is_Mul or type(expression).__name__ in ("And", "Or", "Max", "Min")
    return type(expression).__name__, frozenset(operands) if is_unordered else tuple(operands)


def _is_tensor(argument: object) -> bool:
    return isinstance(argument, fx.Node) and isinstance(argument.meta.get("val"), Tensor)


def _is_empty(node: fx.Node) -> bool:
    return any(isinstance(length, int) and length == 0 for length in node.meta["val"].shape)
