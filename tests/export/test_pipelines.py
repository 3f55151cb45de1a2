"""The order of the passes in each TFLite pipeline."""

import pytest

from transplant.export import pipelines
from transplant.export.options import Options, Quantization, Target

pytestmark = pytest.mark.unit
INT8, DYNAMIC = Quantization.INT8, Quantization.DYNAMIC


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (Options(), "builtins-only tied-weights"),
        (Options(allow_flex=True, quantize=DYNAMIC), "quantization tied-weights"),
        (Options(allow_flex=True, quantize=INT8), "builtins-only quantization tied-weights"),
        (Options(target=Target.GPU, quantize=DYNAMIC), "builtins-only quantization merge-ports tied-weights"),
        (Options(target=Target.GPU, state=[0]), "builtins-only tied-weights"),
        (Options(target=Target.MICRO, quantize=INT8), "builtins-only quantization tied-weights micro-kernels-only"),
    ],
)
def test_the_passes_after_selection(options, expected):
    to_builtins, on_builtins = pipelines.split_after_selection(pipelines.tflite(options))
    assert to_builtins[-1][-1].name == "selection"
    assert [graph_pass.name for (graph_pass,) in on_builtins] == expected.split()


@pytest.mark.parametrize("target", [None, *Target])
@pytest.mark.parametrize("mode", [None, INT8])
def test_a_fused_fake_quantization_always_gets_its_builtin(target, mode):
    pipeline = pipelines.tflite(Options(target=target, quantize=mode, has_trained_scales=True))
    names = [graph_pass.name for step in pipeline for graph_pass in step]
    expected = ["fuse-fake-quant", "fake-quant-as-copy"] if mode else []
    assert [name for name in names if "fake-quant" in name] == expected
