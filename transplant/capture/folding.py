"""Folds submodules that repeat into blocks, and runs of them into `repeat`."""

import inspect
import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from transplant import registry
from transplant.capture.records import Handle, Record, Scope, SizeText
from transplant.capture.wiring import Wiring, relative
from transplant.nested import leaves
from transplant.spec.model import Block, Layer
from transplant.spec.parse import LAYER_KEYS

_NO_DEFAULT = inspect.Parameter.empty


@dataclass(eq=False)
class _Call:
    scope: Scope
    children: list["_Call | Record"] = field(default_factory=list)
    end: int = 0  # the position of its last record
    height: int = 0
    records: list[Record] = field(default_factory=list)  # what stands for it in its parent

    def gather(self) -> list[Record]:
        return [it for child in self.children for it in (child.records if isinstance(child, _Call) else [child])]


@dataclass
class _Candidate:
    call: _Call
    inputs: list[Handle]
    results: list[Handle]
    wiring: Wiring
    literals: dict[tuple[int, str], Any]  # by layer and argument: what may become a parameter


class Folding:
    def __init__(self, records: list[Record], inputs: dict[Handle, str], results: list[Handle], axes: set[str]) -> None:
        self.blocks: dict[str, Block] = {}
        self.axes = axes
        self.last_read = {handle: index for index, record in enumerate(records) for handle in record.reads()}
        self.last_read.update(dict.fromkeys(results, len(records)))
        root, calls = _tree(records, results)
        for _, level in itertools.groupby(sorted(calls, key=lambda it: it.height), lambda it: it.height):
            groups = defaultdict(list)
            for call in level:
                call.records = call.gather()
                if candidate := self.candidate(call):
                    groups[_structure(candidate)].append(candidate)
            for group in groups.values():
                count, length = len(group), len(group[0].wiring.layers)
                if count * length > count + length + 2:  # the spec gets shorter
                    self.fold(group)
        wiring = Wiring(root.gather(), "", inputs, results, axes)
        self.layers, self.outputs = _with_repeats(wiring.layers), wiring.outputs or []

    def candidate(self, call: _Call) -> _Candidate | None:
        records, path = call.records, call.scope.path
        if len(records) < 2 or any(it.reads_weights and relative(it.name or "", path) is None for it in records):
            return None
        made = [handle for record in records for handle in record.outputs if handle]
        inside = set(made)
        inputs = list(dict.fromkeys(it for record in records for it in record.reads() if it not in inside))
        results = [handle for handle in made if self.last_read.get(handle, -1) > call.end]
        if not results:
            return None
        names = {handle: f"x{index + 1}" if index else "x" for index, handle in enumerate(inputs)}
        wiring = Wiring(records, path, names, results, self.axes)
        literals = {
            (index, key): layer.arguments.get(key, default)
            for index, (record, layer) in enumerate(zip(records, wiring.layers, strict=True))
            for key, default in self.defaults(record).items()
            if not any(leaves(record.arguments.get(key), (Handle, SizeText)))  # type: ignore[arg-type]
        }
        return _Candidate(call, inputs, results, wiring, literals)

    def defaults(self, record: Record) -> dict[str, Any]:
        """The arguments in which two calls of one block may differ, with the value that leaving one out means."""
        if record.block_inputs is not None:
            return self.blocks[record.type].params
        form = registry.find(record.type)
        parameters = form.mapping.signature.parameters
        return {
            name: it.default
            for name, it in parameters.items()
            if record.type != "tensor" and name not in form.mapping.told
            and (name in record.arguments or (it.default is not _NO_DEFAULT and it.default is not None))
        }  # fmt: skip

    def fold(self, group: list[_Candidate]) -> None:
        first = group[0]
        layers = [replace(layer, arguments=dict(layer.arguments)) for layer in first.wiring.layers]
        columns: dict[str, list[Any]] = {}
        for index, key in first.literals:
            column = [it.literals[index, key] for it in group]
            if len(set(map(repr, column))) > 1:
                names = (key if number == 1 else f"{key}{number}" for number in itertools.count(1))
                name = next(
                    it for it in names if repr(columns.get(it, column)) == repr(column) and it not in LAYER_KEYS
                )
                columns[name], layers[index].arguments[key] = column, f"${name}"
        params = {name: _most_common(column) for name, column in columns.items()}
        stem = re.sub(r"\W", "", first.call.scope.kind) or "Block"
        names = (stem if number == 1 else f"{stem}_{number}" for number in itertools.count(1))
        taken = {it.lower() for it in (*registry.forms(), *self.blocks, "Sequential")}
        kind = next(it for it in names if it.lower() not in taken)
        inputs = [first.wiring.names[handle] for handle in first.inputs]
        self.blocks[kind] = Block(inputs, params, _with_repeats(layers), first.wiring.outputs)
        for index, it in enumerate(group):
            own = {name: column[index] for name, column in columns.items() if repr(column[index]) != repr(params[name])}
            weighted = any(record.reads_weights for record in it.call.records)
            path, origin = it.call.scope.path, it.call.records[0].origin
            it.call.records = [Record(kind, own, [*it.results], (), origin, path, weighted, block_inputs=it.inputs)]


