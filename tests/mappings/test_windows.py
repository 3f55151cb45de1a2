"""Convolution, pooling and resizing with drawn arguments, at fixed and at dynamic sizes."""

import tempfile
from pathlib import Path

import pytest
import torch
from helpers.conversion_checks import Net, assert_same, from_yaml, keras_outputs, torch_outputs
from hypothesis import given, reject
from hypothesis import strategies as st
from torch import nn

from transplant.spec.model import Input, Layer, Spec


@st.composite
def axes(draw, **ranges):
    """A spatial rank, and one number an axis for each named range."""
    rank = draw(st.sampled_from([1, 2, 2, 2, 3]))
    return rank, {name: draw(st.tuples(*[st.integers(*span)] * rank)) for name, span in ranges.items()}


def check(kind, arguments, lengths, dynamic):
    torch.manual_seed(0)
    sizes = [lengths, [length + 1 + index for index, length in enumerate(lengths)]][: 1 + dynamic]
    inputs = [torch.randn(2, 4, *it) for it in sizes]
    try:
        model = Net(lambda m, x: m.layer(x), layer=getattr(nn, kind)(**arguments))
        expected = [torch_outputs(model, [x]) for x in inputs]
    except (RuntimeError, ValueError):
        reject()
    if not all(y.size and (y > -1e30).all() for outputs in expected for y in outputs):
        reject()
    shape = [2, 4, *("hwd"[: len(lengths)] if dynamic else lengths)]
    text = Spec({"x": Input(shape, list(inputs[0].shape))}, [Layer(kind, "layer", arguments)]).to_yaml()
    with tempfile.TemporaryDirectory() as folder:
        result = from_yaml(text, model, Path(folder))
    for x, outputs in zip(inputs, expected, strict=True):
        assert_same(keras_outputs(result, [x]), outputs)


CONVOLUTION = {"size": (5, 12), "kernel_size": (1, 4), "stride": (1, 3), "padding": (0, 2), "dilation": (1, 2)}
POOLING = {"size": (4, 12), "kernel_size": (2, 4), "stride": (1, 3), "padding": (0, 1)}
GROUPS, FLAG = st.sampled_from([1, 1, 2, 4]), st.booleans()


@given(axes(**CONVOLUTION), GROUPS, st.sampled_from(["zeros", "zeros", "reflect", "replicate", "circular"]), FLAG, FLAG)
def test_convolution(drawn, groups, mode, bias, dynamic):
    rank, window = drawn[0], dict(drawn[1])
    size, fixed = window.pop("size"), {"in_channels": 4, "out_channels": 8, "groups": groups, "bias": bias}
    check(f"Conv{rank}d", {**fixed, **window, "padding_mode": mode}, size, dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("window", [{"stride": (2, 1, 2)}, {"dilation": (2, 1, 2)}, {"stride": (1, 2, 2)}])
def test_depthwise_convolution_in_three_dimensions(window, dynamic):
    arguments = {"in_channels": 4, "out_channels": 8, "groups": 4, "kernel_size": (3, 2, 3), "padding": 1}
    check("Conv3d", {**arguments, **window}, (6, 5, 7), dynamic)


@given(axes(**CONVOLUTION, output_padding=(0, 2)), GROUPS, FLAG, FLAG)
def test_transposed_convolution(drawn, groups, dilated, dynamic):
    rank, window = drawn[0], dict(drawn[1])
    window["dilation"] = window["dilation"] if dilated else 1
    window["output_padding"] = tuple(a % b for a, b in zip(window["output_padding"], window["stride"], strict=True))
    size, fixed = window.pop("size"), {"in_channels": 4, "out_channels": 8, "groups": groups}
    check(f"ConvTranspose{rank}d", {**fixed, **window}, size, dynamic)


@given(axes(**POOLING), st.sampled_from([1, 1, 2]), FLAG, FLAG)
def test_max_pooling(drawn, dilation, ceil_mode, dynamic):
    rank, window = drawn[0], dict(drawn[1])
    size = window.pop("size")
    check(f"MaxPool{rank}d", {**window, "dilation": dilation, "ceil_mode": ceil_mode}, size, dynamic)


@given(axes(**POOLING), FLAG, FLAG, FLAG)
def test_average_pooling(drawn, counts_padding, ceil_mode, dynamic):
    rank, window = drawn[0], dict(drawn[1])
    size = window.pop("size")
    check(f"AvgPool{rank}d", {**window, "count_include_pad": counts_padding, "ceil_mode": ceil_mode}, size, dynamic)


@given(axes(size=(1, 12), output_size=(1, 6)), st.sampled_from(["Avg", "Max"]), FLAG)
def test_adaptive_pooling(drawn, kind, dynamic):
    check(f"Adaptive{kind}Pool{drawn[0]}d", {"output_size": drawn[1]["output_size"]}, drawn[1]["size"], dynamic)


@given(
    axes(size=(1, 12), target=(1, 20)),
    st.none() | st.sampled_from([2, 4]) | st.floats(0.3, 3),
    st.sampled_from(["nearest", "nearest-exact", "area", "linear", "linear", "bicubic"]),
    FLAG,
    FLAG,
)
def test_resize(drawn, scale, mode, align_corners, dynamic):
    rank, sizes = drawn
    arguments = {"size": sizes["target"]} if scale is None else {"scale_factor": scale}
    if mode in ("linear", "bicubic"):
        arguments["align_corners"] = align_corners
    arguments["mode"] = ["linear", "bilinear", "trilinear"][rank - 1] if mode == "linear" else mode
    check("Upsample", arguments, sizes["size"], dynamic)
