"""Writes the stored results into docs/reference/coverage.md, and the list of types into operators.md."""

import textwrap
from collections import Counter

from benchmarks.coverage import runner
from benchmarks.coverage.programs.verdicts import Verdict
from benchmarks.speed.pages import DOCS, fill
from transplant.cli import catalogue

SUITES = {
    "opinfo": "[OpInfo operators](#pytorch-operators) that transplant aims to support",
    "opinfo_rest": "The other OpInfo operators",
    "timm": "[timm families](#timm-and-torchvision)",
    "gpu": "timm families on the [GPU accelerator](#the-gpu-accelerator)",
    "runtimes": "timm families",
    "transformers": "[transformers architectures](#transformers)",
    "generation": "Causal language models, [generating](#generation)",
    "torchvision": "torchvision families",
    "detection": "The networks inside torchvision's [detectors](#real-code)",
}
# These suites run each model in several places, and have a row for each. A case's name begins with the key.
_PLACES = {
    "runtimes": {"tfjs/": "in [TensorFlow.js](browser.md)", "jax/": "on [Keras' JAX backend](backends.md)"},
    "generation": {"tflite/": "from a `.tflite` file", "litertlm/": "in [LiteRT-LM](litert-lm.md)"},
}
_NO_INPUTS = "cannot infer valid inputs"
PEERS = "gpu_peers"  # has a table of its own
PROGRAMS = "programs"  # Only its tally is stored.


def _row(title: str, *suites: str, prefix: str = "") -> str:
    results = (case for suite in suites for case in runner.load(suite).items())
    counts = Counter(verdict for name, (verdict, _) in results if name.startswith(prefix))
    del counts[runner.LEFT_OUT]
    total, others = counts.total(), " | ".join(str(counts[it]) for it in runner.SHORTFALLS)
    return f"| {title} | {total} | {counts['passed']} ({counts['passed'] / total:.1%}) | {others} |"


def _summary() -> str:
    headings = ["Suite", "Cases", "Passed", *map(str.capitalize, runner.SHORTFALLS)]
    rows = [f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
    for suite, title in SUITES.items():
        if suite in _PLACES:
            for prefix, where in _PLACES[suite].items():
                if any(name.startswith(prefix) for name in runner.load(suite)):
                    rows.append(_row(f"{title} {where}", suite, prefix=prefix))
        elif runner.load(suite):
            rows.append(_row(title, suite))
            if suite == "opinfo_rest":
                rows.append(_row("All OpInfo operators together", "opinfo", suite))
    return "\n".join(rows)


def _formulas() -> str:
    counts = {
        name: remark.split(" of ") for name, (verdict, remark) in runner.load("timm").items() if verdict == "passed"
    }
    shares = {name.partition("/")[0]: int(some) / int(all_) for name, (some, all_) in counts.items()}
    over = ", ".join(f"`{family}` ({share:.0%})" for family, share in shares.items() if share > 0.1)
    few = sum(share <= 0.1 for share in shares.values())
    sentence = f"In {few} of timm's {len(runner.load('timm'))} families, at most 10% of the layers are formulas."
    return textwrap.fill(f"{sentence} The others are {over}." if over else sentence, 120)


def _transformers() -> str:
    results = runner.load("transformers").values()
    counts = Counter("no inputs" if _NO_INPUTS in reason else verdict for verdict, reason in results)
    run = counts.total() - counts[runner.LEFT_OUT] - counts["no inputs"]
    same_sizes = sum(remark.endswith(runner.AT_THE_EXAMPLES_SIZES) for _, remark in results)
    random = sum(remark.endswith(runner.OWN_CHECK_ONLY) for _, remark in results)
    return textwrap.fill(
        f"Of the {counts.total()} architectures, {counts[runner.LEFT_OUT]} cannot be built in this way, "
        "and are not in the table. "
        f"For another {counts['no inputs']}, PyTorch rejects every input that the suite tries, because the model needs "
        "special inputs or its reduced sizes do not fit together. The table counts these as refused. "
        f"Of the {run} architectures that run in PyTorch, {counts['passed']} pass ({counts['passed'] / run:.1%}). "
        f"Of those, {same_sizes} were compared at the example's sizes, because PyTorch rejects the new inputs. "
        f"Another {random} draw random numbers, and were compared by transplant's own check only.",
        120,
    )


def _peers() -> str:
    words = {"passed": "yes", "refused": "no", "not run": "{}", "wrong": "no: {}"}
    rows: dict[str, dict[str, str]] = {}
    for name, (verdict, remark) in runner.load(PEERS).items():
        model, converter = name.split("/")
        rows.setdefault(model, {})[converter] = words.get(verdict, "does not run").format(remark)
    columns = ("transplant", "litert-torch", "onnx2tf")
    lines = [["Model", *columns], ["---"] * 4, *([model, *map(row.get, columns)] for model, row in rows.items())]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _programs() -> str:
    tally = runner.load(PROGRAMS)
    if not tally:
        return "No run is recorded."
    start, stop = tally["seeds"]
    counts = {verdict: tally.get(verdict, 0) for verdict in Verdict}
    share = counts[Verdict.PASSED] / (stop - start - counts[Verdict.LEFT_OUT])
    cells = {"Seeds": f"`{start}:{stop}`"} | {verdict.capitalize(): str(count) for verdict, count in counts.items()}
    cells["Passed"] += f" ({share:.1%})"
    return "\n".join(f"| {' | '.join(row)} |" for row in (cells, ["---"] * len(cells), cells.values()))


def rewrite_docs() -> str:
    """Fills the marked parts of the pages, and returns the summary."""
    sections = {
        "summary": _summary(),
        "formulas": _formulas(),
        "transformers": _transformers(),
        "peers": _peers(),
        "programs": _programs(),
    }
    fill(DOCS / "reference/coverage.md", sections)
    fill(DOCS / "reference/operators.md", {"types": catalogue.markdown_table()})
    return sections["summary"]
