"""export/lite has no import cycle, not even through an import inside a function."""

import ast
import functools
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

from transplant.export import lite

pytestmark = pytest.mark.unit
ROOT = Path(lite.__file__).parent


@functools.cache
def imports():
    """Return the pairs (importer, imported), in which a module is its path below export/lite as a tuple."""
    paths = {path.relative_to(ROOT).with_suffix("").parts: path for path in ROOT.rglob("*.py")}
    pairs = set()
    for importer, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(lite.__name__):
                base = tuple(node.module.split(".")[3:])
                candidates = [base, *((*base, alias.name) for alias in node.names)]
                pairs |= {(importer, imported) for imported in candidates if imported in paths}
    return pairs


@pytest.mark.parametrize("depth", [pytest.param(1, id="folders"), pytest.param(2, id="modules")])
def test_there_is_no_cycle(depth):
    dependencies = defaultdict(set)
    for importer, imported in imports():
        if importer[:depth] != imported[:depth]:
            dependencies[importer[:depth]].add(imported[:depth])
    assert (("runtime", "signatures"), ("runtime", "flex")) in imports()  # this one is inside a function
    graphlib.TopologicalSorter(dependencies).prepare()
