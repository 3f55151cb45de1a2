"""The interpreter runs a function's text only if the function was compiled from it."""

import linecache
import runpy
import subprocess
import sys

import pytest
import torch
from helpers.control_checks import follows
from helpers.conversion_checks import function

from transplant.capture import locations
from transplant.capture.control.python.source_text import lines_compiled_to

TEXT = "def f(x):\n    if x.abs().max() > 1e3:\n        x = x * 2\n        x = x - 3\n    return x + 1\n"


def with_an_assert(x):
    assert not x.isnan().any(), "NaN in the input"
    if (largest := x.max()) > 1000:
        raise ValueError(f"{largest:.1f} is too large")
    return x


def test_a_function_whose_asserts_pytest_has_rewritten():
    assert lines_compiled_to(with_an_assert.__code__)


@pytest.mark.parametrize(
    ("old", "new"),
    [("* 2", "* 30"), ("* 2", "+ 2"), ("max", "min"), ("        x = x - 3", "    x = x - 3"), (">", "<")],
)
def test_an_edited_file_is_not_used(old, new, tmp_path):
    (path := tmp_path / "net.py").write_text(TEXT)
    code = runpy.run_path(str(path))["f"].__code__
    assert lines_compiled_to(code)
    path.write_text(TEXT.replace(old, new))
    linecache.clearcache()
    assert lines_compiled_to(code) is None


def test_the_model_is_the_imported_code(tmp_path):
    (path := tmp_path / "net.py").write_text(TEXT)
    run = runpy.run_path(str(path))["f"]
    path.write_text(TEXT.replace("* 2", "* 30"))
    follows(tmp_path, function(run), torch.randn(2, 5), torch.randn(3, 5) * 1e4)


@pytest.mark.parametrize("file", ["<ipython-input-3-0a1b2c>", "<string>", "<stdin>", "/tmp/ipykernel_1/2.py"])
def test_typed_code_is_the_users(file):
    assert locations.is_user_file(file)


def test_a_loop_in_a_notebook_cell(tmp_path):
    cell, file = (
        "def f(x):\n    for t in range(x.shape[1]):\n        x = x.tanh() + t\n    return x\n",
        "<ipython-input-1>",
    )
    linecache.cache[file] = len(cell), None, cell.splitlines(True), file
    exec(compile(cell, file, "exec"), names := {})
    follows(tmp_path, function(names["f"]), torch.randn(2, 5), torch.randn(3, 9), shapes=[("n", "t")])


def test_the_text_of_a_command():
    program = (
        f"{TEXT}from transplant.capture.control.python.source_text import *\nprint(lines_compiled_to(f.__code__)[0])"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.startswith("def f(x)")
