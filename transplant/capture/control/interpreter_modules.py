"""Lists the modules whose code acts on the model's behalf while it is traced.

An override such as `max(a, b)` compares two symbolic numbers in one of these modules, and that comparison must fork
like one in the model's own code. The same comparison in PyTorch or in another part of transplant is only a guard of a
shape rule. The frames of these modules also tell the tracer's own calls into PyTorch from the model's.

The modules are listed one by one, so that moving or renaming a file changes nothing. Add each new module here.
"""

from types import FrameType

from transplant.capture.control import (
    aliases,
    code_regions,
    constant_loops,
    floats,
    fork_merge,
    forking,
    loops,
    markers,
    memos,
    path_explorer,
    path_state,
    replay,
    side_effects,
    signals,
    state_comparison,
    tensor_lists,
)
from transplant.capture.control.python import (
    builtins,
    bytecode,
    calls,
    containers,
    desugaring,
    failures,
    handlers,
    hooks,
    interception,
    interpreter,
    liveness,
    native_code,
    number_overrides,
    patterns,
    plain_python,
    sequences,
    source,
    source_text,
    syntax,
    tensor_constructors,
    tensor_overrides,
)
from transplant.capture.control.symbolic import (
    axes,
    enumeration,
    equivalence,
    guards,
    numbers,
    operators,
    path_conditions,
    rebuilding,
    text,
    thresholds,
)

INTERPRETER_MODULES = (
    *(aliases, code_regions, floats, fork_merge, forking, loops, markers, path_explorer, path_state, replay),
    *(constant_loops, memos, side_effects, signals, state_comparison, tensor_lists),
    *(builtins, bytecode, calls, containers, desugaring, failures, handlers, hooks, interception, interpreter),
    *(liveness, number_overrides, patterns, plain_python, sequences, source, source_text, syntax),
    *(native_code, tensor_constructors, tensor_overrides),
    *(axes, enumeration, equivalence, guards, numbers, operators, path_conditions, rebuilding, text, thresholds),
)
_FILES = frozenset(module.__file__ for module in INTERPRETER_MODULES)


def is_interpreter_frame(frame: FrameType) -> bool:
    """Return whether a frame runs code of one of these modules."""
    return frame.f_code.co_filename in _FILES
