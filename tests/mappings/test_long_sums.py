"""Long reductions, against PyTorch's float64 result. Nearly constant inputs make rounding errors add up."""

import copy

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.conversion_checks import Net, function
from helpers.export_checks import GRAPH_FILES, execution_plan, written
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import transplant
from transplant.export.passes.long_sums import block_lengths

SLOW = pytest.mark.slow


def page(*shape):
    x = torch.full(shape, 0.95)
    x.view(-1)[::97] = 0.1
    return x


def trained(norm):
    nn.init.uniform_(norm.weight, 0.5, 2)
    nn.init.normal_(norm.bias)
    return norm


def of_images():
    def run(m, x):
        y = m.conv(x)
        sums = m.pool(y), y.sum((0, 2, 3)), y.std((2, 3)), y.logsumexp((2, 3)), torch.einsum("nchw->nc", y)
        return m.group(y), m.instance(y), *sums

    conv = nn.Conv2d(3, 6, 1, bias=False)
    conv.weight.data = torch.eye(3).repeat(2, 1)[..., None, None]  # exact, since a norm would magnify its rounding
    norms = {"group": trained(nn.GroupNorm(2, 6)), "instance": trained(nn.InstanceNorm2d(6, affine=True))}
    return Net(run, conv=conv, pool=nn.AdaptiveAvgPool2d(1), **norms).eval()


def of_signals():
    def run(x):
        return x.cumsum(1), x.mean(1), x.sum(), x.norm(dim=1), x.softmax(1), F.group_norm(x.mT, 1)

    return function(run)


def errors(model, example, shapes, x, folder, files=GRAPH_FILES, **options):
    """For the Keras model and each file, the largest error of each output over that output's largest number."""
    result = transplant.convert(model, (example,), shapes=[shapes])
    with torch.no_grad():
        wanted = [y.numpy() for y in keras.tree.flatten(copy.deepcopy(model).double()(x.double()))]
    array = np.ascontiguousarray(x.numpy().transpose(result.input_axes[0]))
    outputs = {"keras": keras.tree.flatten(result.model(array))}
    for name in files:
        outputs[name] = written(result.model, folder / name, **options)[0]([array])
    return {
        name: [
            float(np.abs(np.asarray(y) - want.transpose(axes)).max() / np.abs(want).max())
            for y, want, axes in zip(got, wanted, result.output_axes, strict=True)
        ]
        for name, got in outputs.items()
    }


def assert_within(found, limit):
    assert all(error < limit for row in found.values() for error in row), str(found)


@pytest.mark.parametrize("size", [(331, 502), pytest.param((2160, 3840), marks=SLOW)])
def test_images_of_any_size(size, tmp_path):
    assert_within(errors(of_images(), torch.randn(2, 3, 9, 7), ("n", 3, "h", "w"), page(1, 3, *size), tmp_path), 5e-5)


@pytest.mark.parametrize("size", [(331, 502), pytest.param((1080, 1920), marks=SLOW)])
def test_images_of_a_fixed_size(size, tmp_path):
    x, shape = page(1, 3, *size), (1, *size, 3)
    found = errors(of_images(), torch.randn(1, 3, 9, 7), (1, 3, "h", "w"), x, tmp_path, static_shapes=[shape])
    assert_within(found, 1e-5)


@pytest.mark.parametrize("static", [False, True])
def test_a_gram_matrix(static, tmp_path):
    """PyTorch's own float32 product is up to 4e-3 off here."""
    model = function(lambda x: (torch.einsum("nchw,ndhw->ncd", x, x), x.flatten(2) @ x.flatten(2).mT))
    x = page(1, 6, 1080, 1920)
    options = {"static_shapes": [tuple(x.shape)]} if static else {}
    found = errors(model, torch.randn(1, 6, 9, 7), (1, 6, "h", "w"), x, tmp_path, **options)
    assert_within(found, 2e-5)


