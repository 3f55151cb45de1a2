"""Judges generated programs. A PROGRAM is a seed, or a file in the form that `show` prints."""

import argparse
import functools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from benchmarks.coverage import runner, table
from benchmarks.coverage.programs.generator import generate
from benchmarks.coverage.programs.shrinker import shrink
from benchmarks.coverage.programs.verdicts import Finding, Verdict
from benchmarks.coverage.worker import OverTheCap, Worker, WorkerDied

_FAULTS = (Verdict.WRONG, Verdict.INTERNAL_ERROR)


def _programs(text: str) -> list[str]:
    """Expands `START:STOP` into its seeds."""
    start, colon, stop = text.partition(":")
    if colon and start.isdigit() and stop.isdigit():
        return [str(seed) for seed in range(int(start), int(stop))]
    if text.isdigit() or Path(text).is_file():
        return [text]
    raise argparse.ArgumentTypeError(f"'{text}' is not a seed, a range such as 0:100, or a file")


def _source(program: str) -> str:
    return generate(int(program)) if program.isdigit() else Path(program).read_text()


def _judge(worker: Worker, source: str) -> Finding:
    try:
        return worker.call("judge", source)
    except OverTheCap as problem:
        return Finding(Verdict.OVER_THE_CAP, str(problem))
    except WorkerDied as problem:
        return Finding(Verdict.INTERNAL_ERROR, str(problem))


def _run(programs: list[str], workers: list[Worker]) -> Counter[Verdict]:
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def judge_one(program: str) -> Finding:
        worker = idle.get()
        try:
            finding = _judge(worker, _source(program))
        finally:
            idle.put(worker)
        if finding.verdict is not Verdict.PASSED:
            print(f"{program:>8}  {finding.verdict:16}{finding.reason}", flush=True)
        return finding

    start = time.monotonic()
    with ThreadPoolExecutor(len(workers)) as pool:
        findings = list(pool.map(judge_one, programs))
    print(f"\n{len(findings)} programs in {time.monotonic() - start:.0f} s. The commonest refusals:")
    for cause, count in Counter(it.cause() for it in findings if it.verdict is Verdict.REFUSED).most_common(10):
        print(f"{count:8}  {cause}")
    tally = Counter(it.verdict for it in findings)
    print(", ".join(f"{tally[verdict]} {verdict}" for verdict in Verdict))
    if counted := tally.total() - tally[Verdict.LEFT_OUT]:
        print(f"{tally[Verdict.PASSED] / counted:.1%} of the {counted} programs that PyTorch runs convert.")
    return tally


def _shrink(program: str, worker: Worker) -> None:
    judge = functools.cache(functools.partial(_judge, worker))
    source = _source(program)
    first = judge(source)

    def has_fault(candidate: str) -> bool:
        # A wrong result may change its size and its call. Any other finding must keep its cause.
        found = judge(candidate)
        return found.verdict is first.verdict and (first.verdict is Verdict.WRONG or found.cause() == first.cause())

    if first.verdict not in (Verdict.PASSED, Verdict.LEFT_OUT):
        source = shrink(source, has_fault)
    print(f"# {program}: {judge(source).verdict}. {judge(source).reason}\n{source}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage.programs", description=__doc__)
    parser.add_argument("action", choices=["run", "show", "shrink"])
    parser.add_argument("programs", nargs="+", type=_programs, metavar="PROGRAM", help="also START:STOP, without STOP")
    parser.add_argument("--jobs", type=int, default=1, help="the number of worker processes for `run`")
    parser.add_argument("--record", action="store_true", help="store the tally of one range, and rewrite the docs")
    parser.add_argument("--seconds", type=int, default=120, help="the cap on processor time for one program")
    parser.add_argument("--gigabytes", type=float, default=8, help="the memory cap of a worker")
    options = parser.parse_args()
    programs = [program for group in options.programs for program in group]
    is_one_range = len(options.programs) == 1 and len(programs) > 1
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.record and not (options.action == "run" and is_one_range):
        parser.error("--record needs `run` and one range of seeds")

    if options.action == "show":
        print("\n".join(map(_source, programs)), end="")
        return 0
    workers = [Worker(f"{__package__}.judge", options.seconds, options.gigabytes) for _ in range(options.jobs)]
    try:
        if options.action == "shrink":
            for program in programs:
                _shrink(program, workers[0])
            return 0
        tally = _run(programs, workers)
    finally:
        for worker in workers:
            worker.stop()
    if options.record:
        runner.store(table.PROGRAMS, {"seeds": [int(programs[0]), int(programs[-1]) + 1], **tally})
        table.rewrite_docs()
    return int(any(tally[verdict] for verdict in _FAULTS))


if __name__ == "__main__":
    raise SystemExit(main())
