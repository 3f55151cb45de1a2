"""Writes a Keras model in each deployment format, and loads the file again with that format's own runtime."""

from transplant.export.formats import Format, check_request, format_of, load, write
from transplant.export.options import Options
from transplant.export.runner import Runner

__all__ = ["Format", "Options", "Runner", "check_request", "format_of", "load", "write"]
