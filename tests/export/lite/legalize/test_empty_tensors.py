"""A batch of 0 on a dynamic axis gives PyTorch's empty result."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.control_checks import lite_outputs
from helpers.conversion_checks import Net, assert_same, converted, function, torch_outputs
from helpers.export_checks import written
from torch import nn

import transplant

# In a process of its own, where a crash in a kernel fails only this test.
RUN_LITE = """
import sys
import numpy as np
from ai_edge_litert.interpreter import Interpreter
np.savez(sys.argv[3], **Interpreter(sys.argv[1]).get_signature_runner()(**np.load(sys.argv[2])))
"""


def check_batches(model, shape, folder):
    """Converts a model of one input whose first axis is free, and runs each file on no sample and on three."""
    result = converted(model.eval(), torch.randn(2, *shape))
    runners = [written(result.model, folder / name)[0] for name in ("model.keras", "model.pb", "saved")]
    written(result.model, folder / "model.tflite")
    files = [folder / name for name in ("model.tflite", "inputs.npz", "outputs.npz")]
    for batch in (0, 3):
        x = torch.randn(batch, *shape)
        array = np.ascontiguousarray(x.numpy().transpose(result.input_axes[0]))
        expected = [y.transpose(axes) for y, axes in zip(torch_outputs(model, [x]), result.output_axes, strict=True)]
        for runner in runners:
            assert_same(runner([array]), expected)
        np.savez(files[1], **{result.model.inputs[0].name: array})
        subprocess.run([sys.executable, "-c", RUN_LITE, *files], check=True)
        assert_same([np.load(files[2])[name] for name in result.model.output_names], expected)


def test_recurrent_layers(tmp_path):
    layers = [
        nn.LSTM(7, 3, bidirectional=True, batch_first=True),
        nn.GRU(7, 3, num_layers=2, batch_first=True),
    ]
    check_batches(Net(lambda m, x: [layer(x) for layer in m.layers], layers=nn.ModuleList(layers)), (5, 7), tmp_path)


def test_flips_and_look_ups(tmp_path):
    def run(m, x):
        batch_last, ids = torch.einsum("bij->jib", x), (x > 0).long()
        flips = batch_last.flip(0), batch_last.flip(0, 1, 2), x.flip(0), x.flip(1), (batch_last > 0).flip(1)
        return *flips, m.table(ids), x.gather(1, ids), x.scatter_add(1, ids, x), F.one_hot(ids, 3)

    check_batches(Net(run, table=nn.Embedding(3, 4)), (5, 7), tmp_path)


@pytest.mark.parametrize(
    "model",
    [
        function(lambda x: x[:, :, 9:]),
        function(lambda x: (x[x[:, 0, 0] > 99], x + 1)),
        nn.Sequential(nn.Linear(4, 0), nn.Linear(0, 3)),
    ],
)
def test_results_and_layers_without_elements(model, tmp_path):
    x = torch.randn(2, 3, 4)
    (result := transplant.convert(model, (x,))).save(tmp_path / "model.tflite")
    assert_same(lite_outputs(result, tmp_path / "model.tflite", [x]), torch_outputs(model, [x]))
