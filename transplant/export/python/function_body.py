"""Prints statements as the body of a function. It names their variables, and folds repeated blocks into loops.

`functions.py` uses it for the blocks' functions, and `module.py` for the functions that build a model.
"""

import re
from collections.abc import Sequence

from transplant.export.python.blocks import Statement, Variable, substitute
from transplant.export.python.text import Code, NameAllocator, call_lines, literal, statement_lines

TEMPORARY_NAMES = ("x", "y", "z")  # These are reused for tensors that only the next line reads.


def _split_number(name: str) -> tuple[str | None, int]:
    """Splits `stage.12` into `stage.` and 12. The stem is None unless the name ends in a number, written plainly."""
    match = re.fullmatch(r"(|.*\D)(0|[1-9][0-9]*)", name)
    return (match[1], int(match[2])) if match else (None, 0)


class FunctionBody:
    """The body of one generated function.

    Args:
        statements: The statements, in order.
        results: The variables that are still needed after the last statement.
        variable_names: The names of the function's parameters. The other variables' names are added while printing.
        scope: The names that are taken in this function.
        prefix: For a block's function, the part of the layers' names that its parameter `name` stands for.
        keywords: For a block's function, the `key=value` texts that replace each statement's own constructor options.
    """

    def __init__(
        self,
        statements: list[Statement],
        results: Sequence[Variable],
        variable_names: dict[Variable, str],
        scope: NameAllocator,
        prefix: str | None = None,
        keywords: dict[Statement, list[str]] | None = None,
    ) -> None:
        self._statements = statements
        self._results = list(results)
        self._names = variable_names
        self._scope = scope
        self._prefix = prefix
        self._keywords = keywords or {}
        # For each variable, the index of the last statement that reads it.
        self._last_read = {variable: index for index, reader in enumerate(statements) for variable in reader.reads}
        self._last_read.update(dict.fromkeys(results, len(statements)))

    def lines(self, returns: bool) -> list[str]:
        """Returns the indented lines. With `returns`, the last one returns the results."""
        lines: list[str] = []
        index = 0
        while index < len(self._statements):
            statement = self._statements[index]
            run = self._loop_run(index)
            if len(run) > 1:
                lines += self._loop_lines(index, run)
            elif returns and statement is self._statements[-1] and statement.results == self._results:
                return lines + self._statement_lines("return", statement)
            else:
                self._name_results(index, statement)
                lines += self._statement_lines(f"{self._joined_names(statement.results)} =", statement)
            index += len(run)
        if returns:
            lines.append(f"    return {self._joined_names(self._results)}")
        return lines

    def _joined_names(self, variables: list[Variable]) -> str:
        return ", ".join(self._names[variable] for variable in variables)

    def _loop_run(self, start: int) -> list[Statement]:
        """Returns the statements from `start` on that one loop can replace, or only the first if there is no loop.

        They must be blocks with the same structure and consecutive numbers in their names. Each must pass its only
        result to the next, and share its other inputs with it. One option may vary, if there are at least three blocks.
        """
        first = self._statements[start]
        run = [first]
        stem, number = _split_number(first.name)
        if not (first.body and first.constructor and first.captured and stem is not None and len(first.results) == 1):
            return run
        for index, later in enumerate(self._statements[start + 1 :], start + 1):
            is_next = later.structure == first.structure and later.name == f"{stem}{number + len(run)}"
            is_chained = later.captured == [*run[-1].results, *first.captured[1:]]
            if not (is_next and is_chained and self._last_read[run[-1].results[0]] == index):
                break
            if len(self._varying_options([*run, later])) > 1:
                break
            run.append(later)
        return run if len(run) >= 3 or not self._varying_options(run) else [first]

    def _keywords_of(self, statement: Statement) -> list[str]:
        """Returns the `key=value` texts that the statement passes to its constructor."""
        assert statement.constructor
        return self._keywords.get(statement, statement.constructor.keywords())

    def _options_of(self, statement: Statement) -> dict[str, str]:
        return dict(keyword.split("=", 1) for keyword in self._keywords_of(statement))

    def _varying_options(self, run: list[Statement]) -> dict[str, list[str]]:
        """Returns each option that differs between these blocks, with the source of its value in each."""
        passed = [self._options_of(block) for block in run]
        varying = {}
        for key in dict.fromkeys(key for options in passed for key in options):
            values = []
            for block, options in zip(run, passed, strict=True):
                assert block.constructor
                values.append(options.get(key, block.constructor.options[key]))
            if len(set(values)) > 1:
                varying[key] = values
        return varying

    def _loop_lines(self, start: int, run: list[Statement]) -> list[str]:
        """Prints a run of blocks, which begins at the statement `start`, as a loop such as this one.

        for index in range(3):
            x = stage_block(x, f"stage.{index}", filters=8)
        """
        first = run[0]
        loop_input, *other_inputs = first.captured
        stem, first_number = _split_number(first.name)
        assert first.constructor and stem is not None
        lines = []

        # The loop overwrites its input's variable, unless a later statement still reads that.
        carried = self._names[loop_input]
        if self._last_read[loop_input] != start:
            carried = self._scope.take("hidden")
            lines.append(f"    {carried} = {self._names[loop_input]}")
        self._names[run[-1].results[0]] = carried

        options = self._options_of(first)
        varying = self._varying_options(run)
        if varying:
            ((key, values),) = varying.items()
            options[key] = self._scope.take(f"each_{key}")
            list_name = self._scope.take(f"all_{key}")
            lines += statement_lines(f"{list_name} =", f"[{', '.join(values)}]", 1)
            arguments = f"{list_name}, {first_number}" if first_number else list_name
            lines.append(f"    for index, {options[key]} in enumerate({arguments}):")
        else:
            stop = first_number + len(run)
            arguments = f"{first_number}, {stop}" if first_number else str(stop)
            lines.append(f"    for index in range({arguments}):")

        items = [carried, *(self._names[variable] for variable in other_inputs), self._indexed_name_source(stem)]
        items += [f"{key}={value}" for key, value in options.items()]
        return lines + call_lines(f"{carried} = {first.constructor.callee}", items, "", 2)

    def _name_results(self, index: int, statement: Statement) -> None:
        """Names the variables that the statement at this index assigns.

        An unread one is `_`. One that only the next statement reads, as its first input, gets a free temporary name.
        Any other gets a name of its own.
        """
        next_reads = self._statements[index + 1].reads if index + 1 < len(self._statements) else []
        for variable in statement.results:
            live_names = {name for other, name in self._names.items() if self._last_read.get(other, -1) > index}
            free_names = [name for name in TEMPORARY_NAMES if name not in live_names]
            if variable not in self._last_read:
                self._names[variable] = "_"
            elif free_names and next_reads[:1] == [variable] and self._last_read[variable] == index + 1:
                self._names[variable] = free_names[0]
            else:
                self._names[variable] = self._scope.take(self._result_hint(variable, statement))

    def _result_hint(self, variable: Variable, statement: Statement) -> str:
        """Suggests a name for a result: that of its block or layer, with a suffix for indices or for a taken name."""
        block_name = statement.name.rpartition(".")[2].lower()
        hint = block_name if statement.body and block_name[:1].isalpha() else variable.hint
        if variable.is_integer and variable is not statement.results[0]:
            hint += "_indices"
        if hint in self._scope.taken:
            hint += "_out" if statement.reads else "_in"
        return hint

    def _statement_lines(self, target: str, statement: Statement) -> list[str]:
        """Prints one statement. `target` is `return`, or the results' names followed by `=`."""
        codes = {variable: Code(self._names[variable]) for variable in statement.reads}
        arguments = [literal(argument) for argument in substitute(statement.args, codes)]
        arguments += [f"{key}={literal(argument)}" for key, argument in substitute(statement.kwargs, codes).items()]
        if statement.shared:
            return call_lines(f"{target} {codes[statement.shared]}", arguments, "", 1)

        assert statement.constructor
        items: list[str] = [codes[variable] for variable in statement.captured]
        name = self._name_source(statement.name)
        if statement.body:
            items += [name, *self._keywords_of(statement)]
        else:
            items += [*self._keywords_of(statement), f"name={name}"]
        layer_call = f"({', '.join(arguments)})" if arguments else ""
        return call_lines(f"{target} {statement.constructor.callee}", items, layer_call, 1)

    def _name_source(self, name: str) -> str:
        """Returns the source of a layer's or block's name. In a block's function, it is built from `name`."""
        if self._prefix is None:
            return literal(name)
        if name == self._prefix:
            return "name"
        suffix = literal(name.removeprefix(self._prefix))
        if re.search(r"[{}\\]", suffix):  # Braces and backslashes are kept out of f-strings.
            return f"name + {suffix}"
        quote, rest = suffix[0], suffix[1:]
        return f"f{quote}{{name}}{rest}"

    def _indexed_name_source(self, stem: str) -> str:
        """Returns the source of the name that consists of `stem` and the loop's variable `index`."""
        source = self._name_source(stem)
        if not re.fullmatch(r'f?"(\{name\})?[\w.]*"', source):
            return f"{source} + str(index)"
        unclosed_string = source.removeprefix("f")[:-1]
        return f'f{unclosed_string}{{index}}"'
