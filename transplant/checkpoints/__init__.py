"""Reads checkpoints without running code from them, and matches their tensors with a model's.

    path --read--> Checkpoint --select--> Weights --account--> notes, or an error that lists every mismatch

A `Checkpoint` holds every *set* in a file: each group of named tensors, such as `state_dict` or `ema`. `select`
picks the set that fits the model and strips prefixes such as `module.`. `account` checks that no tensor is
missing or unused.
"""

from transplant.checkpoints.accounting import Expected, account
from transplant.checkpoints.description import describe
from transplant.checkpoints.exported import is_exported_program, read_exported_program
from transplant.checkpoints.reading import Checkpoint, read, read_script
from transplant.checkpoints.weights import Weights

__all__ = [
    "Checkpoint",
    "Expected",
    "Weights",
    "account",
    "describe",
    "is_exported_program",
    "read",
    "read_exported_program",
    "read_script",
]
