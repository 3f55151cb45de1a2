"""python -m benchmarks.decoding: distilgpt2's tokens a second, from .tflite files and from transformers."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import transformers

import transplant
from transplant.export.generating.generator import Generator

NAME, TOKENS, ROUNDS = "distilbert/distilgpt2", 64, 5
PROMPT = "The old lighthouse keeper opened the door and"


def _seconds(work, *args, **kwargs) -> float:
    start = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - start


def _one_token_at(position: int, path: Path) -> float:
    texts = Generator(path).texts({"input_ids": np.arange(position)[None] + 9}, max_new_tokens=22)
    return statistics.median([_seconds(next, texts) for _ in range(22)][2:])


def main(folder: Path) -> None:
    transformers.logging.set_verbosity_error()
    bundle, files = transplant.convert_pretrained(f"hf:{NAME}", generate=True), {}
    for quantize in (None, "dynamic"):
        bundle.save(files.setdefault(quantize or "float32", folder / f"{quantize}.tflite"), quantize=quantize)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt").input_ids
    print("File | Tokens a second, over transformers' | A token's time at 256 and 896, over that at 16")
    for name, path in files.items():
        assert transplant.generate(path, TOKENS, input_ids=ids).shape[1] == ids.shape[1] + TOKENS
        ratios = [
            _seconds(model.generate, ids, max_new_tokens=TOKENS, min_new_tokens=TOKENS)
            / _seconds(transplant.generate, path, TOKENS, input_ids=ids)
            for _ in range(ROUNDS)
        ]
        first, *later = (_one_token_at(position, path) for position in (16, 256, 896))
        print(f"{name} | {statistics.median(ratios):.2f} |", *(f"{one / first:.2f}" for one in later), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
