"""Runs commands in this process, on files in the current folder."""

import contextlib
import io
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import torch

import transplant
from transplant.cli import main


@dataclass
class Run:
    status: int
    out: str
    err: str


def run(command, status=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = main(shlex.split(command))
        except SystemExit as stop:
            code = stop.code
    assert code == status, out.getvalue() + err.getvalue()
    return Run(code, out.getvalue(), err.getvalue())


def write_project(model, *inputs, state=None, **options):
    """Converts the module, and writes its config.yaml and model.pth."""
    result = transplant.convert(model, inputs, **options)
    result.spec.save("config.yaml")
    torch.save(model.state_dict() if state is None else state, "model.pth")
    return result


def files_here():
    return sorted(it.name for it in Path().iterdir())


def run_examples(page):
    """Runs the Python blocks of a page of the manual in order, and returns its text."""
    text, names = (Path(__file__).parents[1] / "docs" / page).read_text(encoding="utf-8"), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(block, names)
    return text
