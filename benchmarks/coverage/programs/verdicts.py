"""What the judge can say about a program. This module imports no framework."""

import re
from enum import StrEnum
from typing import NamedTuple


class Verdict(StrEnum):
    PASSED = "passed"
    REFUSED = "refused"
    CHECK_FAILED = "check failed"  # transplant's own parity check stopped the conversion.
    FILE_FAILS = "file fails"  # A saved file raises an error where PyTorch gives a result.
    WRONG = "wrong"
    INTERNAL_ERROR = "internal error"
    OVER_THE_CAP = "over the cap"
    LEFT_OUT = "left out"  # PyTorch rejects the example, so there is nothing to convert.


class Finding(NamedTuple):
    verdict: Verdict
    reason: str = ""

    def cause(self) -> str:
        """Returns the start of the reason without locations, names and numbers, so that like findings are equal."""
        return re.sub(r"\S+\.py:\d+|'[^']*'|`[^`]*`|\d+", "_", self.reason)[:90]
