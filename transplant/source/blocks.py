"""Finds the blocks of a model in its layers' dotted names, and which of them are alike."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from transplant.nested import leaves
from transplant.source.constructors import Constructor

_LEAST_STATEMENTS = 5  # of a block that is used once; a repeated one needs two


@dataclass(frozen=True, eq=False)
class Variable:
    """A tensor, or a layer that is called more than once."""

    hint: str
    is_layer: bool = False
    is_integer: bool = False


@dataclass(eq=False)
class Statement:
    """`results = constructor(*captured, name=name)(args, kwargs)`, of which either call may be absent.

    The call of a shared layer has `shared` in place of a constructor. A block has a `body`, and takes `captured`.
    """

    name: str
    results: list[Variable]
    constructor: Constructor | None = None
    shared: Variable | None = None
    captured: list[Variable] = field(default_factory=list)
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    body: list["Statement"] = field(default_factory=list)
    shape: Hashable = None  # of a block: equal for those that one function can build

    @property
    def reads(self) -> list[Variable]:
        return list(leaves([self.captured, self.args, self.kwargs, self.shared], Variable))


def substituted(tree: Any, values: dict[Variable, Any]) -> Any:
    """Unlike `map_leaves` it keeps tuples, which the source must spell as they were."""
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(substituted(branch, values) for branch in tree)
    if isinstance(tree, dict):
        return {key: substituted(branch, values) for key, branch in tree.items()}
    return values[tree] if isinstance(tree, Variable) else tree


def in_blocks(statements: list[Statement], outputs: Sequence[Variable]) -> list[Statement]:
    """The same statements, with each run under one prefix gathered in a block where that is worth a function."""
    uses = Counter([*outputs, *(it for statement in statements for it in statement.reads)])
    grouped = _grouped(statements, 0, uses)
    return _pruned(grouped, Counter(block.shape for block in blocks_within(grouped)))


def blocks_within(statements: list[Statement]) -> Iterator[Statement]:
    """Inner ones first."""
    for statement in statements:
        if statement.body:
            yield from blocks_within(statement.body)
            yield statement


def _owners(statements: list[Statement], depth: int) -> list[str | None]:
    """Each statement's prefix at this depth. Between two parts of `a`, the layers `a` and `a_role` are in it too."""
    paths = [it.name.split(".") for it in statements]
    owners = [".".join(parts[: depth + 1]) if len(parts) > depth + 1 else None for parts in paths]
    for start, stop in itertools.pairwise([index for index, owner in enumerate(owners) if owner]):
        gap, owner = statements[start + 1 : stop], owners[start]
        if owner == owners[stop] and all(it.name.startswith(str(owner)) for it in gap):
            owners[start + 1 : stop] = [owner] * len(gap)
    return owners


def _grouped(statements: list[Statement], depth: int, uses: Counter[Variable]) -> list[Statement]:
    grouped, owners = [], dict(zip(statements, _owners(statements, depth), strict=True))
    for prefix, members in itertools.groupby(statements, owners.get):
        run = list(members)
        if prefix is None:
            grouped += run
            continue
        inner = Counter(it for statement in run for it in statement.reads)
        made = dict.fromkeys(it for statement in run for it in statement.results)
        block = Statement(prefix, [it for it in made if uses[it] > inner[it]], body=_grouped(run, depth + 1, uses))
        block.captured = sorted((it for it in inner if it not in made), key=lambda it: it.is_layer)
        block.results.sort(key=lambda it: it.is_integer)  # values before their indices
        block.shape = _shape(block)
        grouped.append(block)
    return grouped


def _shape(block: Statement) -> str:
    """All but the prefix and the constructors' values."""
    variables = [*block.captured, *(it for statement in block.body for it in statement.results)]
    numbers = {it: {index} for index, it in enumerate(variables)}  # no argument is a set
    rows = [
        [
            it.shape or (it.constructor and (it.constructor.callee, list(it.constructor.options))),
            None if it.shared else it.name.removeprefix(block.name),
            [it.shared, it.captured, it.args, it.kwargs, it.results],
        ]
        for it in block.body
    ]
    return hashlib.sha256(ascii(substituted([rows, block.results], numbers)).encode()).hexdigest()


def _pruned(statements: list[Statement], counts: Counter[Hashable]) -> list[Statement]:
    kept = []
    for statement in statements:
        statement.body = _pruned(statement.body, counts)
        is_small = len(statement.body) < (2 if counts[statement.shape] > 1 else _LEAST_STATEMENTS)
        kept += statement.body if statement.body and is_small else [statement]
    return kept
