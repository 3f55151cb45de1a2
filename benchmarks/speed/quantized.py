"""Quantizes a pretrained resnet18 from the command line: python -m benchmarks.speed.quantized RECORD."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from PIL import Image

from transplant.export.lite.serialize.summary import operators

MODEL = "resnet18.a1_in1k"
CALIBRATED, HELD_OUT = 32, 100


def crops(count: int) -> Any:
    """Random crops of the one photograph that matplotlib ships, normalized as the model was trained."""
    torch.manual_seed(0)
    photograph = Image.open(cbook.get_sample_data("grace_hopper.jpg"))
    crop = timm.data.create_transform(224, is_training=True, scale=(0.2, 1.0))
    return torch.stack([crop(photograph) for _ in range(count)])


def measure(folder: Path) -> dict[str, Any]:
    images = crops(CALIBRATED + HELD_OUT)
    np.savez(folder / "samples.npz", image=images[:CALIBRATED].numpy())
    checkpoint = hf_hub_download(f"timm/{MODEL}", "model.safetensors")
    with torch.inference_mode():
        wanted = timm.create_model(MODEL, checkpoint_path=checkpoint).eval()(images[CALIBRATED:]).numpy()
    figures = {}
    for kind, flags in (("float32", []), ("int8", ["--quantize", "int8", "--inputs", "samples.npz"])):
        path = folder / f"{kind}.tflite"
        command = [Path(sys.executable).with_name("transplant"), "convert", checkpoint, "resnet18", "-o", path.name]
        path.unlink(missing_ok=True)
        subprocess.run([*command, "--static", *flags], cwd=folder, check=True)
        run = Interpreter(str(path)).get_signature_runner()
        found = np.concatenate([run(image=x[None].permute(0, 2, 3, 1).numpy())["logits"] for x in images[CALIBRATED:]])
        types = [
            subgraph.Tensors(operator.Outputs(0)).Type()
            for name, operator, subgraph in operators(path.read_bytes())
            if name not in ("QUANTIZE", "DEQUANTIZE")
        ]
        figures[kind] = {
            "mb": path.stat().st_size / 1e6,
            "kernels": len(types),
            "integer_kernels": types.count(schema.TensorType.INT8),
            "agreement_percent": 100 * float(np.mean(found.argmax(1) == wanted.argmax(1))),
        }
    return figures


if __name__ == "__main__":
    record = Path(sys.argv[1])
    record.write_text(json.dumps(measure(record.parent)))
