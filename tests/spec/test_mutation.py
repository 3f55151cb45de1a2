"""Specs that still parse after a mutation, through the whole conversion."""

import os
import random
import re
from pathlib import Path

import torch
from helpers.conversion_checks import randomized

import transplant
from transplant import demo

VALUES = ["0", "-1", "7", "1.5", "null", "true", "[]", "[1, 2, 3]", "[[1]]", "stem", "height", "99999", "1e9", "Linear"]


def test_mutated_values_convert_or_raise_our_errors(tmp_path):
    torch.manual_seed(0)
    torch.save(randomized(demo.Segmenter()).state_dict(), tmp_path / "model.pth")
    text = re.sub(r"(?m)^source:.*|#.*", "", (Path(demo.__file__).parent / "config.yaml").read_text())
    words = [found.span() for found in re.finditer(r"[\w$.]+\b(?!:)", text)]
    chance, outcomes = random.Random(0), set()
    for _ in range(int(os.environ.get("MUTATIONS", 60))):
        (start, stop), other = chance.choice(words), slice(*chance.choice(words))
        (tmp_path / "config.yaml").write_text(text[:start] + chance.choice([*VALUES, *[text[other]] * 5]) + text[stop:])
        try:
            outcomes.add(transplant.convert_checkpoint(tmp_path / "model.pth", tmp_path / "config.yaml").report.passed)
        except (transplant.SpecError, transplant.CheckpointError, transplant.UnsupportedError) as problem:
            outcomes.add(type(problem))
    assert {True, transplant.SpecError} <= outcomes
