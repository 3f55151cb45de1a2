"""A fault of ours is called one, and the ordinary models that once met one convert."""

import concurrent.futures
import functools

import pytest
import torch
import torchvision
from helpers.command_runs import own_folder_and_seed, run, write_project  # noqa: F401
from helpers.conversion_checks import Net, assert_same, converted, from_own_spec, function, keras_outputs, torch_outputs
from torch import nn

import transplant
from transplant import registry
from transplant.capture.control import fork_merge


def break_mapping(monkeypatch, name, when=lambda x: True):
    mapping = registry.find(name).mapping
    build = mapping.build
    broken = functools.wraps(build)(lambda ctx, **given: {}["oops"] if when(given["input"]) else build(ctx, **given))
    monkeypatch.setattr(mapping, "build", broken)


def test_an_exception_in_the_builder(monkeypatch):
    write_project(nn.Linear(5, 4), torch.randn(2, 5))
    break_mapping(monkeypatch, "Linear")
    said = run("convert model.pth config.yaml", status=4).err
    assert all(
        words in said for words in ("while building config.yaml:", "KeyError", "torch 2.", "report it", "--debug")
    )
    assert "Traceback" not in said
    assert '{}["oops"]' in run("convert model.pth config.yaml --debug", status=4).err
    monkeypatch.setenv("TRANSPLANT_DEBUG", "1")
    assert "Traceback" in run("convert missing.pth config.yaml", status=2).err
    with pytest.raises(transplant.InternalError) as caught:
        transplant.convert(nn.Linear(5, 4), (torch.randn(2, 5),))
    assert isinstance(caught.value, transplant.UnsupportedError) and isinstance(caught.value.__cause__, KeyError)


def test_a_fault_with_a_dynamic_batch_does_not_become_a_fixed_batch(monkeypatch):
    break_mapping(monkeypatch, "Linear", when=lambda x: not isinstance(x.shape[0], int))
    with pytest.raises(transplant.InternalError, match="oops"):
        transplant.convert(nn.Linear(5, 4), (torch.randn(2, 5),))


def test_a_fault_in_the_interpreter_is_no_error_of_the_model(monkeypatch):
    monkeypatch.setattr(fork_merge, "shape_of", lambda thing: None)

    def run(x):
        try:
            return x.sin() if x.sum() > 0 else x.cos()
        except Exception:
            return x

    with pytest.raises(transplant.InternalError, match="tracing the model"):
        transplant.convert(function(run), (torch.randn(2, 5),))


def test_debug_prints_the_outcome_of_each_attempt(monkeypatch, capsys):
    monkeypatch.setenv("TRANSPLANT_DEBUG", "1")
    transplant.convert(function(lambda x: x.sin() if len(x) > 3 else x), (torch.randn(2, 5),))
    first, second = (line for line in capsys.readouterr().err.splitlines() if line.startswith("Capturing"))
    assert "ONE_PATH: NeedsInterpreter" in first and second == "Capturing EVERY_PATH: done"


def test_the_item_of_a_parameter():
    model = Net(lambda m, x: m.fc(x) * m.gain.item(), fc=nn.Linear(5, 3), gain=nn.Parameter(torch.tensor([1.5])))
    result = converted(model, torch.randn(2, 5))
    result.save("model.tflite")
    result.check_gradients()


def windows(x):
    rows = x.reshape(-1, 4, 3).cumsum(1)
    return rows.reshape(int(rows.shape[0] / (x.shape[1] / 4)), x.shape[1], 3)[:, : int(x.shape[1] ** 0.5)]


def test_a_size_by_true_division():
    converted(function(windows), torch.randn(2, 8, 3), shapes=[("n", "t", 3)]).save("model.tflite")


class Cached(nn.Module):
    def forward(self, x, past):
        return x + past.shape[1] + past.sum(1, keepdim=True)


@pytest.mark.parametrize("axis", ["past", "x", "previous", "none", "size", "max", "lambda", "sum"])
def test_an_axis_named_like_something_else(axis, tmp_path):
    probe = [torch.randn(3, 3), torch.randn(3, 9)]
    result = converted(Cached(), torch.randn(2, 3), torch.randn(2, 5), shapes=[("n", 3), ("n", axis)], on=probe)
    assert_same(keras_outputs(from_own_spec(result, Cached(), tmp_path), probe), torch_outputs(Cached(), probe))


def test_threads_that_convert_at_once():
    def convert(width):
        result = converted(nn.Sequential(nn.Conv2d(3, width, 3), nn.ReLU()), torch.randn(2, 3, 8, 9))
        result.save(f"{width}.tflite")
        return result.model.outputs[0].shape[-1]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(convert, (4, 5, 6))) == [4, 5, 6]


def test_roi_align_with_its_boxes_as_an_input(tmp_path):
    model = function(lambda x, boxes: torchvision.ops.roi_align(x, boxes, 3, sampling_ratio=2))
    boxes = torch.tensor([[0, 1.5, 2.2, 6.1, 7.3], [1, 0.4, 0.2, 4.4, 5.9], [1, 2.5, 1.0, 8.5, 6.5]])
    result = converted(model, torch.randn(2, 3, 9, 11), boxes, shapes=[("n", 3, 9, 11), ("k", 5)])
    assert "checked at" not in str(result.report)
    assert from_own_spec(result, model, tmp_path).report.passed


def test_a_misspelled_argument_is_not_our_fault():
    result = transplant.convert(nn.Linear(5, 4), (torch.randn(2, 5),))
    with pytest.raises(TypeError, match="quantise"):
        result.save("model.tflite", quantise="int8")
