"""One run reports every independent mistake in a config, and none that only follows from another."""

import re

import numpy as np
import pytest
import torch

from transplant.checkpoints import Expected, Weights, account
from transplant.errors import CheckpointError, SpecError
from transplant.ir import walk_nodes
from transplant.pipeline.sources.risky_defaults import warn_about_risky_defaults
from transplant.reference.binding import bind
from transplant.spec.expand import expand
from transplant.spec.parse import parse_spec, read_spec
from transplant.spec.problems import Problems

pytestmark = pytest.mark.unit

CONFIG = """\
inputs:
  image: {shape: [batch, 3, height, 8], dtype: float32}
blocks:
  Unit:
    params: {stride: 1}
    layers:
      - {name: conv, type: Conv2d, stride: $stride, padding: 1}
      - {name: bn, type: BatchNorm2d}
layers:
  - {name: stem, type: Unit, stride: 2}
  - {name: body.$i, type: Unit, repeat: 30}
  - {name: sum, type: add, inputs: [body.29, stem]}
  - {name: pool, type: MaxPool2d, kernel_size: 2, return_indices: true, outputs: [small, where]}
  - {name: back, type: MaxUnpool2d, inputs: [small, where], kernel_size: 2}
  - {name: mask, type: interpolate, size: [height, 8], mode: bilinear}
outputs: [mask, sum]
frozen: [stem.*]
"""
# Each edit has the line on which it is reported.
MISTAKES = [
    (2, "float32", "flaot32"),
    (7, "padding: 1", "pading: 1"),
    (8, "BatchNorm2d", "BatchNorm"),
    (12, "stem]", "stme]"),
    (13, "MaxPool2d", "MaxPol2d"),
    (14, "kernel_size: 2}", "kernel_size: [2, x y]}"),
    (15, "mode: bilinear", "mode: bilinaer"),
    (16, "[mask, sum]", "[mask, summ]"),
    (17, "frozen", "frozzen"),
]


def mistakes_in(text):
    problems = Problems()
    with pytest.raises(SpecError) as caught:
        expand(parse_spec(text, problems=problems), problems)
    return str(caught.value)


def lines_in(message):
    return sorted(int(line) for line in re.findall(r"^spec:(\d+):", message, re.MULTILINE))


@pytest.mark.parametrize("seed", range(20))
def test_any_choice_of_mistakes_is_reported_once_each(seed):
    order = torch.randperm(len(MISTAKES), generator=torch.Generator().manual_seed(seed))
    chosen = [MISTAKES[index] for index in order[: 1 + seed % len(MISTAKES)]]
    text = CONFIG
    for _, right, wrong in chosen:
        text = text.replace(right, wrong)
    assert lines_in(mistakes_in(text)) == sorted(line for line, _, _ in chosen)


@pytest.mark.parametrize("wrong", ["nmae: stem, type: Unit", "name: stem, tpye: Unit", "name: $stem, type: Unit"])
def test_a_name_that_a_faulty_layer_fails_to_define_is_no_second_mistake(wrong):
    assert lines_in(mistakes_in(CONFIG.replace("name: stem, type: Unit", wrong))) == [10]


def test_the_mistakes_of_one_layer_are_all_reported():
    assert (
        lines_in(mistakes_in(CONFIG.replace("[small, where], kernel_size: 2", "[smal, where], a: 1, b: 2"))) == [14] * 3
    )


def test_each_faulty_block_is_reported():
    text = CONFIG.replace("blocks:\n", "blocks:\n  A: {layers: 3}\n  B: {layer: []}\n")
    assert lines_in(mistakes_in(text)) == [4, 5]


def test_layers_with_other_names_are_paired_and_never_ignorable():
    layers = {"conv": torch.nn.Conv1d(3, 4, 1), "bn": torch.nn.BatchNorm1d(4), "fc": torch.nn.Linear(4, 2)}
    weights = Weights(torch.nn.ModuleDict(layers).state_dict())
    written = "[{name: c1, type: Conv1d}, {name: norm, type: BatchNorm1d}, {name: head, type: Linear}]"
    _, expected = bind(expand(parse_spec(f"inputs: {{x: {{shape: [2, 3, 4]}}}}\nlayers: {written}")), weights)
    with pytest.raises(CheckpointError) as caught:
        account(weights, expected)
    message = str(caught.value)
    assert re.findall(r"file's '(\w+)'.*model's '(\w+)'", message) == [("conv", "c1"), ("bn", "norm"), ("fc", "head")]
    assert re.search(r"c1.weight .* Did you mean 'conv.weight'", message)
    assert "ignore" not in message


def test_the_search_ends_after_many_mistakes():
    message = mistakes_in("inputs: {x: {shape: [1]}}\nlayers:\n" + "  - {type: Nothing}\n" * 500)
    assert message.startswith("The config has at least 20 mistakes")


def test_a_type_without_its_dimensions_gets_the_module():
    assert "Did you mean 'BatchNorm2d' or 'BatchNorm1d'" in mistakes_in(CONFIG.replace("BatchNorm2d", "BatchNorm"))


@pytest.mark.parametrize(
    ("stored", "advice", "ignorable"),
    [
        ({"fc1.weight": (3, 2), "fc1.bias": (3,)}, "'fc1' has the tensors that the model's 'fc' lacks", None),
        ({"fc.weight": (3, 2), "fc.bias": (3,)}, "another type or other arguments", None),
        ({"fc1.weight": (3, 2), "aux.weight": (7, 7)}, "'fc1' has the tensors", "aux.weight"),
    ],
)
def test_only_a_weight_that_no_layer_needs_may_be_ignored(stored, advice, ignorable):
    weights = Weights({key: torch.ones(shape) for key, shape in stored.items()})
    with pytest.raises(CheckpointError, match=advice) as caught:
        account(weights, {"fc.weight": Expected((3, 2))})
    assert re.findall(r"ignore: \['(.*?)'", str(caught.value)) == ([ignorable] if ignorable else [])


@pytest.mark.parametrize(
    ("layer", "argument"),
    [
        ("type: LSTM", "batch_first"),
        ("type: LSTM, batch_first: false", None),
        ("type: Softmax", "dim"),
        ("type: log_softmax", "dim"),
        ("type: Softmax, dim: 1", None),
        ("type: cat, inputs: [x, x]", "dim"),
        ("type: Upsample, scale_factor: 2, mode: bilinear", "align_corners"),
        ("type: Upsample, scale_factor: 2", None),
        ("type: Conv2d", None),
    ],
)
def test_a_risky_default_gets_a_warning_of_its_own(layer, argument):
    graph = expand(parse_spec(f"inputs: {{x: {{shape: [2, 3, 4]}}}}\nlayers: [{{name: one, {layer}}}]"))
    notes = warn_about_risky_defaults(walk_nodes(graph.nodes))
    assert [note.text.split()[0] for note in notes] == ([f"'{argument}'"] if argument else [])


def test_a_config_that_is_saved_elsewhere_still_finds_its_constants(tmp_path):
    np.savez(tmp_path / "table.npz", a=np.arange(3.0))
    (tmp_path / "other").mkdir()
    text = "inputs: {x: {shape: [3]}}\nlayers: [{type: tensor, file: table.npz, key: a}]"
    parse_spec(text, tmp_path / "c.yaml").save(tmp_path / "other/c.yaml")
    (node,) = expand(read_spec(tmp_path / "other/c.yaml")).nodes
    assert list(node.arguments["data"]) == [0, 1, 2]
