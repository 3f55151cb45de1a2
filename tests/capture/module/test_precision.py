"""A module of another float type is converted in float32, and compared with itself as given."""

import pytest
import torch
from helpers.conversion_checks import Net, assert_same, keras_outputs, torch_outputs
from torch import nn

import transplant

X = torch.randn(3, 5, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_rounding_alone_passes_and_is_reported(dtype):
    model = nn.Sequential(nn.Linear(5, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 4)).to(dtype)
    assert "differs from the original precision by" in str(transplant.convert(model, (X.to(dtype),)).report)


def test_buffers_that_are_views_are_cast_and_left_as_they_were():
    model = nn.Sequential(nn.BatchNorm1d(5)).eval().half()
    mean, variance = model[0].running_mean, model[0].running_var = (torch.rand(2, 5) + 0.5).half().unbind()
    result = transplant.convert(model, (X.half(),))
    assert model[0].running_mean is mean and model[0].running_var is variance and mean.dtype == torch.half
    assert_same(keras_outputs(result, [X]), torch_outputs(model.float(), [X]))


def test_timestamps_that_float32_cannot_hold_are_refused():
    model = Net(lambda m, t: m.fc(t.diff(dim=1)), fc=nn.Linear(4, 3).double())
    with pytest.raises(transplant.UnsupportedError, match=r"has float64 weights.*timestamps"):
        transplant.convert(model, (1.7e9 + X.double().abs().cumsum(1) * 60,))


def test_a_float64_buffer_in_a_float32_model():
    epoch = torch.tensor(1.7e9, dtype=torch.float64)
    model = Net(lambda m, x: (x.to(m.epoch.dtype) + m.epoch - m.epoch).float(), epoch=epoch)
    with pytest.raises(transplant.UnsupportedError, match="float64"):
        transplant.convert(model, (X,))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_finfo_gives_the_modules_own_numbers(dtype):
    model = Net(lambda m, x: (x * m.gain).clamp(min=torch.finfo(x.dtype).eps).log(), gain=nn.Parameter(torch.ones(5)))
    result = transplant.convert(model.to(dtype), (X.to(dtype),))
    assert_same(keras_outputs(result, [X]), [X.clamp(min=torch.finfo(dtype).eps).log().numpy()])


def test_code_that_depends_on_the_dtype_is_refused():
    model = Net(lambda m, x: m.fc(x) * (2 if x.dtype == torch.half else 1), fc=nn.Linear(5, 4).half())
    with pytest.raises(transplant.UnsupportedError, match="float16 weights"):
        transplant.convert(model, (X.half(),))


def in_bfloat16(m, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return m.fc(x).float()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_complex32_result_is_refused_by_name():
    with pytest.raises(transplant.UnsupportedError, match=r"chalf|complex32"):
        transplant.convert(Net(lambda self, x: x.chalf()).eval(), torch.randn(2, 3))


def test_autocast_is_named_with_its_line():
    model = Net(in_bfloat16, fc=nn.Linear(5, 4))
    result = transplant.convert(model, (X,))
    assert f"bfloat16 under autocast at {__file__}" in str(result.report)
    assert_same(keras_outputs(result, [X]), torch_outputs(model.fc, [X]))


def test_autocast_around_the_conversion_changes_nothing():
    model = nn.Linear(5, 4)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        result = transplant.convert(model, (X,))
    assert_same(keras_outputs(result, [X]), torch_outputs(model, [X]))
