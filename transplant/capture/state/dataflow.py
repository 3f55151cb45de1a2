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
from transplant.capture.control.symbolic.equivalence import is_random
from transplant.capture.control.symbolic.numbers import SYMBOLIC
from transplant.capture.lower import regions
from transplant.capture.trace import leaf_modules
from transplant.capture.trace.custom_ops import define

# Stands for whatever an earlier call has left at `path`. It has the shape and the dtype of `like`.
LEFT_BY_AN_EARLIER_CALL = define(
    "left_earlier",
    lambda like, path: like.clone(),
    lambda like, path: like.new_empty(like.shape),
    default="Tensor like, str path",
)
INPUT, SIZE = "<the inputs' values>", "<the inputs' sizes>"
_ZERO = "zero"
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
    """Where a value comes from.

    Attributes:
        fingerprint: It is equal for values that are computed by the same steps.
        outline: The same, but a tensor that no input's values reach counts only by its `roots`. A table from a cache
            then looks like the table that the first call computes.
        roots: The weights and constants that such a tensor is made of.
    """

    taints: frozenset[Taint] = frozenset()
    fingerprint: object = None
    outline: object = None
    roots: frozenset[str] = frozenset()

    @property
    def is_variable(self) -> bool:
        return any(source == INPUT or not isinstance(source, str) for source in self.sources)

    @property
    def places(self) -> frozenset[str]:
        return frozenset(source for source in self.sources if isinstance(source, str)) - {INPUT, SIZE}

    @property
    def sources(self) -> set[object]:
        return {taint.source for taint in self.taints}

    def taints_as(self, role: Role) -> frozenset[Taint]:
        """The taints of something that is computed from this value, or chosen by it."""
        return frozenset(Taint(source, own if own is Role.CONTROL else role) for source, own in self.taints)


