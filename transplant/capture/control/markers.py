"""Defines the operators that mark branches and loops in export's flat graph. They have shape rules, and never run.

    if c:                           mark(c, 0)
        y = x.sin()                 a = x.sin()
    else:                  ->       mark(c, 1)
        y = x.cos()                 b = x.cos()
                                    y = merge(c, then=[a], other=[b], markers=[0, 1, 2])

    while c(x):                     inner = enter(starts=[x], marker=0)
        x = f(x)           ->       new = f(inner)
                                    x = leave(c(x), starts=[x], entered=[inner], ends=[c(new), new], markers=[0, 1])

Export and its decompositions treat these like any other operators. Later, `capture/lower/regions.py` sorts the
operators between the markers into the bodies of `If` and `While` nodes.

A `marker` is the number of the `TraceSegment` that begins at the operator. `markers` lists the segments of the arms or
of the body, and then the one that follows. `sizes` lists the axes of all results in a row, with `UNKNOWN_SIZE` for a
length that is known only when the model runs. `require` returns its input, and makes the model fail unless the
condition holds. `renamed` returns its input with shorter expressions for its sizes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from transplant.capture.control.symbolic.guards import evaluator_of
from transplant.capture.control.symbolic.numbers import IntLike

_library = torch.library.Library("transplant", "FRAGMENT")
_library.define("mark(Tensor like, int marker) -> Tensor")
_library.define(
    "merge(Tensor condition, Tensor[] marks, Tensor[] then, Tensor[] other, SymInt[] sizes, int[] markers) -> Tensor[]"
)
_library.define("enter(Tensor[] starts, SymInt[] sizes, int marker) -> Tensor[]")
_library.define(
    "leave(Tensor condition, Tensor[] starts, Tensor[] entered, Tensor[] ends, SymInt[] sizes, int[] markers)"
    " -> Tensor[]"
)
_library.define("require(Tensor input, Tensor condition, str message) -> Tensor")
_library.define("renamed(Tensor input, SymInt[] sizes) -> Tensor")
OPERATORS = torch.ops.transplant
UNKNOWN_SIZE = -1


def _fake_results(templates: Sequence[Tensor], sizes: Sequence[IntLike], marker: int) -> list[Tensor]:
    """Begin the marker's segment, and return a fake tensor with the dtype and the rank of each template.

    The lengths come from `sizes`, where each `UNKNOWN_SIZE` becomes a new data-dependent symbol.
    """
    guards = evaluator_of(templates[0].fake_mode.shape_env)
    assert guards, "Only a trace with a GuardEvaluator emits markers."
    guards.resume_segment(marker)
    new_size = torch.library.get_ctx().new_dynamic_size
    lengths = (new_size() if isinstance(size, int) and size == UNKNOWN_SIZE else size for size in sizes)
    return [template.new_empty([next(lengths) for _ in template.shape]) for template in templates]


_SHAPE_RULES = {
    "mark": lambda like, marker: _fake_results([like.new_empty([])], [], marker)[0],
    "merge": lambda condition, marks, then, other, sizes, markers: _fake_results(then, sizes, markers[-1]),
    "enter": _fake_results,
    "leave": lambda condition, starts, entered, ends, sizes, markers: _fake_results(starts, sizes, markers[-1]),
    "renamed": lambda input, sizes: input.new_empty(sizes),
    "require": lambda input, condition, message: torch.empty_like(input),
}
for _name, _rule in _SHAPE_RULES.items():
    torch.library.register_fake(f"transplant::{_name}", _rule, lib=_library)
