"""Groups a model's statements into blocks by the layers' dotted names, and finds which blocks are alike.

The layers `stage.0.conv` and `stage.0.norm` form the block `stage.0`, inside the block `stage`. `module.py` calls this
on a flat list of statements, and `functions.py` then prints one function for all blocks with the same structure.
"""

import hashlib
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transplant._support.trees import leaves
from transplant.export.python.constructors import Constructor

# A block with fewer statements is not worth a function.
_MIN_STATEMENTS_USED_ONCE = 5
_MIN_STATEMENTS_REPEATED = 2


@dataclass(frozen=True, eq=False)
class Variable:
    """A variable of the generated code: a tensor, or a layer that is called more than once.

    Its name is chosen when it is printed, starting from `hint`.
    """

    hint: str
    is_layer: bool = False
    is_integer: bool = False


@dataclass(eq=False)
class Statement:
    """One line of the generated code: `results = constructor(*captured, name=name)(*args, **kwargs)`.

    Either call may be absent. An input, or a shared layer's definition, is only constructed. The call of a shared layer
    has `shared` in place of a constructor. A block is the call of a function, which its constructor names.

    Attributes:
        name: The layer's name, or the prefix of a block's layers.
        results: The variables that it assigns.
        constructor: The call that creates the layer. A block gets its own from `functions.py`.
        shared: The variable that holds the layer, if the layer is called more than once.
        captured: The variables from outside that a block or an inner model takes as parameters.
        args: The positional arguments of the layer's call, with a Variable for each tensor.
        kwargs: Its keyword arguments, likewise.
        body: The statements of a block. Any other statement has none.
        structure: For a block, a key that is equal for the blocks that one function can build.
    """

    name: str
    results: list[Variable]
    constructor: Constructor | None = None
    shared: Variable | None = None
    captured: list[Variable] = field(default_factory=list)
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    body: list["Statement"] = field(default_factory=list)
    structure: Hashable = None

    @property
    def reads(self) -> list[Variable]:
        """The variables that the statement reads, with one entry for each use."""
        return list(leaves([self.captured, self.args, self.kwargs, self.shared], Variable))


def substitute(tree: object, values: Mapping[Variable, object]) -> Any:
    """Returns a copy of nested lists, tuples and dicts in which each Variable is replaced by its entry in `values`.

    Unlike `map_leaves`, it keeps tuples as tuples, because the source must show them as they were.
    """
    if isinstance(tree, list):
        return [substitute(branch, values) for branch in tree]
    if isinstance(tree, tuple):
        return tuple(substitute(branch, values) for branch in tree)
    if isinstance(tree, dict):
        return {key: substitute(branch, values) for key, branch in tree.items()}
    return values[tree] if isinstance(tree, Variable) else tree


def group_into_blocks(statements: list[Statement], outputs: Sequence[Variable]) -> list[Statement]:
    """Gathers each run of statements with a common name prefix into a block, if that is worth a function.

    Args:
        statements: A model's layer calls, in order.
        outputs: The variables that the model returns.
    """
    uses = Counter([*outputs, *(variable for statement in statements for variable in statement.reads)])
    grouped = _group(statements, 0, uses)
    # Blocks with the same structure are printed once, so the blocks inside them count only once.
    distinct_bodies = {block.structure: block.body for block in blocks_within(grouped)}
    call_counts = Counter(statement.structure for body in (grouped, *distinct_bodies.values()) for statement in body)
    return _inline_small_blocks(grouped, call_counts)


def blocks_within(statements: list[Statement]) -> Iterator[Statement]:
    """Yields all blocks, at any depth. A block comes after the blocks inside it."""
    for statement in statements:
        if statement.body:
            yield from blocks_within(statement.body)
            yield statement


def _block_prefixes(statements: list[Statement], depth: int) -> list[str | None]:
    """Returns, for each statement, the prefix of its block at this depth, or None if it is in no such block.

    At depth 0, `a.b.c` is in the block `a`. The layers `a` and `a_role` are in it too if they stand between two layers
    of that block.
    """
    paths = [statement.name.split(".") for statement in statements]
    prefixes = [".".join(parts[: depth + 1]) if len(parts) > depth + 1 else None for parts in paths]
    members = [index for index, prefix in enumerate(prefixes) if prefix]
    for start, stop in itertools.pairwise(members):
        between = statements[start + 1 : stop]
        prefix = prefixes[start]
        if prefix == prefixes[stop] and all(statement.name.startswith(str(prefix)) for statement in between):
            prefixes[start + 1 : stop] = [prefix] * len(between)
    return prefixes


