"""Seven of the speed benchmark's models on LiteRT's GPU accelerator, from each converter. It needs a Vulkan driver.

The peers' files are those of `python -m benchmarks.speed`, made with their default settings.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter

import transplant
from benchmarks.coverage.runner import NotRun
from benchmarks.speed import models
from benchmarks.speed.processes import ROOT, Bench
from transplant.export.isolation import isolated
from transplant.export.lite.runtime import gpu

MODELS = ("resnet50", "mobilenet_v3_large", "efficientnet_b0", "convnext_tiny", "vit_b_32", "unet_resnet18", "enet")
STEPS = {"transplant": (), "litert-torch": ("litert_torch",), "onnx2tf": ("onnx", "onnx2tf")}


def names() -> list[str]:
    return [f"{model}/{converter}" for model in MODELS for converter in STEPS]


def _file(model: str, converter: str, folder: Path) -> Path:
    if converter == "transplant":
        result = transplant.convert(models.build(model), (models.example(model),))
        result.save(folder / "m.tflite", target="gpu", gpu_precision="float32")
        return folder / "m.tflite"
    bench = Bench(ROOT / "build" / "speed", "python3.12", os.cpu_count() or 1)
    if any("failed" in bench.convert(step, model) for step in STEPS[converter]):
        raise NotRun("does not convert")
    return bench.folder(model) / f"{converter}.tflite"


def check(name: str) -> str:
    """Returns the rms error in float32."""
    model, converter = name.split("/")
    with torch.no_grad():
        expected = models.build(model)(images := models.example(model))
    with tempfile.TemporaryDirectory() as folder:
        path = _file(model, converter, Path(folder))
        ((key, ports),) = Interpreter(str(path)).get_signature_list().items()
        given = {ports["inputs"][0]: images.permute(0, 2, 3, 1).contiguous().numpy()}
        opened = isolated(gpu.open_file, path, False)
        if not opened.has_driver:
            raise NotRun("no driver")
        if opened.rejections:
            raise transplant.UnsupportedError(" ".join(opened.rejections))
        results = isolated(gpu.run, key, given)
    (got,), wanted = results.values(), expected.movedim(1, -1).numpy()
    error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    assert error <= 0.01, f"rms error {error:.1e}"
    return f"{error:.0e}"
