"""int8 files against PyTorch."""

import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from helpers.command_runs import files_here, own_folder_and_seed, run, write_project  # noqa: F401
from helpers.conversion_checks import Net, function, randomized, torch_outputs
from helpers.int8_checks import kernels, lite_outputs, rms
from torch import nn
from torch.nn import functional

import transplant
from transplant.export import isolation
from transplant.export.lite.quantization import integers
from transplant.export.lite.runtime import signatures
from transplant.export.lite.serialize.summary import operators


def saved(model, draw, count=12, **options):
    result = transplant.convert(model.eval(), draw(), shapes=options.pop("shapes", None))
    options = {"static": True, **options}
    result.save("model.tflite", quantize="int8", calibration=[draw() for _ in range(count)], **options)
    return result


def images(*shape):
    return lambda: (torch.randn(shape),)


def attention(fill, form):
    def attend(m, x, padding):
        q, k = m.q(x), m.k(x)
        if form == "causal":
            return functional.scaled_dot_product_attention(q, k, x, is_causal=True)
        scores = q @ k.mT / 2
        if form == "added":
            return (scores + padding[:, None].float() * fill).softmax(-1) @ x
        if form == "constant":
            return (scores + torch.full((10, 10), fill).triu(1)).softmax(-1) @ x
        return scores.masked_fill(padding[:, None], fill).softmax(-1) @ x

    model = Net(attend, q=nn.Linear(16, 16), k=nn.Linear(16, 16))
    return model, lambda: (torch.randn(2, 10, 16), torch.arange(10) >= torch.randint(4, 10, (2, 1)))


def box_centres(m, x):
    left, right = m.box(x).chunk(2, 1)
    return ((m.anchors - left) + (m.anchors + right)) / 2 * m.strides


HARD_CASES = {
    "flip": lambda: (function(lambda x: (x + x.flip(1)) * 0.5), images(16, 64)),
    "normalize": lambda: (function(functional.normalize), images(16, 64)),
    "centres": lambda: (
        Net(
            box_centres,
            box=nn.Conv1d(6, 4, 1),
            anchors=torch.rand(2, 30) * 80,
            strides=2.0 ** torch.randint(3, 6, (30,)),
        ),
        images(1, 6, 30),
    ),
    "padded max pool": lambda: (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.SiLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 4, 1)),
        images(1, 3, 18, 22),
    ),
    "max pool below zero": lambda: (function(lambda x: functional.max_pool2d(x - 5, 3, 2, 1)), images(1, 3, 18, 22)),
    "long softmax": lambda: (
        Net(lambda m, x: (m.q(x) @ x.mT / 9).softmax(-1) @ x, q=nn.Linear(8, 8)),
        images(1, 900, 8),
    ),
    "unlike columns": lambda: (
        Net(lambda m, x: m.fc(x / m.units), fc=nn.Linear(4, 8), units=torch.tensor([1e4, 1, 1e-2, 1])),
        lambda: (torch.randn(32, 4) * torch.tensor([1e4, 1, 1e-2, 1]),),
    ),
    **{
        f"{form} {fill}": lambda fill=fill, form=form: attention(fill, form)
        for fill, form in [
            (-math.inf, "filled"),
            (-1e9, "filled"),
            (-1e4, "added"),
            (-1e4, "constant"),
            (-math.inf, "constant"),
            (0, "causal"),
        ]
    },
}


@pytest.mark.parametrize("name", HARD_CASES)
def test_what_int8_easily_ruins(name):
    model, draw = HARD_CASES[name]()
    result, probe = saved(model, draw), draw()
    assert rms(torch_outputs(model, probe)[0], lite_outputs(result, probe)[0]) < 0.06
    assert "max pool" not in name or not kernels(schema.TensorType.FLOAT32) - {"DEQUANTIZE"}


RIGHT_OPERANDS = {
    "computed": lambda m, x: m.fc(x).relu().mT,
    "with fixed parameters": lambda m, x: m.fc(x).sigmoid().mT,
    "an input": lambda m, x: x.mT,
    "a constant": lambda m, x: m.table,
}


@pytest.mark.parametrize("name", RIGHT_OPERANDS)
def test_the_right_operand_of_a_matrix_product_has_no_zero_point(name):
    """LiteRT 2.0 ignores that zero point. test_old_runtimes.py runs such files there."""
    parts = {"q": nn.Linear(16, 16), "fc": nn.Linear(16, 16), "table": torch.rand(2, 16, 5)}
    model = Net(lambda m, x: m.q(x) @ RIGHT_OPERANDS[name](m, x), **parts)

    def draw():
        return (torch.rand(2, 7, 16) * 4 - 1,)

    result, probe = saved(model, draw), draw()
    assert rms(torch_outputs(model, probe)[0], lite_outputs(result, probe)[0]) < 0.03
    found = operators(Path("model.tflite").read_bytes())
    (right,) = [graph.Tensors(op.Inputs(1)) for builtin, op, graph in found if builtin == "BATCH_MATMUL"]
    assert right.Type() == schema.TensorType.INT8 and right.Quantization().ZeroPoint(0) == 0


