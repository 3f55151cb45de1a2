"""Stamps output files with a digest of their content, so that transplant never overwrites a user's work.

A file whose stamp still matches is transplant's own, unedited output, and may be replaced. A text file has the
stamp on its first line, and a binary file in its last bytes.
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
_TRAILER = b"transplant:"  # It precedes the digest at the end of a binary file.
_DIGEST_LENGTH = 16
# The last record of a zip archive begins with this signature, and ends in the length of the archive's comment.
_ZIP_END = b"PK\x05\x06"
_ZIP_END_LENGTH = 22
_CHUNK_BYTES = 1 << 20


def stamped(text: str, comment: str = "#") -> str:
    """Return the text after a first line that holds its digest. `comment` is the format's comment sign."""
    return f"{comment}{_STAMP}{hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]}\n{text}"


def check_replaceable(path: Path, force: bool) -> None:
    """Refuse to write a text file over a file that the user has written or edited.

    `force` allows it, unless the existing file is a checkpoint or other binary data.
    """
    if not path.is_file() or not path.stat().st_size:
        return
    comment = "//" if path.suffix in (".cc", ".h") else "#"
    try:
        # Text mode normalizes line endings, so a change of those does not count as an edit.
        with path.open(encoding="utf-8", errors="replace") as file:
            text = file.read(_HEAD_BYTES)
            has_stamp = text.startswith(comment + _STAMP)
            if has_stamp:
                text += file.read()
    except OSError as problem:
        raise TransplantError(f"Cannot read {path}: {problem.strerror}.") from problem
    if text == stamped(text.partition("\n")[2], comment):
        return
    if "\0\0\0\0" in text or path.resolve().suffix in CHECKPOINT_SUFFIXES:
        raise TransplantError(f"{path} is a checkpoint or other data, so it is never replaced. Choose another name.")
    if not force:
        history = "was edited after transplant wrote it" if has_stamp else "is not a file that transplant wrote"
        raise TransplantError(f"{path} {history}, so it is not replaced. Choose another name, or pass --force.")


def stamp_binary(path: Path) -> None:
    """Append the digest to a binary file.

    In a zip archive it becomes the archive's comment. The readers of HDF5 and TFLite files ignore trailing bytes.
    """
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _ZIP_END_LENGTH, 0))
        if file.read().startswith(_ZIP_END):
            file.seek(size - 2)
            file.write((len(_TRAILER) + _DIGEST_LENGTH).to_bytes(2, "little"))
        file.write(_TRAILER + _digest(file, size))


def check_default_output(path: Path, force: bool, advice: str) -> None:
    """Refuse to replace a binary file that the user did not name, unless it is transplant's unchanged output.

    Args:
        path: A default output path, or that of a side file such as the weights beside generated code.
        force: Whether any file may be replaced.
        advice: The way out that the message offers besides `--force`.
    """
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
    """Return the digest of the file's first `size` bytes, and leave the file's position after them."""
    digest = hashlib.sha256()
    for start in range(file.seek(0), size, _CHUNK_BYTES):
        digest.update(file.read(min(_CHUNK_BYTES, size - start)))
    return digest.hexdigest()[:_DIGEST_LENGTH].encode()


def is_shard(path: Path) -> bool:
    """Return whether the file is named like one shard of a checkpoint: `model-00001-of-00002.safetensors`."""
    return bool(re.search(r"-\d+-of-\d+", path.name))
