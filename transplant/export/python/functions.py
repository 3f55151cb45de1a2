"""Prints one function for each kind of block that `blocks.py` has found.

The function builds any block with that structure. Its parameters are the variables that the block takes, the prefix of
its layers' names, and each constructor argument that differs between the blocks:

    def stage_block(x, name, filters, strides=1):
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable

from transplant.export.python.blocks import Statement, Variable, blocks_within
from transplant.export.python.constructors import Constructor
from transplant.export.python.function_body import TEMPORARY_NAMES, FunctionBody
from transplant.export.python.text import NameAllocator, call_lines


def block_functions(statements: list[Statement], names: NameAllocator) -> list[str]:
    """Returns the source of the functions for all blocks, inner ones first.

    Each block also gets the constructor that calls its function. `names` holds the module's top-level names.
    """
    groups: dict[Hashable, list[Statement]] = defaultdict(list)
    for block in blocks_within(statements):
        groups[block.structure].append(block)
    # All functions are named first, so that no local variable shadows one.
    function_names = [names.take(_function_hint(blocks[0].name)) for blocks in groups.values()]
    return [_function_source(name, blocks, names) for name, blocks in zip(function_names, groups.values(), strict=True)]


def _function_hint(prefix: str) -> str:
    """Derives a function's name from a block's prefix: `net.down2` gives `down`, and `stage.0` gives `stage_block`."""
    stems = [part.rstrip("_0123456789") for part in prefix.split(".")]
    stem = next((stem for stem in reversed(stems) if stem), "")
    return stem.lower() if stems[-1] else f"{stem.lower()}_block"


class _OptionParameters:
    """Turns the constructor options that differ between a function's blocks into parameters.

    A *column* is the source of one option's value in each block. Options with equal columns share a parameter.
    """

    def __init__(self, scope: NameAllocator) -> None:
        self._scope = scope
        self._names: dict[tuple[str, ...], str] = {}  # the parameter for each column
        self._defaults: dict[str, str] = {}

    def keywords_for(self, statements: tuple[Statement, ...]) -> list[str]:
        """Returns `key=value` or `key=parameter` for each option that one of these statements needs.

        The statements are the corresponding ones of all blocks. New parameters are added as they are needed.
        """
        constructors = [statement.constructor for statement in statements if statement.constructor]
        if not constructors:
            return []
        layer_name = statements[0].name.rpartition(".")[2]
        keywords = []
        for key in constructors[0].options:
            column = tuple(constructor.options[key] for constructor in constructors)
            omissible = [constructor.options[key] for constructor in constructors if key not in constructor.needed]
            if len(omissible) == len(column):
                continue
            if len(set(column)) > 1 and column not in self._names:
                self._add(column, f"{layer_name}_{key}" if key in self._scope.taken else key, omissible)
            keywords.append(f"{key}={self._names.get(column, column[0])}")
        return keywords

    def _add(self, column: tuple[str, ...], hint: str, omissible: list[str]) -> None:
        """Adds a parameter. Its default is the most frequent of the values that the layer itself could leave out."""
        name = self._names[column] = self._scope.take(hint)
        # A default must be immutable, which rules out lists, dicts and calls.
        immutable = [value for value in omissible if not re.search(r"[\[{]|\w\(", value)]
        if immutable:
            self._defaults[name] = Counter(immutable).most_common(1)[0][0]

    def signature(self) -> list[str]:
        """Returns the parameters for the function's header. Those with a default come last."""
        required = [name for name in self._names.values() if name not in self._defaults]
        return required + [f"{name}={value}" for name, value in self._defaults.items()]

    def constructor(self, function_name: str, block_index: int) -> Constructor:
        """Returns the call of the function that builds this one of the blocks."""
        options = {name: column[block_index] for column, name in self._names.items()}
        needed = frozenset(name for name, value in options.items() if value != self._defaults.get(name))
        return Constructor(function_name, options, needed)


def _function_source(name: str, blocks: list[Statement], names: NameAllocator) -> str:
    """Returns the source of the function that builds these blocks, and sets each block's constructor."""
    first = blocks[0]
    scope = NameAllocator([*names.taken, *TEMPORARY_NAMES, "name", "index"])
    parameters = _OptionParameters(scope)
    keywords = {}
    for statements in zip(*(block.body for block in blocks), strict=True):
        keywords[statements[0]] = parameters.keywords_for(statements)
    for index, block in enumerate(blocks):
        block.constructor = parameters.constructor(name, index)

    variable_names: dict[Variable, str] = {}
    for variable, *others in zip(*(block.captured for block in blocks), strict=True):
        is_main_input = not variable_names and not variable.is_layer and not variable.is_integer
        if is_main_input:
            variable_names[variable] = "x"
        else:
            variable_names[variable] = scope.take(_parameter_hint(variable, others, first), separator="")
    header = call_lines(f"def {name}", [*variable_names.values(), "name", *parameters.signature()], ":", 0)
    body = FunctionBody(first.body, first.results, variable_names, scope, first.name, keywords)
    return "\n".join([*header, *body.lines(returns=True)])


def _parameter_hint(variable: Variable, others: list[Variable], block: Statement) -> str:
    """Suggests a name for a variable that `block` takes. `others` are what the other blocks take in its place.

    If they are all called alike, that name is kept. Otherwise the name describes the variable's role.
    """
    if variable.is_layer or all(other.hint == variable.hint for other in others):
        return variable.hint
    if variable.is_integer:
        return "indices"
    readers = [statement for statement in block.body if variable in statement.reads]
    callees = {reader.constructor.callee if reader.constructor else None for reader in readers}
    return "shortcut" if callees == {"layers.Add"} else "other"