def test_scores_beside_boxes_keep_their_own_scale():
    parts = {"body": nn.Conv1d(6, 16, 3), "boxes": nn.Conv1d(16, 4, 1), "scores": nn.Conv1d(16, 3, 1)}
    model = Net(
        lambda m, x: torch.cat([m.boxes(y := m.body(x).relu()).sigmoid() * 640, (m.scores(y) - 6).sigmoid()], 1),
        **parts,
    )
    result, probe = saved(model, images(1, 6, 20)), images(1, 6, 20)()
    expected, got = torch_outputs(model, probe)[0], lite_outputs(result, probe)[0]
    assert max(rms(expected[:, part], got[:, part]) for part in (np.s_[:4], np.s_[4:])) < 0.03
    assert "CONV_2D" not in kernels(schema.TensorType.FLOAT32)


def test_a_dead_channel_with_a_large_bias():
    model = randomized(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)))
    model[1].weight.data[:2] = torch.tensor([1e-20, 0])
    result, probe = saved(model, images(1, 3, 9, 8)), images(1, 3, 9, 8)()
    assert rms(torch_outputs(model, probe)[0], lite_outputs(result, probe)[0]) < 0.05


def cancelling():
    """Its result is a small difference of large numbers, which no int8 weight can hold."""
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))
    model[0].weight.data = 1 + 1e-3 * torch.randn(64, 64)
    model[1].weight.data -= model[1].weight.data.mean(1, keepdim=True)
    return model


@pytest.mark.parametrize("mode", ["float16", "dynamic", "int8"])
def test_a_ruined_file_is_kept_only_on_request(mode):
    result = transplant.convert(cancelling(), (torch.randn(8, 64),))
    options = {"quantize": mode, "calibration": [torch.randn(8, 64)] if mode == "int8" else []}
    with pytest.raises(transplant.ParityError, match="loses more to quantization than the limit"):
        result.save("model.tflite", **options)
    assert not files_here()
    result.save("model.tflite", max_error=math.inf, **options)
    assert (
        "passed" not in str(result.report).splitlines()[-1]
        and "passed" not in result.report.to_html().split("</h1>")[0]
    )


def test_max_error_on_the_command_line():
    write_project(nn.Linear(64, 64), torch.randn(8, 64))
    command = "convert model.pth config.yaml -o model.tflite"
    assert "> 1e-12" in run(f"{command} --quantize dynamic --max-error 1e-12", status=1).err
    assert "--max-error needs --quantize" in run(f"{command} --max-error 0.1", status=2).err
    assert "above 0" in run(f"{command} --quantize dynamic --max-error nan", status=2).err
    assert files_here() == ["config.yaml", "model.pth"]
    assert "passed" not in run(f"{command} --quantize dynamic --max-error 0.05").out


@pytest.mark.parametrize(
    ("module", "step"), [(integers, "calibrate_tensors"), (signatures, "open_file"), (signatures, "run_file")]
)
def test_a_native_crash_is_an_error_and_leaves_nothing(module, step, monkeypatch):
    def crashing(function, *arguments):
        if function is getattr(module, step):
            return isolation.isolated(signal.raise_signal, signal.SIGSEGV)
        return isolation.isolated(function, *arguments)

    for name in ("lite.quantization.integers", "formats.tflite"):
        monkeypatch.setattr(f"transplant.export.{name}.isolated", crashing)
    with pytest.raises(transplant.TransplantError, match=r"LiteRT crashed \(Segmentation fault\)"):
        saved(nn.Linear(5, 4), images(2, 5))
    assert not files_here()
    assert isolation.isolated(os.getpid) != os.getpid()


def test_positions_along_a_free_length_are_one_part():
    """The first token's values in a cache are all but zero, and no further off than the others'."""

    def first_is_faint(m, x):
        return m.v(x) - m.near_v(x[:, :1])

    model = Net(first_is_faint, v=nn.Linear(64, 64, bias=False), near_v=nn.Linear(64, 64, bias=False))
    model.near_v.weight.data = model.v.weight.data + 1e-3 * torch.randn(64, 64)
    result = transplant.convert(model.eval(), (torch.randn(2, 9, 64),), shapes=[("batch", "tokens", 64)])
    result.save("free.tflite", quantize="dynamic")
    fixed = transplant.convert(model, (torch.randn(2, 9, 64),), shapes=[("batch", 9, 64)])
    with pytest.raises(transplant.ParityError, match="loses more to"):
        fixed.save("fixed.tflite", quantize="dynamic")


@pytest.mark.parametrize("groups", [1, 2, 64])
def test_rounded_weights_shift_no_channel(groups):
    layer = nn.Conv2d(64, 64, 3 if groups == 64 else 1, groups=groups)
    layer.weight.data[:, 0] *= 30  # the others get coarse steps
    result = transplant.convert(layer, (x := torch.randn(1, 64, 15, 17) / 10 + 1,))
    result.save("model.tflite", static=True, quantize="int16x8", calibration=[(x,)])
    (expected,), (got,) = torch_outputs(layer, (x,)), lite_outputs(result, (x,))
    assert np.abs((got - expected).mean((0, 2, 3))).max() < 2e-4 * np.abs(expected).max()
