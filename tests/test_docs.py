"""The manual's examples run as they stand, and print what the pages show.

A `text` block directly after a Python block that prints is its output. The pages in `TESTED_ELSEWHERE` have their own
tests, and test_guides.py runs the guides.
"""

import argparse
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.command_runs import blocks, run
from helpers.manual_pages import COMMAND, is_shown

import transplant
from transplant.cli import catalogue
from transplant.cli.arguments import make_parser
from transplant.pipeline.result import Result
from transplant.spec.expand import expand
from transplant.spec.parse import parse_spec

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
TESTED_ELSEWHERE = ("backends.md", "fine-tuning.md", "generated-code.md", "reports.md", "walkthrough.md")
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def has_examples(page):
    return blocks(page, "python") and page.name not in TESTED_ELSEWHERE and page.parent.name != "guides"


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_python_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    examples = EXAMPLE.findall(text_of(page))
    program = "\n".join(code for code, _ in examples)
    path = tmp_path / "examples.py"
    path.write_text(program, encoding="utf-8")  # Capture reads the source of a model with loops.
    if "@mapping" in program:  # Its mappings would stay registered in this process.
        output = subprocess.run([sys.executable, path], stdout=subprocess.PIPE, text=True, check=True).stdout
    else:
        exec(compile(program, path, "exec"), {"__name__": "__main__"})
        output = capsys.readouterr().out
    shown = [text for code, text in examples if "print(" in code and text]
    assert is_shown("...".join([*shown, ""]), output), output


def test_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(ROOT / "docs/reference/command-line.md", "console"):
        for command, shown in COMMAND.findall(block):
            output = run(command.removeprefix("transplant ")).out
            assert is_shown(shown, output), f"$ {command}\n{output}"
    assert (tmp_path / "tuned.pth").exists()


def test_every_command_and_option_is_documented():
    (commands,) = (it.choices for it in make_parser()._actions if isinstance(it, argparse._SubParsersAction))
    options = {flag for parser in commands.values() for action in parser._actions for flag in action.option_strings}
    words = re.findall(r"[\w-]+", text_of("docs/reference/command-line.md"))
    assert {*commands, *options} - {"-h", *words} == set()


def test_every_public_name_and_keyword_is_documented():
    public = [getattr(transplant, name) for name in transplant.__all__]
    functions = [*filter(inspect.isfunction, public), Result.save, Result.check, Result.check_gradients]
    keywords = {name for function in functions for name in inspect.signature(function).parameters}
    words = re.findall(r"\w+", text_of("docs/reference/python.md"))
    assert {*transplant.__all__, *keywords} - {"self", *words} == set()


def test_specs():
    written, _, looping, captured = map(parse_spec, blocks(ROOT / "docs/reference/config.md", "yaml"))
    assert expand(written).nodes[-1].name == "mask"
    assert expand(looping).nodes[-1].type == "If"
    assert captured.source.args == {"num_classes": 10}


def test_the_list_of_types_is_current():
    assert catalogue.markdown_table() in text_of("docs/reference/operators.md"), "run `make docs`"


def without_code_blocks(page):
    return re.sub(r"^```.*?^```", "", text_of(page), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """Returns the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`.*?`", "", without_code_blocks(page), flags=re.DOTALL)
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_walkthrough_shows_real_dumps(tmp_path):
    page = ROOT / "docs/internals/walkthrough.md"
    (tmp_path / "tiny.py").write_text("\n".join(blocks(page, "python")))
    subprocess.run([sys.executable, "tiny.py"], cwd=tmp_path, check=True)
    dumps = [(tmp_path / "dumps" / name).read_text() for name in re.findall(r"`(\d\d-\S+)`:", page.read_text())]
    assert [dump.replace(f"{tmp_path}/", "").strip() for dump in dumps] == list(map(str.strip, blocks(page, "text")))
