"""Runs a suite's cases in a worker process, and stores their results."""

import json
import re
import tempfile
import time
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from benchmarks.coverage.worker import OverTheCap, Worker, WorkerDied

RESULTS = Path(__file__).parent / "results"
SHORTFALLS = ("refused", "wrong", "crash", "over the cap", "not run")
LEFT_OUT = "left out"
# These end the remark of a passed case whose comparison was weaker than usual.
AT_THE_EXAMPLES_SIZES = "; compared at the example's sizes"
OWN_CHECK_ONLY = "; random, so compared by transplant's own check only"


class NotRun(Exception):
    """The case has no result that could be compared here. It counts as not passed."""


class LeftOut(Exception):
    """PyTorch cannot build the case, so it is none."""


def load(suite: str) -> dict[str, list[str]]:
    """Each case's verdict and reason."""
    path = RESULTS / f"{suite}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def store(suite: str, results: Mapping[str, object]) -> None:
    RESULTS.mkdir(exist_ok=True)
    rows = (f" {json.dumps(name)}: {json.dumps(result)}" for name, result in sorted(results.items()))
    (RESULTS / f"{suite}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


def _verdict(suite: Any, name: str) -> list[str]:
    from transplant import InternalError, ParityError, TransplantError

    try:
        remark = suite.check(name)
    except LeftOut:
        return [LEFT_OUT, ""]
    except NotRun as problem:
        return ["not run", _reason(problem)]
    except ParityError as problem:
        reason = _reason(str(problem).splitlines()[0])
        return ["not run" if "is hidden by its own rounding noise" in reason else "wrong", reason]
    except AssertionError as problem:
        return ["wrong", _reason(problem)]
    except InternalError as problem:
        return ["crash", _reason(problem)]
    except TransplantError as problem:
        return ["refused", _reason(problem)]
    except Exception as problem:
        traceback.print_exc()
        return ["crash", _reason(f"{type(problem).__name__}: {problem}")]
    return ["passed", remark or ""]


def _reason(problem: object) -> str:
    """One line, without this machine's folders."""
    text = re.sub(rf"{re.escape(tempfile.gettempdir())}/\w+/", "", str(problem))
    words = text.split("\nAdd each with")[0].split()
    return " ".join(word.split("site-packages/")[-1].replace(f"{Path.cwd()}/", "") for word in words)[:400]


def run(suite: str, names: list[str], again: Collection[str], seconds: int, gigabytes: float) -> None:
    worker = Worker(f"{__package__}.{suite}", seconds, gigabytes)
    cases: list[str] = worker.call("names")
    if unknown := set(names) - set(cases):
        raise SystemExit(f"{suite} has no case {', '.join(sorted(unknown))}")
    known = load(suite)
    for name in names or [it for it in cases if it not in known or known[it][0] in again]:
        start = time.monotonic()
        try:
            result = worker.call(_verdict, name)
        except OverTheCap as problem:
            result = ["over the cap", str(problem)]
        except WorkerDied as problem:
            result = ["crash", str(problem)]
        print(f"{result[0]:13}{name:44}{time.monotonic() - start:5.0f} s  {result[1]}", flush=True)
        store(suite, {it: old for it, old in load(suite).items() if it in cases} | {name: result})
        if result[0] == "crash":
            worker.stop()
    worker.stop()
