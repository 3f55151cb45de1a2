"""Damaged files either read or raise a TransplantError."""

import random

import pytest
from helpers.checkpoint_forms import net, records, write, write_zip

from transplant.checkpoints import Expected, account, describe, is_exported_program, read, read_exported_program
from transplant.errors import TransplantError

FORMS = [
    *("zip", "legacy", "tar", "pickle_dump", "zipped_again", "training_bundle", "whole_model", "whole_model_legacy"),
    *("safetensors", "safetensors_shards", "torchscript", "exported", "exported_by_2_7"),
]


def mutated(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 1, 2, 6])):
        at, other, size = dice.randrange(len(data) + 1), dice.randrange(len(data) + 1), dice.choice([1, 2, 4, 8, 40])
        start, end, new = dice.choice(
            [
                (at, at + 1, dice.randbytes(1)),
                (at, at + 1, bytes(byte ^ 1 << dice.randrange(8) for byte in data[at : at + 1])),
                (at, at + size, dice.choice([b"\xff", b"\x00", b"9"]) * size),
                (at, at + size, data[other : other + size]),
                (at, at, data[other : other + size]),
                (at, dice.choice([at + size, len(data)]), b""),
            ]
        )
        data[start:end] = new
    return bytes(data)


def damage(path, original, dice):
    if original.startswith(b"PK") and dice.random() < 0.7:  # with fresh checksums, so that the parsers are reached
        members = records(original)
        name = dice.choice([name for name in members if name.endswith((".pkl", ".json", ".pt", ".py"))])
        write_zip(path, members | {name: mutated(members[name], dice)})
    else:
        path.write_bytes(mutated(original, dice))


@pytest.mark.parametrize("runs", [20, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", FORMS)
def test_damage_raises_only_our_errors(form, runs, tmp_path):
    path = write(form, tmp_path)
    original, refused = path.read_bytes(), 0
    expected = {key: Expected(tuple(value.shape), "") for key, value in net().state_dict().items()}
    for seed in range(runs):
        path.unlink()  # the last run's tensors may still map it
        damage(path, original, random.Random(f"{form} {seed}"))
        try:
            checkpoint = read(path)
            describe(checkpoint)
            account(checkpoint.select(expected), expected)
            if is_exported_program(path):
                read_exported_program(path)
        except TransplantError:
            refused += 1
    assert refused
