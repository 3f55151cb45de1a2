"""A .tflite file as a C array, with its header, for a device that has no file system."""

import contextlib
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from transplant._support.files import temporary_folder
from transplant._support.stamps import stamped
from transplant.export.formats import tflite
from transplant.export.lite.serialize.summary import operators
from transplant.export.lite.targets.micro_kernels import resolver_lines
from transplant.export.options import Names, Signature, Target
from transplant.export.runner import Runner

pipeline = tflite.pipeline
_ROW = 16


def write(path: Path, signature: Signature) -> list[list[str]]:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        lines = tflite.write(flat := Path(folder, "model.tflite"), signature)
        content = flat.read_bytes()
    name = re.sub(r"\W", "_", f"g_{path.stem}", flags=re.ASCII)
    declared = f"extern const unsigned char {name}[];\nextern const unsigned int {name}_len;\n"
    names = [name for name, _, _ in operators(content)]
    advice = (
        "".join(f"// {line}\n" for line in resolver_lines(names)) if signature.options.target == Target.MICRO else ""
    )
    rows = (
        "  0x" + content[start : start + _ROW].hex(",").replace(",", ", 0x") + ",\n"
        for start in range(0, len(content), _ROW)
    )
    array = f"alignas(16) const unsigned char {name}[] = {{\n{''.join(rows)}}};\n"
    texts = {
        path: f"{declared}\n{array}const unsigned int {name}_len = {len(content)};\n",
        path.with_suffix(".h"): f"#pragma once\n\n{advice}{declared}",
    }
    for file, text in texts.items():
        file.write_text(stamped(text, "//"), encoding="utf-8")
    return lines


def content_of(path: Path) -> bytes:
    numbers = path.read_bytes().partition(b"= {")[2].partition(b"}")[0]
    return bytes.fromhex(numbers.decode().replace("0x", "").replace(",", ""))


def load(path: Path, names: Names, key: str) -> Runner:
    with contextlib.ExitStack() as stack:
        flat = stack.enter_context(temporary_folder(f"the model in {path.name}")) / "model.tflite"
        flat.write_bytes(content_of(path))
        runner = tflite.load(flat, names, key)
        stack.callback(runner.close)
        return replace(runner, close=stack.pop_all().close)
