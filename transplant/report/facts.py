"""The report as JSON."""

import json
import math
from dataclasses import asdict

from transplant._support.trees import map_leaves
from transplant.parity.findings import Comparison, GradientError
from transplant.report.report import Report

VERSION = 1


def to_json(report: Report) -> str:
    """JSON has no infinity, so an error that is no finite number is null."""

    def judged(row: Comparison | GradientError) -> dict[str, object]:
        return {**asdict(row), "passed": row.passed}

    facts = {
        "version": VERSION,
        "passed": report.passed,
        "tolerance": report.tolerance,
        "oracle": report.oracle,
        "ports": [asdict(port) for port in report.ports],
        "outputs": report.outputs,
        "comparisons": [judged(row) for row in report.comparisons],
        "near_ties": report.near_ties,
        "details": report.details,
        "missed_targets": report.missed_targets,
        "notes": report.notes,
        "diagnosis": report.diagnosis or None,
        "first_differing": report.culprit and asdict(report.culprit),
        "layers": [asdict(layer) for layer in report.layers],
        "gradients": [judged(row) for row in report.gradients],
    }
    return json.dumps(
        map_leaves(facts, float, lambda number: number if math.isfinite(number) else None), indent=1, allow_nan=False
    )