def _most_common(column: list[Any]) -> Any:
    text = Counter(map(repr, column)).most_common(1)[0][0]
    return next(it for it in column if repr(it) == text)


def _structure(candidate: _Candidate) -> str:
    """Equal for calls that one block can stand for."""
    layers = [
        (
            it.type,
            it.name,
            it.inputs,
            it.outputs,
            [kv for kv in it.arguments.items() if (index, kv[0]) not in candidate.literals],
        )
        for index, it in enumerate(candidate.wiring.layers)
    ]
    return repr(
        (candidate.call.scope.kind, len(candidate.inputs), layers, sorted(candidate.literals), candidate.wiring.outputs)
    )


def _tree(records: list[Record], results: list[Handle]) -> tuple[_Call, list[_Call]]:
    """The records by module call. A bare tensor is declared, before its first use, in the module that owns it."""
    root = _Call(Scope("", "", ""))
    stack, calls, declared = [root], [], set()

    def declare(handle: Handle) -> None:
        homes = ((call, key) for call in reversed(stack) for key in handle.keys if relative(key, call.scope.path))
        call, key = next(homes)
        record = Record("Parameter" if handle.is_parameter else "Buffer", {}, [handle], name=key, reads_weights=True)
        call.children.insert(len(call.children) - (call is not stack[-1]), record)
        declared.add(handle)

    for position, record in enumerate([*records, None]):
        scopes = record.scopes if record else ()
        shared = len(list(itertools.takewhile(lambda it: it[0].scope == it[1], zip(stack[1:], scopes, strict=False))))
        del stack[shared + 1 :]
        for scope in scopes[shared:]:
            calls.append(_Call(scope))
            stack[-1].children.append(calls[-1])
            stack.append(calls[-1])
        for handle in record.reads() if record else results:
            if handle.keys and handle not in declared:
                declare(handle)
        stack[-1].children += [record] if record else []
        for depth, call in enumerate(reversed(stack)):
            call.end, call.height = position, max(call.height, depth)
    return root, calls


def _with_repeats(layers: list[Layer]) -> list[Layer]:
    """Joins layers that differ only in a rising number at the end of their names."""
    runs: list[list[Layer]] = []
    for layer in layers:
        stem, number = _numbered(layer)
        last = runs[-1][-1] if runs else None
        if (
            last
            and stem is not None
            and _numbered(last) == (stem, number - 1)
            and replace(last, name=layer.name) == layer
        ):
            runs[-1].append(layer)
        else:
            runs.append([layer])

    def joined(run: list[Layer]) -> Layer:
        stem, first = _numbered(run[0])
        repeat = {"i": f"{first}..{first + len(run) - 1}"} if first else len(run)
        return run[0] if len(run) == 1 else replace(run[0], name=f"{stem}$i", repeat=repeat)

    return [joined(run) for run in runs]


def _numbered(layer: Layer) -> tuple[str | None, int]:
    found = re.fullmatch(r"(|.*\D)(0|[1-9]\d*)", layer.name or "")
    return (found[1], int(found[2])) if found and not layer.outputs else (None, 0)
