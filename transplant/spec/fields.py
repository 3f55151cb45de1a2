"""Typed access to the keys of one YAML mapping, for `parse` and `inputs`. Every error names the file and the line."""

from collections.abc import Collection
from typing import Any

from transplant.errors import SpecError, did_you_mean
from transplant.registry.layout import Layout
from transplant.spec.document import PlainScalar, YamlMapping, literal
from transplant.spec.problems import Problems

NO_LINE = 0  # This is the line of a mapping that comes from Python or the command line, not from a file.


class Fields:
    """One mapping of a config, such as a layer or an input.

    Attributes:
        table: The mapping itself.
        what: What errors call it, such as "a layer" or "input 'image'".
    """

    def __init__(self, thing: object, file: str, line: int, what: str, known: Collection[str] | None = None) -> None:
        """Check that `thing`, found on `line`, is a mapping. If `known` is given, any other key is an error."""
        self.file = file
        self.what = what
        if not isinstance(thing, YamlMapping):
            message = f"{what} must be a mapping of keys to values, not {format_value(thing)}."
            raise SpecError(f"{_location(file, line)}: {message}")
        self.table = thing
        self.line = thing.line
        if known is not None:
            self.check_keys(known)

    def check_keys(self, known: Collection[str]) -> None:
        """Raise an error for the keys that are not known."""
        problems = Problems()
        for key in self.table:
            if key not in known:
                problems.add(self.error(key, f"Unknown key '{key}' in {self.what}.{key_hint(key, known)}"))
        problems.raise_if_any()

    def line_of(self, key: str) -> int:
        """Return the line of a key, or the mapping's own line if the key is absent."""
        return self.table.lines.get(key, self.line)

    def error(self, key: str, message: str) -> SpecError:
        """Return an error that points at the key's line."""
        return SpecError(f"{_location(self.file, self.line_of(key))}: {message}")

    def invalid(self, key: str, expected: str) -> SpecError:
        """Return the error for a key that is missing, or whose value is not what `expected` describes."""
        if key not in self.table:
            return self.error(key, f"'{key}' is missing from {self.what}. It must be {expected}.")
        return self.error(key, f"'{key}' must be {expected}, not {format_value(self.table[key])}.")

    def has(self, key: str) -> bool:
        """Return whether the key is present and its value is not null."""
        thing = self.table.get(key)
        return isinstance(thing, list | dict) or literal(thing) is not None

    def value(self, key: str, default: object = None) -> Any:
        """Return the key's value as plain Python values, or the default if the key is absent."""
        return literal(self.table[key]) if key in self.table else default

    def mapping(self, key: str, known: Collection[str] | None = None, what: str = "") -> "Fields":
        """Return the mapping under a key. It is empty if the key is absent or null."""
        thing = self.table[key] if self.has(key) else YamlMapping(self.line_of(key))
        return Fields(thing, self.file, self.line_of(key), what or f"'{key}'", known)

    def text(self, key: str) -> str:
        """Return a required name. One that looks like a number, such as `1.10`, stays as it is written."""
        if not self.has(key) or not isinstance(self.table[key], str) or not self.table[key]:
            raise self.invalid(key, "a name")
        return str(self.table[key])

    def texts(self, key: str) -> list[str] | None:
        """Return a list of names, or None if the key is absent. A single name counts as a list of one."""
        if not self.has(key):
            return None
        items = self.table[key] if isinstance(self.table[key], list) else [self.table[key]]
        if not all(isinstance(item, str) and item for item in items):
            raise self.invalid(key, "a list of names")
        return [str(item) for item in items]

    def layout(self) -> Layout | None:
        """Return the value of the optional key `layout`."""
        try:
            return Layout(self.text("layout").lower()) if self.has("layout") else None
        except ValueError as problem:
            raise self.invalid("layout", "one of " + ", ".join(Layout)) from problem


def _location(file: str, line: int) -> str:
    return file if line == NO_LINE else f"{file}:{line}"


def key_hint(key: str, known: Collection[str]) -> str:
    """Return advice to append to the error for an unknown key: a likely typo, or else the known keys."""
    if ":" in key or "=" in key:
        return " Write it as 'key: value', with a space after the colon."
    return did_you_mean(key, known) or (f" Known: {', '.join(known)}." if known else "")


def format_value(thing: object) -> str:
    """Return a value as an error quotes it, cut to 60 characters."""
    text = repr(literal(thing)) if thing is not None and thing != PlainScalar("") else "nothing"
    return text if len(text) <= 60 else text[:57] + "..."
