"""Functions that read a tensor's memory."""

import pytest
import torch
from helpers.conversion_checks import Net, converted, function
from torch import nn

import transplant


def test_strides_and_offsets_count_in_memory(tmp_path):
    def run(x):
        return (
            x.as_strided((2, 4, 3), (9, 2, 1)),
            x.t().as_strided((3, 2), (1, 7), 4),
            (x.t() * 2).as_strided((3, 2), (1, 7), 4),
            x.t().contiguous().as_strided((3, 2), (1, 7), 4),
            x[:, 3::2].as_strided((2, 5), (4, 0)),
            torch.as_strided_copy(x[1], (5,), (3,), storage_offset=1),
            x.as_strided((), (), 11),
            x.t().as_strided_scatter(-x[:, :3], (2, 3), (1, 5), 2),
            x.clone().resize_(3, 5),
        )

    converted(function(run), torch.randn(2, 9), shapes=[None]).save(tmp_path / "model.tflite")


def test_overlapping_chunks_of_a_dynamic_length(tmp_path):
    def run(x):
        x = x.transpose(0, 1)
        batch, length, width = x.shape
        x = x.view(batch, torch.div(length, 4, rounding_mode="trunc"), 4, width)  # as Longformer counts them
        return x.as_strided((batch, x.shape[1] * 2 - 1, 4, width), (x.stride(0), x.stride(1) // 2, *x.stride()[2:]))

    shapes, axes = [("length", "batch", 5)], {"length": {"multiple_of": 4}}
    result = converted(function(run), torch.randn(12, 3, 5), shapes=shapes, axes=axes, on=[torch.randn(20, 2, 5)])
    result.save(tmp_path / "model.tflite")


def test_a_write_through_the_view_is_refused():
    def run(x):
        y = x * 2
        y.as_strided((3,), (6,)).fill_(7)
        return y

    with pytest.raises(transplant.UnsupportedError, match="as_strided"):
        transplant.convert(function(run), (torch.randn(3, 5),), shapes=[None])


def test_the_view_sees_a_later_write():
    def run(x):
        y = x * 2
        view = y.as_strided((3,), (6,))
        y[1].neg_()
        return view + 1

    converted(function(run), torch.randn(3, 5), shapes=[None])


def test_a_resize_that_depends_on_the_layout_is_refused():
    with pytest.raises(transplant.UnsupportedError, match="memory layout"):
        transplant.convert(function(lambda x: x.t().clone().resize_(15)), (torch.randn(3, 5),), shapes=[None])


def test_channels_as_complex_numbers(tmp_path):
    def run(m, x):
        z = torch.view_as_complex(m.conv(x).permute(0, 2, 3, 1).contiguous())
        return (z * z).real, torch.view_as_complex(x.permute(0, 2, 3, 1).contiguous()).abs()

    model, shapes = Net(run, conv=nn.Conv2d(2, 2, 3)), [("batch", 2, "height", "width")]
    result = converted(model, torch.randn(2, 2, 5, 7), shapes=shapes, on=[torch.randn(3, 2, 9, 6)])
    result.save(tmp_path / "model.tflite")
