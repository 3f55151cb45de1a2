"""The package has no import cycle, and knows its own code by registration and not by its folder."""

import ast
import graphlib
import pkgutil
import sys
from pathlib import Path

import pytest

from transplant.capture import control
from transplant.capture.control import interpreter_modules, tracing

pytestmark = pytest.mark.unit

MODULES = [found.name for found in pkgutil.walk_packages(control.__path__, f"{control.__name__}.") if not found.ispkg]


def imported_by(name):
    """Lists the modules that a module imports anywhere, also inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(Path(sys.modules[name].__file__).read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_module_imports_itself_through_others():
    graph = {name: set(imported_by(name)) & set(MODULES) for name in MODULES}
    assert graph[tracing.__name__]
    graphlib.TopologicalSorter(graph).prepare()


def test_every_module_that_runs_inside_the_model_is_registered():
    registered = {module.__name__ for module in interpreter_modules.INTERPRETER_MODULES}
    assert set(MODULES) - registered == {tracing.__name__, interpreter_modules.__name__}


def frame_in(file):
    return eval(compile("sys._getframe()", file, "eval"))


def test_a_frame_counts_by_its_registration_and_not_by_its_folder():
    registered = interpreter_modules.INTERPRETER_MODULES[0].__file__
    assert interpreter_modules.is_interpreter_frame(frame_in(registered))
    assert not interpreter_modules.is_interpreter_frame(frame_in(str(Path(registered).with_name("neighbour.py"))))
