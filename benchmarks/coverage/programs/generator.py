"""Writes the program of a seed. The generator knows Python and PyTorch, and nothing about what transplant converts."""

import random
from collections.abc import Callable

from benchmarks.coverage.programs import control, expressions, state  # noqa: F401 (Importing registers the rules.)
from benchmarks.coverage.programs.scope import CHANNELS, Draft, Kind, Scope, lines, suite
from benchmarks.coverage.programs.statements import statement

MIN_LINES = 4
_IMPORTS = {
    "collections.": "import collections",
    "contextlib.": "import contextlib",
    "math.": "import math",
    "torch": "import torch",
    "F.": "import torch.nn.functional as F",
    "nn.": "from torch import nn",
}
_RESULTS: list[Callable[[Scope], str]] = [
    lambda s: expressions.result(s, Kind.SEQUENCE),
    lambda s: expressions.result(s, Kind.SEQUENCE),
    lambda s: expressions.result(s, Kind.VECTOR),
    lambda s: f"{expressions.result(s, Kind.SEQUENCE)}, {expressions.vector(s)}",
]


def generate(seed: int) -> str:
    """Returns the text of a Python file. Nothing in it depends on the process or on other seeds."""
    draft = Draft(random.Random(seed), {"x": ("batch", "time", CHANNELS)})
    scope = Scope(draft, {"x": Kind.SEQUENCE}, draft.random.choice(_RESULTS))
    body, wanted = "", draft.random.randint(MIN_LINES, 2 * MIN_LINES)
    while len(body.splitlines()) < wanted:
        body = lines(body, statement(scope))
    body = lines(body, f"return {scope.result(scope)}")

    members = [suite(f"def forward(self, {', '.join(draft.shapes)})", body), *draft.methods]
    if draft.attributes:
        members.insert(0, suite("def __init__(self)", "super().__init__()", *draft.attributes))
    code = "\n\n\n".join([*draft.functions, suite("class Model(nn.Module)", "\n\n".join(members))])
    shapes = draft.shapes
    if draft.has_fixed_batch:
        shapes = {name: tuple(2 if size == "batch" else size for size in shape) for name, shape in shapes.items()}
    imports = lines(*(line for prefix, line in _IMPORTS.items() if prefix in code))
    return f"{imports}\n\nSEED = {seed}\nSHAPES = {shapes}\n\n\n{code}\n"
