"""Finds the blocks of a model in its layers' dotted names, and which of them are alike."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transplant._support.trees import leaves
from transplant.export.python.constructors import Constructor

_MIN_STATEMENTS = 5  # of a block that is used once; a repeated one needs two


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


def substituted(tree: object, values: Mapping[Variable, object]) -> Any:
    """Unlike `map_leaves` it keeps tuples, which the source must spell as they were."""
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(substituted(branch, values) for branch in tree)
    if isinstance(tree, dict):
        return {key: substituted(branch, values) for key, branch in tree.items()}
    return values[tree] if isinstance(tree, Variable) else tree


def in_blocks(statements: list[Statement], outputs: Sequence[Variable]) -> list[Statement]:
    """The same statements, with each run under one prefix gathered in a block where that is worth a function."""
    uses = Counter([*outputs, *(variable for statement in statements for variable in statement.reads)])
    grouped = _grouped(statements, 0, uses)
    written = [grouped, *{block.shape: block.body for block in blocks_within(grouped)}.values()]
    return _pruned(grouped, Counter(statement.shape for body in written for statement in body))


def blocks_within(statements: list[Statement]) -> Iterator[Statement]:
    """Inner ones first."""
    for statement in statements:
        if statement.body:
            yield from blocks_within(statement.body)
            yield statement


def _owners(statements: list[Statement], depth: int) -> list[str | None]:
    """Each statement's prefix at this depth. Between two parts of `a`, the layers `a` and `a_role` are in it too."""
    paths = [statement.name.split(".") for statement in statements]
    owners = [".".join(parts[: depth + 1]) if len(parts) > depth + 1 else None for parts in paths]
    for start, stop in itertools.pairwise([index for index, owner in enumerate(owners) if owner]):
        gap, owner = statements[start + 1 : stop], owners[start]
        if owner == owners[stop] and all(statement.name.startswith(str(owner)) for statement in gap):
            owners[start + 1 : stop] = [owner] * len(gap)
    return owners


def _uninterrupted(statements: list[Statement], depth: int) -> list[Statement]:
    """What stands inside a block only because that block reads it first, such as a mask, goes before the block."""
    ordered: list[Statement] = []
    owners, start = _owners(statements, depth), 0
    for index, (statement, owner) in enumerate(zip(statements, owners, strict=True)):
        if owner and (start == len(ordered) or not ordered[start].name.startswith(f"{owner}.")):
            start = len(ordered)
        resumes = start < len(ordered) and ordered[start].name.startswith(
            f"{next(filter(None, owners[index:]), None)}."
        )
        made = {variable for earlier in ordered[start:] for variable in earlier.results} if not owner else set()
        if not owner and resumes and made.isdisjoint(statement.reads):
            ordered.insert(start, statement)
            start += 1
        else:
            ordered.append(statement)
            start = start if owner else len(ordered)
    return ordered


def _grouped(statements: list[Statement], depth: int, uses: Counter[Variable]) -> list[Statement]:
    statements = _uninterrupted(statements, depth)
    grouped, owners = [], dict(zip(statements, _owners(statements, depth), strict=True))
    for prefix, members in itertools.groupby(statements, owners.get):
        run = list(members)
        if prefix is None:
            grouped += run
            continue
        inner = Counter(variable for statement in run for variable in statement.reads)
        made = dict.fromkeys(variable for statement in run for variable in statement.results)
        block = Statement(
            prefix,
            [variable for variable in made if uses[variable] > inner[variable]],
            body=_grouped(run, depth + 1, uses),
        )
        block.captured = sorted(
            (variable for variable in inner if variable not in made), key=lambda variable: variable.is_layer
        )
        block.results.sort(key=lambda variable: variable.is_integer)  # values before their indices
        block.shape = _shape(block)
        grouped.append(block)
    return grouped


def _shape(block: Statement) -> str:
    """All but the prefix and the constructors' values."""
    variables = [*block.captured, *(variable for statement in block.body for variable in statement.results)]
    numbers = {variable: {index} for index, variable in enumerate(variables)}  # no argument is a set
    rows = [
        [
            statement.shape
            or (statement.constructor and (statement.constructor.callee, list(statement.constructor.options))),
            None if statement.shared else statement.name.removeprefix(block.name),
            [statement.shared, statement.captured, statement.args, statement.kwargs, statement.results],
        ]
        for statement in block.body
    ]
    return hashlib.sha256(ascii(substituted([rows, block.results], numbers)).encode()).hexdigest()


def _pruned(statements: list[Statement], counts: Counter[Hashable]) -> list[Statement]:
    kept = []
    for statement in statements:
        statement.body = _pruned(statement.body, counts)
        runs = itertools.groupby(statement.body, lambda inner: inner.shape or inner)  # a loop counts once
        is_small = len(list(runs)) < (2 if counts[statement.shape] > 1 else _MIN_STATEMENTS)
        kept += statement.body if statement.body and is_small else [statement]
    return kept
