"""python -m benchmarks.scaling: how the time to a checked .keras file grows with a spec's length."""

import tempfile
import time
from pathlib import Path

import torch

import transplant

SPEC = """
inputs: {x: {shape: [batch, 8]}}
blocks:
  Step:
    layers: [{name: fc, type: Linear}, {type: Tanh}, {type: add, other: x}]
layers: [{name: $i, type: Step, repeat: %d}]
"""


def seconds(layers: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, config = Path(folder, "model.pth"), Path(folder, "config.yaml")
        torch.save({f"{index}.fc.weight": torch.randn(8, 8) / 1000 for index in range(layers // 3)}, checkpoint)
        config.write_text(SPEC % (layers // 3))
        start = time.process_time()
        transplant.convert_checkpoint(checkpoint, config).save(Path(folder, "model.keras"))
        return time.process_time() - start


if __name__ == "__main__":
    seconds(3)  # the imports
    short, long = seconds(300), seconds(3000)
    print(f"300 layers: {short:.1f} s of CPU; 3,000 layers: {long:.1f} s; ratio {long / short:.1f}")
