"""The report as JSON."""

import json
import math
from dataclasses import asdict
from typing import Any

from transplant.nested import map_leaves
from transplant.parity.report import Report

VERSION = 1


def to_json(report: Report) -> str:
    """JSON has no infinity, so an error that is no finite number is null."""

    def judged(row: Any) -> dict[str, Any]:
        return {**asdict(row), "passed": row.passed}

    facts = {
        "version": VERSION,
        "passed": report.passed,
        "oracle": report.oracle,
        "ports": [asdict(it) for it in report.ports],
        "outputs": report.outputs,
        "comparisons": [judged(it) for it in report.comparisons],
        "near_ties": report.near_ties,
        "details": report.details,
        "notes": report.notes,
        "diagnosis": report.diagnosis or None,
        "first_differing": report.culprit and asdict(report.culprit),
        "layers": [asdict(it) for it in report.layers],
        "gradients": [judged(it) for it in report.gradients],
    }
    return json.dumps(map_leaves(facts, float, lambda it: it if math.isfinite(it) else None), indent=1, allow_nan=False)