class Dataflow:
    """Analyses the graph that is being traced, as far as it has got. `inputs` are the model's input tensors."""

    def __init__(self, inputs: Collection[Tensor]) -> None:
        self.inputs = set(map(node_of, inputs))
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
            return _computed("view", [contents, self.views[thing]]) if thing in self.views else contents
        if isinstance(value, list | tuple | dict):
            return _joined("list", list(map(self._of, value.values() if isinstance(value, dict) else value)))
        return _literal(repr(value) if isinstance(value, int | float | str | torch.dtype) else None)

    def _of_number(self, expression: Any) -> Provenance:
        if expression.is_Symbol:
            size = _literal(str(expression))._replace(taints=frozenset([Taint(SIZE, Role.DATA)]))
            return self.symbols.get(expression, size)
        if expression.is_Atom:
            return _literal(str(expression))
        operands = list(map(self._of_number, expression.args))
        if expression.is_Add or expression.is_Mul or type(expression).__name__ in ("And", "Or", "Max", "Min"):
            operands.sort(key=lambda operand: hash(operand.outline))  # sympy orders them by the symbols' names.
        number = _joined(type(expression).__name__, operands)
        return number._replace(taints=number.taints_as(Role.DATA))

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
                self.views[node] = _joined(name, [self.views.get(first, Provenance()), *others])
        elif node.target is operator.getitem:
            self._define(value, self.several[node.args[0]][node.args[1]])
        elif isinstance(value, list | tuple):
            whole = self._result(node)
            self.several[node] = [_computed(index, [whole]) for index in range(len(value))]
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
        number = provenance if provenance.is_variable else provenance._replace(outline=provenance.places)
        for length in leaves(list(value.shape) if isinstance(value, Tensor) else value, SYMBOLIC):
            for symbol in filter(torch_private.is_from_values, length.node.expr.free_symbols):
                self.symbols.setdefault(symbol, provenance if isinstance(value, Tensor) else number)

    def _result(self, node: fx.Node) -> Provenance:
        name = name_of(node.target)
        if node in self.inputs:
            return _literal(node.name)._replace(taints=frozenset([Taint(INPUT, Role.DATA)]))
        if node.op != "call_function":
            root = node.name if node.op == "placeholder" else torch_private.constant_text(node)
            return _as_tensor(Provenance(fingerprint=root, roots=frozenset([root])))
        if name == "transplant::left_earlier":
            taints = frozenset([Taint(node.args[1], Role.KEPT)])
            return _as_tensor(Provenance(taints, node.args[1], roots=self._of(node.args[0]).roots))
        if name in _COPIES or name == "aten::lift_fresh_copy":
            source = self._of(node.args[0])
            return _as_tensor(source) if isinstance(node.meta.get("val"), Tensor) else source
        if is_random(node):
            return _literal(name)._replace(taints=frozenset([Taint(INPUT, Role.DATA)]))
        operands = self._operands(node)
        result = _computed(name.removesuffix("_"), operands)
        tensors = [operand for operand, arg in zip(operands, node.args, strict=False) if _is_tensor(arg)]
        zeros = [operand for operand in tensors if operand.fingerprint == _ZERO]
        if name in _MAKING_ZEROS or (name == "aten::mul" and zeros == tensors):
            return result._replace(fingerprint=_ZERO)
        if name == "aten::add" and len(tensors) == 2 and zeros and not node.kwargs:
            return result._replace(fingerprint=tensors[tensors[0] in zeros].fingerprint)
        return result

    def _operands(self, node: fx.Node) -> list[Provenance]:
        name, arguments = name_of(node.target), [*node.args, *node.kwargs.values()]
        if name in ("transplant::whole", "aten::cat"):
            # A layer that gets zeros as its state does what it does without a state, and the check has shown that here.
            parts = [self._of(part) for part in node.args[0]]
            if name == "aten::cat":
                parts = [part for part, arg in zip(parts, node.args[0], strict=True) if not _is_empty(arg)]
                return [*parts, self._of(node.args[1:])]
            layer = _literal(leaf_modules.CALLS[node.args[1]].path)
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
                self.contents[memory] = _as_tensor(self._of(node.args[1])) if node.args[1:] else Provenance()
            elif is_whole:
                self.contents[memory] = self._result(node)
            else:
                self.contents[memory] = _computed(
                    "write", [self.contents.get(memory, Provenance()), self._result(node)]
                )
                self.views[node] = self.views[written]

    def _merge(self, node: fx.Node) -> list[Provenance]:
        condition, merged = self._of(node.args[0]), []
        # A condition on sizes alone has the same outline in every call, unless it reads what an earlier call has left.
        chooser = condition if condition.is_variable else condition._replace(outline=condition.places)
        for one, other in zip(map(self._of, node.args[2]), map(self._of, node.args[3]), strict=True):
            if one == other and one.is_variable:
                merged.append(one)
                continue
            taints = one.taints | other.taints | condition.taints_as(Role.CONTROL)
            result = _joined("merge", [chooser, one, other])._replace(taints=taints)
            result = result._replace(roots=one.roots | other.roots)
            if one.outline == other.outline and one.is_variable:
                result = result._replace(outline=one.outline)
            merged.append(_as_tensor(result))
        return merged

    def _enter(self, node: fx.Node) -> list[Provenance]:
        self.starts[node] = starts = list(map(self._of, node.args[0]))
        return [
            _joined("carried", [start])._replace(taints=frozenset([Taint((node, index), Role.KEPT)]))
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
            results.append(_as_tensor(_joined("loop", parts)._replace(taints=outer)))
        return results


def _union(sets: Iterable[frozenset[Taint]]) -> frozenset[Taint]:
    return frozenset[Taint]().union(*sets)


def _literal(text: object) -> Provenance:
    return Provenance(fingerprint=text, outline=text)


def _joined(operation: object, parts: list[Provenance]) -> Provenance:
    return Provenance(
        _union(part.taints for part in parts),
        hash((operation, *(part.fingerprint for part in parts))),
        hash((operation, *(part.outline for part in parts))),
        frozenset[str]().union(*(part.roots for part in parts)),
    )


def _computed(operation: object, operands: list[Provenance]) -> Provenance:
    result = _joined(operation, operands)
    return _as_tensor(result._replace(taints=result.taints_as(Role.DATA)))


def _as_tensor(provenance: Provenance) -> Provenance:
    if provenance.is_variable:
        return provenance._replace(roots=frozenset())
    return provenance._replace(outline=provenance.roots)


def _is_tensor(argument: object) -> bool:
    return isinstance(argument, fx.Node) and isinstance(argument.meta.get("val"), Tensor)


def _is_empty(node: fx.Node) -> bool:
    return any(isinstance(length, int) and length == 0 for length in node.meta["val"].shape)
