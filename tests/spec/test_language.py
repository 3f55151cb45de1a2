"""What a spec can say, each against a PyTorch model that does the same."""

import numpy as np
import pytest
import torch
from helpers.conversion_checks import Net, assert_same, from_yaml, function, keras_outputs, randomized, torch_outputs
from torch import nn
from torch.nn import functional

import transplant

IMAGE = "inputs:\n  image: {shape: [batch, 3, height, width], example: [2, 3, 9, 12]}\n"


def matches(text, model, folder, x=None, **options):
    x = torch.randn(3, 3, 11, 8) if x is None else x
    result = from_yaml(text, randomized(model), folder, **options)
    assert_same(keras_outputs(result, [x]), torch_outputs(model, [x]))
    return result


def test_blocks_parameters_and_repetition(tmp_path):
    def unit(dilation, act):
        return nn.Sequential(nn.Conv2d(3, 3, 3, padding=dilation, dilation=dilation), act)

    model = nn.Sequential(*(unit(d, nn.Tanh()) for d in (1, 2, 4)), unit(1, nn.PReLU(3)), unit(1, nn.PReLU(3)))
    text = """
blocks:
  Unit:
    params: {d: 1, act: required}
    layers:
      - {name: 0, type: Conv2d, padding: $d, dilation: $d}
      - {name: 1, type: $act}
layers:
  - {name: $n, type: Unit, act: Tanh, d: $d, repeat: {n: 0..2, d: [1, 2, 4]}}
  - {name: $i, type: Unit, act: PReLU, repeat: {i: 3..4}}
"""
    result = matches(IMAGE + text, model, tmp_path)
    assert result.model.get_layer("2.0").dilation_rate == (4, 4)
    assert result.model.output_names == ["output_0"]


def test_a_name_that_looks_like_a_number_stays_text(tmp_path):
    inner = nn.Sequential(*(nn.Identity() for _ in range(10)), nn.Conv2d(3, 2, 1))
    matches(IMAGE + "layers: [{name: 1.10, type: Conv2d}]", nn.Sequential(nn.Identity(), inner), tmp_path)


def test_a_skipped_layer_passes_its_input_on(tmp_path):
    text = "layers: [{type: neg}, {name: skipped, type: exp, inputs: [image], when: false}, {type: relu}]"
    matches(IMAGE + text, function(torch.relu), tmp_path)


