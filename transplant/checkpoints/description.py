"""Describes a checkpoint's sets, keys, shapes and sizes as text, for `transplant inspect`."""

from collections import Counter
from collections.abc import Iterator

import torch

from transplant.checkpoints.messages import counted, listed, printable
from transplant.checkpoints.reading import Checkpoint
from transplant.checkpoints.selection import shared_prefix
from transplant.checkpoints.sparse import is_sparse, sparse_values, stored_parts
from transplant.checkpoints.storage import unreadable_kind
from transplant.checkpoints.weight_sets import TensorsByKey
from transplant.checkpoints.weights import Weights

_MAX_COLUMN_WIDTH = 70
_MAX_LISTED_PREFIXES = 20


def describe(checkpoint: Checkpoint) -> str:
    """Return a summary of each set in the checkpoint, with a line for each tensor."""
    lines = [f"{printable(checkpoint.path, 4096)}: {counted(len(checkpoint.sets), 'set')} of weights"]
    for name, tensors in checkpoint.sets.items():
        lines += ["", *_describe_set(name, tensors)]
    if len(checkpoint.sets) > 1:
        lines += ["", "The set that fits the model is used. If several do, choose one with --key."]
    return "\n".join(lines)


def _describe_set(name: str, tensors: TensorsByKey) -> Iterator[str]:
    """Yield the lines for one set: its totals, its prefixes and its table. Aliases count once in the totals."""
    weights = Weights({key: tensor for key, tensor in tensors.items() if not unreadable_kind(tensor)})
    first_key = {key: weights.canonical(key) if key in weights else key for key in tensors}
    distinct = [tensor for key, tensor in tensors.items() if first_key[key] == key]
    value_count = sum((sparse_values(tensor) if is_sparse(tensor) else tensor).numel() for tensor in distinct)
    byte_count = sum(map(_byte_count, distinct))
    title = f"Set {listed([name])}" if name else "Top level"
    yield f"{title}: {counted(len(tensors), 'tensor')}, {counted(value_count, 'value')}, {_format_bytes(byte_count)}"
    yield from _describe_prefixes(tensors)
    rows = [_table_cells(key, tensor) for key, tensor in tensors.items()]
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*rows, strict=True)]
    for row, (key, tensor) in zip(rows, tensors.items(), strict=True):
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        size = _format_bytes(_byte_count(tensor)) if first_key[key] == key else f"same as {printable(first_key[key])}"
        yield "  ".join(["", *cells, size])


def _describe_prefixes(tensors: TensorsByKey) -> Iterator[str]:
    """Yield a line for the prefix that all keys share, and one that counts the keys under each next level."""
    shared = shared_prefix(tensors)
    if shared:
        yield f"Every key begins with {listed([shared])}"
    counts = Counter(key[: key.find(".", len(shared)) + 1] for key in tensors if "." in key[len(shared) :])
    shown = [f"{printable(prefix)} ({count})" for prefix, count in list(counts.items())[:_MAX_LISTED_PREFIXES]]
    if len(counts) > _MAX_LISTED_PREFIXES:
        shown.append("...")
    if shown:
        yield f"Prefixes: {', '.join(shown)}"


def _table_cells(key: str, tensor: torch.Tensor) -> tuple[str, str, str]:
    """Return a tensor's key, shape and dtype. An unreadable tensor shows its kind, such as "meta", instead."""
    kind = unreadable_kind(tensor)
    if kind:
        return printable(key), kind, ""
    return printable(key), str(tuple(tensor.shape)), str(tensor.dtype).removeprefix("torch.")


def _byte_count(tensor: torch.Tensor) -> int:
    return sum(part.nbytes for part in (stored_parts(tensor) if is_sparse(tensor) else [tensor]))


def _format_bytes(size: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
