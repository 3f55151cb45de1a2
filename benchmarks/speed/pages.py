"""Writes Markdown tables into the pages of the manual."""

import re
from pathlib import Path
from typing import Any

from benchmarks.speed.models import SIZES

DOCS = Path(__file__).parents[2] / "docs"
Figures = dict[str, Any]


def in_order(by_model: Figures) -> Figures:
    """Returns the figures of the benchmark's models, in the order in which every table lists them."""
    return {name: by_model[name] for name in SIZES if name in by_model}


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def fill(page: Path, sections: dict[str, str]) -> str:
    """Replaces the text between `<!-- name -->` and `<!-- end -->` by the section of that name.

    Returns all sections as one text, to be printed.
    """

    def filled(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{sections[match[1]]}\n<!-- end -->" if match[1] in sections else match[0]

    text = page.read_text(encoding="utf-8")
    page.write_text(re.sub(r"<!-- ([\w ]+) -->\n.*?<!-- end -->", filled, text, flags=re.DOTALL), encoding="utf-8")
    return "\n\n".join(f"{name}\n{text}" for name, text in sections.items())
