"""Installs the peers and writes each contender's file. Whatever the cache folder already holds is kept."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.processes import ROOT, environment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 1280  # This leaves room for a padded chunk and for the new tokens after the longest prompt.
LLAMA_CPP = "llama.cpp=9222=cpu_*"
# litert-torch's exporter of language models needs TensorFlow, and cannot be imported with transformers 5.27.
PEER_REQUIREMENTS = ["litert-torch==0.10.0", "torch==2.14.1", "tensorflow==2.22.1", "transformers==5.12.1", "gguf"]


@dataclass(frozen=True)
class BenchmarkFiles:
    """The paths in the cache folder."""

    cache: Path

    @property
    def our_bundle(self) -> Path:
        return self.cache / "transplant.litertlm"

    @property
    def our_tflite(self) -> Path:
        return self.cache / "transplant.tflite"

    @property
    def peer_bundle(self) -> Path:
        return self.cache / "litert_torch.litertlm"

    @property
    def gguf(self) -> Path:
        return self.cache / "q8_0.gguf"

    @property
    def llama_bench(self) -> Path:
        return self.cache / "environments" / "llama.cpp" / "bin" / "llama-batched-bench"

    def missing(self) -> list[Path]:
        paths = self.our_bundle, self.our_tflite, self.peer_bundle, self.gguf, self.llama_bench
        return [path for path in paths if not path.exists()]


def prepare_peers(files: BenchmarkFiles) -> None:
    if not files.llama_bench.exists():
        _run(["micromamba", "create", "-qy", "-p", files.llama_bench.parents[1], "-c", "conda-forge", LLAMA_CPP])
    for path in (files.peer_bundle, files.gguf):
        if not path.exists():
            python = environment(files.cache / "environments" / "litert-torch", PEER_REQUIREMENTS)
            _run([python, "-m", "benchmarks.decoding.peer_files", MODEL, CONTEXT, path])


def prepare_ours(files: BenchmarkFiles, again: bool) -> None:
    paths = [path for path in (files.our_bundle, files.our_tflite) if again or not path.exists()]
    if paths:
        import transplant

        bundle = transplant.convert_pretrained(f"hf:{MODEL}", generate=True, context=CONTEXT)
        for path in paths:
            bundle.save(path, quantize="dynamic")


def _run(command: list[object]) -> None:
    try:
        subprocess.run(list(map(str, command)), cwd=ROOT, check=True)
    except (OSError, subprocess.CalledProcessError) as problem:
        raise SystemExit(f"Cannot prepare the peers: {problem}") from problem