def test_size_expressions(tmp_path):
    def run(x):
        small = functional.interpolate(x, size=(x.shape[2] // 2 + 1, int(x.shape[3] * 0.7)), mode="bilinear")
        return functional.interpolate(small, size=x.shape[2:]).reshape(x.shape[0] * 3, -1) / x.shape[3] ** 0.5

    text = """
layers:
  - {type: interpolate, size: [height // 2 + 1, int(size(3) * 0.7)], mode: bilinear}
  - {type: interpolate, size: "image.shape[2:]"}
  - {type: view, shape: [batch * 3, -1]}
  - {type: div, other: sqrt(image.size(-1))}
"""
    matches(IMAGE + text, function(run), tmp_path)


def test_bare_tensors_constants_and_what_is_trainable(tmp_path):
    table = np.linspace(-1, 1, 3, dtype="float32").reshape(3, 1, 1)
    np.savez(tmp_path / "tables.npz", table=table)
    parts = {name: nn.Parameter(torch.randn(3, 1, 1)) for name in ("gain", "cold")}
    model = Net(lambda m, x: (x * m.gain + m.shift) * m.cold * 2.5 - torch.tensor(table), shift=torch.randn(1), **parts)
    text = """
layers:
  - {name: gain, type: Parameter}
  - {name: cold, type: Parameter}
  - {name: shift, type: Buffer}
  - {name: factor, type: tensor, data: [2.5]}
  - {name: table, type: tensor, file: tables.npz, key: table}
  - {type: mul, other: gain}
  - {type: add, other: shift}
  - {type: mul, other: cold}
  - {type: mul, other: factor}
  - {type: sub, other: table}
frozen: [cold]
"""
    result = matches(IMAGE + text, model, tmp_path)
    assert [weight.path for weight in result.model.trainable_weights] == ["gain/value"]


def test_a_layer_that_is_applied_twice_is_one_keras_layer(tmp_path):
    model = Net(lambda m, x: m.conv(m.conv(x).tanh()), conv=nn.Conv2d(3, 3, 1))
    text = "layers: [{name: conv, type: Conv2d}, {type: tanh}, {name: conv, type: Conv2d, outputs: [again]}]"
    assert len(matches(IMAGE + text, model, tmp_path).model.weights) == 2


def test_preprocessing_is_part_of_the_model(tmp_path):
    mean, std = torch.tensor([0.4, 0.5, 0.6])[:, None, None], torch.tensor([0.2, 0.3, 0.1])[:, None, None]
    model = Net(lambda m, x: m.conv((x / 255 - mean) / std), conv=nn.Conv2d(3, 2, 3))
    text = """
inputs:
  image:
    shape: [batch, 3, height, width]
    dtype: uint8
    preprocess: {scale: 0.00392156862745, mean: [0.4, 0.5, 0.6], std: [0.2, 0.3, 0.1]}
layers: [{name: conv, type: Conv2d}]
"""
    result = matches(text, model, tmp_path, torch.randint(256, (2, 3, 7, 9), dtype=torch.uint8))
    assert result.input_axes == [(0, 2, 3, 1)]


def test_one_input_or_output_can_have_its_own_layout(tmp_path):
    text = """
inputs: {image: {shape: [batch, 3, 11, 8], layout: torch}}
layers: [{name: conv, type: Conv2d}]
outputs: {first: conv, conv: {layout: torch}}
"""
    result = matches(text, Net(lambda m, x: [m.conv(x)] * 2, conv=nn.Conv2d(3, 2, 3)), tmp_path)
    assert (result.input_axes, result.output_axes) == ([(0, 1, 2, 3)], [(0, 2, 3, 1), (0, 1, 2, 3)])
    assert result.model.output_names == ["first", "conv"]
    assert type(result.model.get_layer("conv_1")).__name__ == "Conv2D"


def test_layers_that_no_output_reads_are_named_in_the_report(tmp_path):
    text = "layers: [{name: used, type: relu}, {name: spare, type: exp}]\noutputs: [used]"
    assert "spare" in str(matches(IMAGE + text, function(torch.relu), tmp_path).report)


@pytest.mark.parametrize("argument", ["out_channels: 5", "kernel_size: 1", "bias: false", "in_channels: 4"])
def test_a_given_size_is_checked_against_the_checkpoint(argument, tmp_path):
    with pytest.raises(transplant.CheckpointError, match=r"conv\.(weight|bias)"):
        from_yaml(
            IMAGE + f"layers: [{{name: conv, type: Conv2d, {argument}}}]", Net(None, conv=nn.Conv2d(3, 2, 3)), tmp_path
        )


def test_lost_statistics_do_not_pass_for_a_choice(tmp_path):
    weights = {"bn.weight": torch.ones(3), "bn.bias": torch.ones(3), "stray": torch.ones(1)}
    with pytest.raises(transplant.CheckpointError) as caught:
        from_yaml(IMAGE + "layers: [{name: bn, type: BatchNorm2d}, {name: fc, type: Linear}]", weights, tmp_path)
    assert all(word in str(caught.value) for word in ("bn.running_mean", "bn.running_var", "fc.weight", "stray"))


def test_a_result_too_large_for_memory_is_refused_before_it_is_computed(tmp_path):
    with pytest.raises(transplant.SpecError, match=r"config.yaml:3.*limit of 2 GiB"):
        from_yaml(IMAGE + "layers: [{type: interpolate, scale_factor: 3000}]", {}, tmp_path)


def test_a_deep_model_nests_and_loads_at_the_default_recursion_limit(tmp_path):
    model = Net(lambda m, x: x + m.fc(x).relu(), fc=nn.Linear(3, 3))
    text = """
inputs: {x: {shape: [batch, 3]}}
layers: [{name: fc, type: Linear}, {type: relu, repeat: 1100}, {type: add, other: x}]
"""
    result = matches(text, model, tmp_path, torch.randn(5, 3))
    result.save(tmp_path / "deep.keras")
    assert len(result.model.layers) < 10