def test_signals_of_any_length(tmp_path):
    assert_within(errors(of_signals(), torch.randn(2, 9, 3), ("n", "t", 3), page(1, 1_600_003, 3), tmp_path), 1e-5)


@pytest.mark.parametrize("target", ["gpu", "micro"])
def test_signals_on_a_target(target, tmp_path):
    model, shape = function(lambda x: (x.cumsum(1), x.mean(1))), (1, 160_001, 3)
    options = {"static_shapes": [shape], "target": target}
    found = errors(model, torch.randn(1, 9, 3), (1, "t", 3), page(*shape), tmp_path, ["m.tflite"], **options)
    assert_within(found, 1e-5)


def test_scans_have_pytorchs_last_bits(tmp_path):
    """Also beside infinities, NaN and numbers of very different sizes."""
    model = function(lambda x: (x.cumsum(1), (1 - x * 1e-4).cumprod(1)))
    result = transplant.convert(model, (torch.randn(2, 9),), shapes=[("n", "t")])
    x = page(6, 50_001)
    x[1], x[2], x[3] = torch.rand(50_001), torch.logspace(-30, 3, 50_001), 0
    x[4, 77], x[5, 99] = torch.inf, torch.nan
    for name in GRAPH_FILES:
        sums, products = written(result.model, tmp_path / name)[0]([x.numpy()])
        np.testing.assert_allclose(sums[[0, 1, 3, 4, 5]], model(x)[0][[0, 1, 3, 4, 5]], rtol=1.2e-7)
        np.testing.assert_allclose(sums[2], model(x)[0][2], rtol=1e-5)
        np.testing.assert_allclose(products, model(x)[1], rtol=1e-6, atol=1e-30)


def test_lengths_around_the_edges_of_blocks(tmp_path):
    model = function(lambda x: (x.sum(1), x.mean(1), x.mT @ x.exp(), x.cumsum(1)))
    result = transplant.convert(model, (torch.randn(2, 9, 3),), shapes=[("n", "t", 3)], layout="torch")
    for name in GRAPH_FILES:
        run = written(result.model, tmp_path / name)[0]
        for length in (1, 255, 256, 257, 1023, 1024, 65_535, 65_536, 65_537):
            x = torch.randn(2, length, 3) + 1
            for got, wanted in zip(run([x.numpy()]), model(x.double()), strict=True):
                np.testing.assert_allclose(got, wanted, atol=1e-5 * wanted.abs().max())


@settings(max_examples=200)
@given(st.integers(1, 10**8), st.sampled_from([64, 256]))
def test_blocks_cover_a_length_with_little_padding(length, block):
    factors = block_lengths(length, block)
    assert max(factors) <= block and length <= np.prod(factors) < 2 * length


def test_stock_layers_stay_where_they_are_accurate(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(1)).eval()
    small = transplant.convert(model, (torch.randn(1, 3, 9, 11),), shapes=[("n", 3, 9, 11)]).model
    assert [type(layer).__name__ for layer in small.layers[2:4]] == ["GroupNormalization", "GlobalAveragePooling2D"]
    del model[1]
    free = transplant.convert(model, (torch.randn(1, 3, 9, 11),), shapes=[("n", 3, "h", "w")]).model
    assert all(type(layer).__module__.startswith("keras") for layer in free.layers)
    written(free, tmp_path / "m.tflite")
    assert execution_plan(tmp_path / "m.tflite", [np.ones((2, 9, 11, 3), "float32")]) == ["DELEGATE"]


def test_a_models_own_float64_sum_stays_float64(tmp_path):
    result = transplant.convert(function(lambda x: x.double().sum(0).float()), (torch.randn(3, 2),), shapes=[("n", 2)])
    (got,) = written(result.model, tmp_path / "saved")[0]([np.float32([[1e8, 0], [1, 2], [-1e8, 0]])])
    assert got.tolist() == [1, 2]
