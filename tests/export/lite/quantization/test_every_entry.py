"""Every entry of the registry in int8 against PyTorch, alone and followed by another operator."""

from pathlib import Path

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from helpers.command_runs import own_folder_and_seed  # noqa: F401
from helpers.conversion_checks import Net, function, torch_outputs
from helpers.entry_samples import FORMS, model_of
from helpers.export_checks import declared_versions
from helpers.int8_checks import kernels, lite_outputs, rms
from tensorflow.compiler.mlir.lite.python import wrap_converter
from torch import nn
from torch.nn import functional
from torch.utils import _pytree as pytree

import transplant

# The forms of one entry and one rank are built alike.
ENTRIES = list(
    {(form.mapping, form.spatial_rank, form.is_module and form.mapping.weights): form for form in FORMS}.values()
)
ENTRIES = [form for form in ENTRIES if not form.mapping.random]  # draws cannot be compared by value
# Only capture writes this layer, for a `try` around `cholesky`. Its PyTorch function is not one that a model calls.
ENTRIES = [form for form in ENTRIES if form.name != "is_positive_definite"]


def check(model, tensors, is_continuous=True):
    """The operator stands twice, each time on inputs of its own. Returns the kernels that run in int8."""

    def twice(m, *inputs):
        alone, followed = (
            pytree.tree_leaves(m.model(*part)) for part in (inputs[: len(tensors)], inputs[len(tensors) :])
        )
        return alone, [(y * 0.5 + 1).tanh() + y for y in followed if torch.is_tensor(y) and y.is_floating_point()]

    both, inputs = Net(twice, model=model), [*tensors, *map(torch.clone, tensors)]
    result = transplant.convert(both, inputs, shapes=[None] * len(inputs))
    try:
        result.save("model.tflite", quantize="int8", calibration=[inputs])
    except transplant.UnsupportedError as refusal:
        assert "cannot calibrate" in str(refusal) or "not TFLite builtins" in str(refusal)
        return set()
    for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        for expected, got in zip(torch_outputs(both, inputs), lite_outputs(result, inputs, resolver), strict=True):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            finite = np.isfinite(expected)
            if expected.dtype.kind == "f" and expected[finite].any():
                assert rms(expected[finite], got[finite]) < (
                    0.05 if is_continuous else 0.3
                )  # rounding flips some choices
    if hasattr(wrap_converter, "wrapped_mlir_to_flat_buffer"):  # not in the oldest TensorFlow
        content = Path("model.tflite").read_bytes()
        rewritten = wrap_converter.wrapped_mlir_to_flat_buffer(wrap_converter.wrapped_flat_buffer_file_to_mlir(content))
        theirs = declared_versions(rewritten) if rewritten else {}  # it cannot read all
        assert theirs.items() <= declared_versions(content).items()  # TensorFlow's converter drops some reshapes
    return kernels(schema.TensorType.INT8)


@pytest.mark.parametrize("form", ENTRIES, ids=lambda form: form.name)
def test_entry(form):
    _, tensors, model = model_of(form)
    check(model, tensors, is_continuous=not form.mapping.discrete)


# The entries' samples do not reach these kernels: XNNPACK is quicker with another form, or the arguments differ.
OTHER_KERNELS = {
    "DEPTHWISE_CONV_2D": lambda: nn.Conv2d(20, 40, 3, groups=20, dilation=2),
    "ELU": nn.ELU,
    "MIRROR_PAD": lambda: function(lambda x: functional.pad(x.flatten(2), (20, 1), "reflect")),
    "PADV2": lambda: nn.MaxPool2d(3, 2, 1),
    "RESIZE_NEAREST_NEIGHBOR": lambda: nn.Upsample(scale_factor=3),
    "SOFTMAX": lambda: function(lambda x: x[..., :3].softmax(-1)),
    "TILE": lambda: function(lambda x: x.repeat(1, 17, 1, 1)),
    "TRANSPOSE_CONV": lambda: nn.ConvTranspose2d(20, 3, 3, (2, 1)),
}


@pytest.mark.parametrize("names", OTHER_KERNELS)
def test_kernel(names):
    assert set(names.split()) <= check(OTHER_KERNELS[names](), [torch.randn(2, 20, 6, 8)])


def test_axes_added_and_dropped_between_dynamic_sizes():
    model, x = nn.Sequential(nn.Conv1d(3, 4, 3), nn.AvgPool1d(2), nn.Conv1d(4, 2, 3)), torch.randn(2, 3, 19)
    result = transplant.convert(model, (x,), shapes=[("batch", 3, "length")])
    result.save("model.tflite", quantize="int8", calibration=[x])
    assert {"EXPAND_DIMS", "SQUEEZE"} <= kernels(schema.TensorType.INT8)
    assert rms(torch_outputs(model, [x[:1, :, :14]])[0], lite_outputs(result, [x[:1, :, :14]])[0]) < 0.05
