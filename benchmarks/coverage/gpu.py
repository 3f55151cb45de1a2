"""timm's families again, saved for the GPU and run on LiteRT's accelerator. It needs a Vulkan driver."""

import re
import tempfile
from pathlib import Path

import torch

import transplant
from benchmarks.coverage.judging import FITTED_ON_EIGHT, awakened
from benchmarks.coverage.runner import NotRun
from benchmarks.coverage.timm import model_of, names

__all__ = ["check", "names"]


def check(name: str) -> str:
    """Returns the errors in both precisions. A file that is not kept for float16 has `inf` there."""
    chosen, model, shape = model_of(name)
    awakened(model, (torch.randn(8 if chosen in FITTED_ON_EIGHT else 1, *shape),))
    result = transplant.convert(model, (torch.randn(1, *shape),), [(1, *shape)])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "m.tflite")
        try:
            result.save(path, target="gpu")
        except transplant.ParityError:
            result.save(path, target="gpu", gpu_precision="float32")
    (line,) = (line for line in result.report.details[str(path)] if line.startswith("GPU accelerator"))
    if not (errors := re.search(r"rms error (\S+) in float32(?:, and (\S+) in)?", line)):
        raise NotRun(line)
    assert float(errors[1]) <= 1e-3, line
    return f"{errors[1]} {errors[2] or 'inf'}"
