"""Implements `--verbose`, and `--report` and `--json`, whose files are written whether the check passes or fails."""

import contextlib
import logging
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from transplant._support.files import staging
from transplant.cli import terminal
from transplant.cli.arguments import STANDARD_OUTPUT
from transplant.errors import ParityError, TransplantError
from transplant.report.report import Report
from transplant.report.summary_view import DEFAULT_WIDTH

_log = logging.getLogger("transplant")


def report_paths(options: Namespace) -> list[Path]:
    """Returns the files that `--report` and `--json` name."""
    return [path for path in (options.report, options.json) if path not in (None, STANDARD_OUTPUT)]


def run_and_report(options: Namespace, work: Callable[[], Report], model_files: list[Path]) -> str:
    """Does a command's work, writes its report as the flags ask, and returns the text for standard output.

    With a bare `--json`, standard output holds nothing but the JSON. The text report then goes to standard error, and
    so does anything that the model's own code prints.

    Args:
        model_files: The files that `work` writes if it succeeds, for the last line of the text.
    """
    prints_json = options.json == STANDARD_OUTPUT
    try:
        with contextlib.redirect_stdout(sys.stderr) if prints_json else contextlib.nullcontext():
            report = work()
    except ParityError as failure:
        if failure.report is None:
            raise
        try:
            last_lines = _list_written(_write_reports(options, failure.report))
        except TransplantError as problem:  # The failed check matters more, so it keeps the exit status.
            last_lines = [f"error: {problem}"]
        if prints_json:
            terminal.show(failure.report.to_json(), sys.stdout)
        raise ParityError("\n".join([str(failure), *last_lines]), failure.report) from failure

    text = _render(report, options)
    try:
        report_files = _write_reports(options, report)
    except TransplantError as problem:  # The model's files are in place by now, and the user should know.
        raise TransplantError("\n".join([str(problem), text, *_list_written(model_files)])) from problem
    text = "\n".join([text, *_list_written(model_files + report_files)])
    if prints_json:
        terminal.show(text, sys.stderr)
        return report.to_json()
    return text


def describe_failure(failure: ParityError, options: Namespace) -> str:
    """Returns the error's message, with the report in it rendered as the flags and the terminal ask."""
    if failure.report is None:
        return str(failure)
    return str(failure).replace(str(failure.report), _render(failure.report, options), 1)


def _render(report: Report, options: Namespace) -> str:
    """Returns the summary or the full report. Some commands that print a report have no `--verbose`."""
    return report.to_text(getattr(options, "verbose", False), terminal.columns() or DEFAULT_WIDTH)


def _write_reports(options: Namespace, report: Report) -> list[Path]:
    """Writes both report files or neither, and returns their paths."""
    paths = report_paths(options)
    with staging() as stage:
        for path in paths:
            _log.info("Writing %s", path)
            text = report.to_json() + "\n" if path == options.json else report.to_html()
            stage(path).write_text(text, encoding="utf-8")
    return paths


def _list_written(paths: list[Path]) -> list[str]:
    """Returns the line "Wrote a, b", or no line if there are no paths."""
    return [f"Wrote {', '.join(map(str, paths))}"] if paths else []
