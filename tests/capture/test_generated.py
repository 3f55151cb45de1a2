"""A sample of generated programs, and the judge and the shrinker that the coverage figure rests on."""

import numpy as np
import pytest
import torch

import transplant
from benchmarks.coverage.programs import reference
from benchmarks.coverage.programs.generator import generate
from benchmarks.coverage.programs.judge import compare, judge
from benchmarks.coverage.programs.shrinker import shrink
from benchmarks.coverage.programs.verdicts import Verdict

SHAPES = {"x": ("batch", "time", 5)}


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 100))])
def test_a_generated_program_converts_or_is_refused(seed):
    verdict, reason = judge(generate(seed))
    assert verdict in (Verdict.PASSED, Verdict.REFUSED), f"{verdict}: {reason}\n{generate(seed)}"


class Identity(torch.nn.Module):
    def forward(self, x):
        return x * 1


class DiffersWhenLong(torch.nn.Module):
    def forward(self, x):
        return x * 1.001 if x.shape[1] > 512 else x


class DiffersOnTheFiftiethCall(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + 1000 if self.calls == 50 else x


class RejectsLongInputs(torch.nn.Module):
    def forward(self, x):
        assert x.shape[1] <= 512
        return x


class FailsInAnOperator(torch.nn.Module):
    def forward(self, x):
        return x + 0 * x[:, 20:21].amax(1, keepdim=True)


class BranchesOnRounding(torch.nn.Module):
    def forward(self, x):
        return x if x[0, 0].softmax(0).sum() >= 1 else -x


@pytest.fixture(scope="module")
def identity():
    return transplant.convert(Identity(), reference.example(SHAPES, 0), shapes=list(SHAPES.values()))


@pytest.mark.parametrize(
    ("model", "verdict"),
    [
        (Identity, Verdict.PASSED),
        (DiffersWhenLong, Verdict.WRONG),
        (DiffersOnTheFiftiethCall, Verdict.WRONG),
        (RejectsLongInputs, Verdict.WRONG),
        (FailsInAnOperator, Verdict.PASSED),
        (BranchesOnRounding, Verdict.PASSED),
    ],
)
def test_the_judge_tells_a_fault_from_rounding(identity, model, verdict):
    original = reference.Reference(model(), reference.stream(SHAPES, 0))
    assert compare(lambda arrays: arrays, identity, original).verdict is verdict


@pytest.mark.parametrize(("model", "verdict"), [(Identity, Verdict.FILE_FAILS), (RejectsLongInputs, Verdict.PASSED)])
def test_a_file_may_fail_only_where_pytorch_does(identity, model, verdict):
    def run(arrays):
        if max(np.shape(arrays[0])) > 512:
            raise RuntimeError("too long")
        return arrays

    assert compare(run, identity, reference.Reference(model(), reference.stream(SHAPES, 0))).verdict is verdict


def test_the_shrinker_keeps_only_what_the_fault_needs():
    source = (
        "def helper(x):\n    return -x\n"
        "class Model:\n"
        "    def __init__(self):\n        super().__init__()\n        self.gain = 2\n"
        "    def forward(self, x):\n"
        "        x = helper(x) * self.gain\n"
        "        for i in range(3):\n            if i:\n                break\n            x = x.relu_() + 1\n"
        "        return x\n"
    )
    assert shrink(source, lambda candidate: "x.relu_()" in candidate and "return x" in candidate) == (
        "class Model:\n\n"
        "    def __init__(self):\n        super().__init__()\n\n"
        "    def forward(self, x):\n        x = x.relu_()\n        return x\n"
    )
