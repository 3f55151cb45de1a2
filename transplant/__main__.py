"""Runs the command line for `python -m transplant`."""

from transplant.cli import run

run()
