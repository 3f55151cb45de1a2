"""Tells whether the model's code may catch an error and go on, in the places that the interpreter cannot see.

The interpreter records the `try` and `with` statements that it runs. But a context manager's `__exit__`, and a function
without source, are run by Python itself, so their bytecode is inspected here. The straight-line tracer uses the same
functions to find out that a model needs the interpreter.
"""

from transplant.capture import locations
from transplant.capture.control.python import bytecode


def may_suppress(context: object) -> bool:
    """Return whether a context manager of the user's may swallow an exception. `contextlib.suppress` is not covered."""
    generator = getattr(context, "gen", None)  # `contextlib.contextmanager` keeps its generator there.
    if generator is not None:
        return locations.is_user_file(generator.gi_code.co_filename) and bytecode.swallows_at_a_yield(generator.gi_code)
    return exit_may_suppress(getattr(type(context), "__exit__", None))


def exit_may_suppress(method: object) -> bool:
    """Return whether this is an `__exit__` method of the user's that may return a true value."""
    code = getattr(method, "__code__", None)
    return code is not None and locations.is_user_file(code.co_filename) and bytecode.may_return_true(code)


def is_inside_a_native_handler() -> bool:
    """Return whether a frame that Python itself runs, and not the interpreter, would swallow an operator's error."""
    frames = (frame for frame in locations.running_frames() if locations.is_user_file(frame.f_code.co_filename))
    return any(map(bytecode.swallows_input_errors, frames))
