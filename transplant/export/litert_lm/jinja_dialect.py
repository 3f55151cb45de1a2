"""Rewrites the expressions of a Jinja template that only Python's engine takes. LiteRT-LM runs MiniJinja.

| In transformers | For LiteRT-LM |
|---|---|
| `message.get("name")` | `(message["name"] if message["name"] is defined else none)` |
| `role.capitalize()` | `(role|capitalize)` |
| `parts.0` | `parts[0]` |
| `{% generation %}`, which marks the assistant's words for training | `{% if true %}` |

The rewriting works on jinja2's tokens, so the template's own text is never touched.
"""

from collections.abc import Iterator

import jinja2

_TAGS = {"generation": "if true", "endgeneration": "endif"}
_FILTERS = ("capitalize", "lower", "upper", "title")  # String methods without arguments, of which there is a filter.
_KEYWORDS = ("and", "or", "not", "in", "if", "elif", "else", "is")
_CLOSING = {"(": ")", "[": "]", "{": "}"}


def to_minijinja(template: str) -> str:
    tokens = jinja2.Environment(keep_trailing_newline=True).lex(template)
    return ",".join(_rewrite(((kind, text) for _, kind, text in tokens), closing=None))


def _rewrite(tokens: Iterator[tuple[str, str]], closing: str | None) -> list[str]:
    """Reads tokens up to a closing bracket, and returns their rewritten text, split at the commas of this level."""
    items: list[str] = []
    parts: list[str] = []
    operand_start = 0  # This is the index in `parts` of the operand to which `.name`, `[...]` or `(...)` would apply.
    follows_operand = False
    previous_kind = ""
    for kind, text in tokens:
        is_operator = kind == "operator"
        follows_dot = parts[-1:] == ["."]
        if kind == "whitespace":
            parts.append(text)
            continue
        if is_operator and text == closing:
            break
        if is_operator and text == ",":
            items.append("".join(parts))
            parts = []
        elif is_operator and text in _CLOSING:
            operand_start = operand_start if follows_operand else len(parts)
            _append_brackets(parts, operand_start, text, _rewrite(tokens, _CLOSING[text]))
        elif kind.endswith("_begin") and text.endswith("-"):
            parts.append(f"\n{text}")  # The lexer has dropped the line break, but the runtime edits line by line.
        elif kind == "integer" and follows_dot:
            parts[-1] = f"[{text}]"
        elif kind == "name" and previous_kind == "block_begin":
            parts.append(_TAGS.get(text, text))
        else:
            if kind in ("name", "string") and not follows_dot:
                operand_start = len(parts)
            parts.append(text)
        is_word = kind in ("name", "string", "integer") and text not in _KEYWORDS and previous_kind != "block_begin"
        follows_operand = is_word or (is_operator and text in _CLOSING)
        previous_kind = kind
    return [*items, "".join(parts)]


def _append_brackets(parts: list[str], operand_start: int, opening: str, items: list[str]) -> None:
    """Appends a pair of brackets with its items. If they call a method that MiniJinja lacks, it is replaced instead."""
    method = parts[-1] if opening == "(" and parts[-2:-1] == ["."] else None
    operand = "".join(parts[operand_start:-2])
    if method == "get":
        key, default, *_ = (*items, "none")
        parts[operand_start:] = [f"({operand}[{key}] if {operand}[{key}] is defined else {default})"]
    elif method in _FILTERS:
        parts[operand_start:] = [f"({operand}|{method})"]
    else:
        parts.append(opening + ",".join(items) + _CLOSING[opening])