def _hoist_interruptions(statements: list[Statement], depth: int) -> list[Statement]:
    """Moves a statement that interrupts a block, and reads nothing from it, in front of that block.

    Such a statement, a mask for example, stands there only because the block is the first to read it.

    Example:
        a.first, mask, a.second  ->  mask, a.first, a.second
    """
    prefixes = _block_prefixes(statements, depth)
    ordered: list[Statement] = []
    block_start = 0  # `ordered[block_start:]` is the block that is being collected.

    def is_collecting(prefix: str | None) -> bool:
        return bool(prefix) and block_start < len(ordered) and ordered[block_start].name.startswith(f"{prefix}.")

    for index, (statement, prefix) in enumerate(zip(statements, prefixes, strict=True)):
        if prefix:
            if not is_collecting(prefix):
                block_start = len(ordered)
            ordered.append(statement)
            continue
        next_prefix = next(filter(None, prefixes[index:]), None)
        made_in_block = {variable for member in ordered[block_start:] for variable in member.results}
        if is_collecting(next_prefix) and made_in_block.isdisjoint(statement.reads):
            ordered.insert(block_start, statement)
            block_start += 1
        else:
            ordered.append(statement)
            block_start = len(ordered)
    return ordered


def _group(statements: list[Statement], depth: int, uses: Counter[Variable]) -> list[Statement]:
    """Replaces each run of statements with the same prefix at this depth by a block.

    `uses` counts each variable's readers in the whole model.
    """
    statements = _hoist_interruptions(statements, depth)
    prefixes = dict(zip(statements, _block_prefixes(statements, depth), strict=True))
    grouped: list[Statement] = []
    for prefix, members in itertools.groupby(statements, prefixes.get):
        if prefix is None:
            grouped += members
        else:
            grouped.append(_make_block(prefix, list(members), depth, uses))
    return grouped


def _make_block(prefix: str, members: list[Statement], depth: int, uses: Counter[Variable]) -> Statement:
    """Makes a block. It takes what its members read from outside, and returns what is read outside."""
    inner_uses = Counter(variable for statement in members for variable in statement.reads)
    made = dict.fromkeys(variable for statement in members for variable in statement.results)
    results = [variable for variable in made if uses[variable] > inner_uses[variable]]
    results.sort(key=lambda variable: variable.is_integer)  # Values come before their indices.
    captured = [variable for variable in inner_uses if variable not in made]
    captured.sort(key=lambda variable: variable.is_layer)  # Tensors come before shared layers.
    block = Statement(prefix, results, captured=captured, body=_group(members, depth + 1, uses))
    block.structure = _structure_key(block)
    return block


def _structure_key(block: Statement) -> str:
    """Returns a digest of the block's layers and wiring. It ignores the prefix and the constructors' values."""
    variables = [*block.captured, *(variable for statement in block.body for variable in statement.results)]
    # A variable is written as its number in a set, which tells it from a plain argument: none of those is a set.
    numbers = {variable: {index} for index, variable in enumerate(variables)}
    rows = []
    for statement in block.body:
        kind: object = statement.structure
        if not kind and statement.constructor:
            kind = statement.constructor.callee, list(statement.constructor.options)
        relative_name = None if statement.shared else statement.name.removeprefix(block.name)
        wiring = [statement.shared, statement.captured, statement.args, statement.kwargs, statement.results]
        rows.append([kind, relative_name, wiring])
    return hashlib.sha256(ascii(substitute([rows, block.results], numbers)).encode()).hexdigest()


def _inline_small_blocks(statements: list[Statement], call_counts: Counter[Hashable]) -> list[Statement]:
    """Replaces each block that is too small for a function by its statements, from the inside out.

    `call_counts` says how often the generated code would call the function of each structure.
    """
    kept = []
    for statement in statements:
        statement.body = _inline_small_blocks(statement.body, call_counts)
        # Consecutive blocks with the same structure may become one loop, so they count as one statement.
        length = len(list(itertools.groupby(statement.body, lambda inner: inner.structure or inner)))
        is_repeated = call_counts[statement.structure] > 1
        min_length = _MIN_STATEMENTS_REPEATED if is_repeated else _MIN_STATEMENTS_USED_ONCE
        if statement.body and length < min_length:
            kept += statement.body
        else:
            kept.append(statement)
    return kept
