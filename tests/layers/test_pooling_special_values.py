"""Pooling of NaN, the infinities and the lowest finite number, in every format."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from helpers.conversion_checks import custom_layers, function, torch_outputs
from helpers.export_checks import execution_plan, lite_operators, written
from torch import nn

import transplant

LENGTHS = {1: (33,), 2: (15, 21), 3: (3, 9, 15)}
LOWEST = torch.finfo(torch.float32).min
CHANNELS = 9  # more than a vector register holds: kernels treat the remainder with other code


def pool(name, *arguments, **options):
    return lambda x: getattr(F, f"{name}{x.ndim - 2}d")(x, *arguments, **options)


def thirds(name):
    return lambda x: pool(name, [length // 3 for length in LENGTHS[x.ndim - 2]])(x)


FUSED_MAXIMA = [
    pool("max_pool", 2),
    pool("max_pool", 3, 1, 1),
    pool("max_pool", 2, 2, 1, ceil_mode=True),
    pool("max_pool", 3, 4, 1),
    pool("max_pool", 1, 2),
    thirds("adaptive_max_pool"),
]
OTHER_MAXIMA = [
    pool("max_pool", 3, 2, 1, ceil_mode=True, return_indices=True),
    pool("adaptive_max_pool", 2, return_indices=True),
    pool("adaptive_max_pool", 1),
]
AVERAGES = [
    pool("avg_pool", 2),
    pool("avg_pool", 2, 3),
    pool("avg_pool", 3, 1, 1, count_include_pad=False),
    pool("avg_pool", 3, 2, 1, ceil_mode=True),
    lambda x: pool("avg_pool", [3, 6, 7][2 - x.ndim :], 2)(x),
    pool("adaptive_avg_pool", 2),
    pool("adaptive_avg_pool", 1),
]


def sprinkled(shape, *specials):
    """Signed noise, in which the share of special values runs from few to all over the channels."""
    random = torch.Generator().manual_seed(0)
    shares = torch.logspace(-2.5, 0, CHANNELS).reshape(-1, *[1] * (len(shape) - 2))
    chosen = torch.tensor(specials)[torch.randint(len(specials), shape, generator=random)]
    x = torch.where(torch.rand(shape, generator=random) < shares, chosen, torch.randn(shape, generator=random))
    return torch.cat([x[:1], x[1:].flip(1)])


def applying(pools):
    return function(lambda x: [run(x) for run in pools])


def assert_matches(result, runner, model, x, outputs=slice(None)):
    found = runner([np.ascontiguousarray(x.numpy().transpose(result.input_axes[0]))])
    rows = list(enumerate(zip(found, torch_outputs(model, [x]), result.output_axes, strict=True)))
    for number, (got, wanted, axes) in rows[outputs]:
        np.testing.assert_allclose(got, wanted.transpose(axes), rtol=1e-5, atol=1e-5, err_msg=f"output {number}")


@pytest.mark.parametrize(
    ("rank", "dynamic", "part", "files"),
    [
        (1, False, np.s_[::2], ["saved", "model.tflite"]),
        (2, False, np.s_[:], ["model.keras", "model.pb", "model.tflite"]),
        (2, True, np.s_[1::2], ["model.tflite"]),
        (3, False, np.s_[::4], ["model.pb", "model.tflite"]),
    ],
)
def test_special_values(rank, dynamic, part, files, tmp_path):
    fused, others, averages = FUSED_MAXIMA[part], OTHER_MAXIMA[part], AVERAGES[part]
    model, shape = applying(fused + others + averages), (2, CHANNELS, *LENGTHS[rank])
    shapes = [("batch", CHANNELS, *["depth", "height", "width"][-rank:])] if dynamic else None
    result = transplant.convert(model, (torch.randn(shape),), shapes=shapes)
    shape = (*shape[:2], *(length + 2 * dynamic for length in shape[2:]))
    for file in files:
        runner, _ = written(result.model, tmp_path / file)
        for specials in ([-math.inf], [math.inf], [math.inf, -math.inf]):
            assert_matches(result, runner, model, sprinkled(shape, *specials))
        assert_matches(result, runner, model, sprinkled(shape, LOWEST, -math.inf), slice(-len(averages)))
        for specials in ([math.nan], [math.nan, math.inf, -math.inf]):
            assert_matches(result, runner, model, sprinkled(shape, *specials))


def test_indices_and_global_forms_need_no_delegate(tmp_path):
    model, shape = applying([*OTHER_MAXIMA, AVERAGES[-1]]), (2, CHANNELS, *LENGTHS[2])
    result = transplant.convert(model, (torch.randn(shape),))
    written(result.model, tmp_path / "model.tflite")
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    signature = Interpreter(str(tmp_path / "model.tflite"), experimental_op_resolver_type=plain).get_signature_runner()

    def runner(arrays):
        outputs = signature(**{result.model.inputs[0].name: arrays[0]})
        return [outputs[name] for name in result.model.output_names]

    for specials in ([-math.inf], [math.nan], [math.nan, math.inf, -math.inf]):
        assert_matches(result, runner, model, sprinkled(shape, *specials))


def test_common_pooling_stays_stock_and_in_one_partition(tmp_path):
    signed = nn.MaxPool2d(2), nn.Conv2d(3, 4, 1)
    pools = nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.AdaptiveMaxPool2d(1)
    result = transplant.convert(nn.Sequential(*signed, nn.ReLU(), *pools).eval(), (torch.randn(2, 3, 19, 23),))
    assert not custom_layers(result.model)
    assert sum(type(layer).__name__ == "Rescaling" for layer in result.model.layers) == 1  # none after the ReLU
    written(result.model, tmp_path / "model.tflite")
    assert lite_operators(tmp_path / "model.tflite")[0] == "MAX_POOL_2D"  # of the input itself, not of its halves
    assert execution_plan(tmp_path / "model.tflite", [np.ones((2, 19, 23, 3), "float32")]) == ["DELEGATE"]


def test_a_nan_in_a_picture_reaches_the_features_that_pytorchs_does(tmp_path):
    model = nn.Sequential(nn.Conv2d(CHANNELS, 5, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)).eval()
    result = transplant.convert(model, (torch.randn(2, CHANNELS, 19, 23),))
    x = torch.randn(2, CHANNELS, 19, 23)
    x[0, 0, 7, 9] = x[1, 3, 0, 22] = math.nan
    for file in ("model.keras", "model.tflite"):  # In a TensorFlow graph, oneDNN's fused ReLU would drop it.
        assert_matches(result, written(result.model, tmp_path / file)[0], model, x)
    written(result.model, tmp_path / "gpu.tflite", target="gpu", static_shapes=[(2, 19, 23, CHANNELS)])
    assert "AVERAGE_POOL_2D" not in lite_operators(tmp_path / "gpu.tflite")
