"""Builds HTML safely. Every text is escaped unless it is `Markup`, which `tag` returns.

Layer names and messages come from other people's files, so they must never be read as HTML.
"""

import html
import math
from collections.abc import Iterable, Sequence

_VOID_ELEMENTS = ("img", "meta", "br")  # They have no content and no closing tag.


class Markup(str):
    """Text that is already HTML, and is not escaped again."""


def to_markup(content: object) -> Markup:
    """Renders `Markup` as it is, an iterable item by item, None as nothing, and anything else as escaped text."""
    if isinstance(content, Markup):
        return content
    if isinstance(content, Iterable) and not isinstance(content, str):
        return Markup("".join(map(to_markup, content)))
    return Markup("" if content is None else html.escape(str(content)))


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Returns one element. The keyword `class_` gives `class`, and `data_key` gives `data-key`. None is left out."""
    opening = name
    for keyword, value in attributes.items():
        if value is not None:
            attribute = keyword.rstrip("_").replace("_", "-")
            opening += f' {attribute}="{html.escape(str(value))}"'
    if name in _VOID_ELEMENTS:
        return Markup(f"<{opening}>")
    return Markup(f"<{opening}>{to_markup(children)}</{name}>")


def format_error(error: float) -> str:
    """Returns a text such as "0", "3.1e-07" or "∞"."""
    if error == 0:
        return "0"
    return f"{error:.1e}" if math.isfinite(error) else "∞"


def number_cell(number: float, text: object) -> Markup:
    """Returns a table cell that shows `text`, and that the page's script sorts by `number`."""
    return tag("td", text, class_="number", data_key=number if math.isfinite(number) else "Infinity")


def error_cell(error: float) -> Markup:
    return number_cell(error, format_error(error))


def table(element_id: str, headings: Sequence[str], rows: Iterable[Markup]) -> Markup:
    """Returns a scrolling table, whose headings are buttons that sort it."""
    head = tag("tr", (tag("th", tag("button", heading, type="button"), scope="col") for heading in headings))
    return tag("div", tag("table", tag("thead", head), tag("tbody", rows), id=element_id), class_="scrolling")
