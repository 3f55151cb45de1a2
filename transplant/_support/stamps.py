"""A digest in a file tells transplant's own, unchanged output from a person's work.

A text file has it on its first line, and a binary file in its last bytes.
"""

import hashlib
import os
import re
from pathlib import Path
from typing import BinaryIO

from transplant.errors import TransplantError

_STAMP = " transplant replaces this file only while it is unedited: "
PREFIX = f"#{_STAMP}"
CHECKPOINT_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".tar", ".safetensors")
_HEAD_BYTES = 4096
_TRAILER, _DIGEST_LENGTH = b"transplant:", 16
_ZIP_END, _ZIP_END_LENGTH = b"PK\x05\x06", 22  # The last record of a zip archive ends in its comment's length.
_CHUNK_BYTES = 1 << 20


def stamped(text: str, comment: str = "#") -> str:
    return f"{comment}{_STAMP}{hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]}\n{text}"


def check_replaceable(path: Path, force: bool) -> None:
    """Before a text file is written there."""
    if not path.is_file() or not path.stat().st_size:
        return
    comment = "//" if path.suffix in (".cc", ".h") else "#"
    try:
        with path.open(encoding="utf-8", errors="replace") as file:  # any line ending reads as the one written
            text = file.read(_HEAD_BYTES)
            text += file.read() if text.startswith(comment + _STAMP) else ""
    except OSError as problem:
        raise TransplantError(f"Cannot read {path}: {problem.strerror}.") from problem
    if text == stamped(text.partition("\n")[2], comment):
        return
    if "\0\0\0\0" in text or path.resolve().suffix in CHECKPOINT_SUFFIXES:
        raise TransplantError(f"{path} is a checkpoint or other data, so it is never replaced. Choose another name.")
    if not force:
        history = (
            "was edited after transplant wrote it"
            if text.startswith(comment + _STAMP)
            else "is not a file that transplant wrote"
        )
        raise TransplantError(f"{path} {history}, so it is not replaced. Choose another name, or pass --force.")


def stamp_binary(path: Path) -> None:
    """Appends the digest to a zip archive, as its comment, or to an HDF5 or TFLite file, whose readers ignore it."""
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _ZIP_END_LENGTH, 0))
        if file.read().startswith(_ZIP_END):
            file.seek(size - 2)
            file.write((len(_TRAILER) + _DIGEST_LENGTH).to_bytes(2, "little"))
        file.write(_TRAILER + _digest(file, size))


def check_unnamed(path: Path, force: bool, advice: str) -> None:
    """Refuses to replace a binary file that the user did not name, unless it is transplant's unchanged output."""
    if force or not path.is_file() or not path.stat().st_size:
        return
    try:
        with path.open("rb") as file:
            size = file.seek(max(path.stat().st_size - len(_TRAILER) - _DIGEST_LENGTH, 0))
            trailer = file.read()
            if not trailer.startswith(_TRAILER):
                history = "is not marked as transplant's own output"
            elif trailer != _TRAILER + _digest(file, size):
                history = "was changed after transplant wrote it"
            else:
                return
    except OSError as problem:
        raise TransplantError(f"Cannot read {path}: {problem.strerror}.") from problem
    raise TransplantError(f"{path} {history}, so it is not replaced. {advice}, or pass --force.")


def _digest(file: BinaryIO, size: int) -> bytes:
    """Of the file's first `size` bytes. It leaves the position after them."""
    digest = hashlib.sha256()
    for start in range(file.seek(0), size, _CHUNK_BYTES):
        digest.update(file.read(min(_CHUNK_BYTES, size - start)))
    return digest.hexdigest()[:_DIGEST_LENGTH].encode()


def is_shard(path: Path) -> bool:
    """By its name, as in `model-00001-of-00002.safetensors`."""
    return bool(re.search(r"-\d+-of-\d+", path.name))
