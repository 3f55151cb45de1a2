"""The command line. It imports nothing heavy before a command needs it."""

import os
import sys
import traceback
from collections.abc import Sequence

from transplant._support.signals import interruptible
from transplant.cli.arguments import make_parser
from transplant.errors import ParityError, TransplantError

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    from unittest import mock

    from transplant._support.stages import DEBUG_VARIABLE, DUMP_VARIABLE, is_debugging, stage
    from transplant.cli import commands, terminal

    asked = {DEBUG_VARIABLE: "1" * options.debug, DUMP_VARIABLE: getattr(options, "dump", "")}
    switches = {name: setting for name, setting in asked.items() if setting}
    try:
        with (
            terminal.session(has_spinner=options.command != "generate"),
            mock.patch.dict(os.environ, switches),
            stage(f"running `transplant {options.command}`"),
        ):
            text = getattr(commands, options.command)(options)
        terminal.show(text, sys.stdout)
    except TransplantError as problem:
        if options.debug or is_debugging():
            terminal.show("".join(traceback.format_exception(problem)), sys.stderr)
        terminal.show(str(problem) if isinstance(problem, ParityError) else f"error: {problem}", sys.stderr)
        terminal.show(f"See docs/errors.md#{problem.topic} in transplant's repository.", sys.stderr)
        return problem.exit_status
    except MemoryError:
        terminal.show("error: Out of memory. Give a smaller example with --size.", sys.stderr)
        return TransplantError.exit_status
    except KeyboardInterrupt:
        terminal.show("Interrupted. Earlier outputs are as they were.", sys.stderr)
        return _INTERRUPTED
    return 0


def run() -> None:
    """The installed command."""
    os.environ["KERAS_BACKEND"] = "tensorflow"  # also for a `source` or plug-in that imports Keras first
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with interruptible():
        status = main()
    sys.exit(status)
