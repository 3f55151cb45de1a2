"""Writes a Keras model in each deployment format, and loads the file again with that format's own runtime.

`pipeline/saving/` is the main caller. It writes each file with `write_signatures`, loads it with `load`, and validates
the resulting `Runner`. Importing this package imports neither TensorFlow nor PyTorch.
"""

from transplant.export.formats.table import (
    Format,
    blame,
    check_holds_several_signatures,
    check_needs_no_generation,
    check_request,
    describe_renamings,
    format_of,
    load,
    write,
    write_signatures,
)
from transplant.export.options import Options, PortNames
from transplant.export.runner import Runner

__all__ = [
    "Format",
    "Options",
    "PortNames",
    "Runner",
    "blame",
    "check_holds_several_signatures",
    "check_needs_no_generation",
    "check_request",
    "describe_renamings",
    "format_of",
    "load",
    "write",
    "write_signatures",
]
