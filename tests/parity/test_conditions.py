"""Conditions on several sizes, and the bounds that files enforce."""

import numpy as np
import pytest
import torch
from helpers.conversion_checks import converted, from_own_spec, function
from helpers.export_checks import GRAPH_FILES
from torch import nn

import transplant
from transplant import export
from transplant._support.notes import NoteKind

X, FREE = torch.randn(2, 20, 24), [("batch", "h", "w")]


@pytest.mark.parametrize(
    "condition",
    [
        lambda n, h, w: h > 64 and w > 200,
        lambda n, h, w: min(h, w) > 64,
        lambda n, h, w: not (h <= 64 or w % 7),
        lambda n, h, w: all(size > 30 for size in (n, h, w)),
        lambda n, h, w: n == 1 and w > 64,
        lambda n, h, w: h > 64 and h > 2 * w and w > 40,
        lambda n, h, w: h > w and h * w > 5000,
    ],
)
def test_a_side_that_takes_several_sizes_to_reach(condition):
    result = transplant.convert(function(lambda x: x * 2 if condition(*x.shape) else x), (X,), shapes=FREE)
    for shape in ((1, 300, 210), (31, 130, 63), (2, 65, 3), (1, 3, 65)):
        assert np.unique(result.model(np.ones(shape, "float32"))) == [2 if condition(*shape) else 1]


def padded_where_needed(x):
    if x.shape[2] % 4:
        x = nn.functional.pad(x, (0, -x.shape[2] % 4))
    return x.sin()


def test_the_side_that_is_right_at_every_size_is_the_one_kept():
    for width in (12, 13):
        converted(function(padded_where_needed), X, shapes=FREE, on=[torch.randn(1, 3, width)])


@pytest.fixture(scope="module")
def bounded():
    model = function(lambda x: x.sin() if x.shape[1] > 64 and x.shape[2] > 64 else x.cos())
    return model, converted(model, X, shapes=FREE, axes={"h": {"max": 64}, "batch": {"max": 8}})


@pytest.mark.parametrize("file", ["model.keras", "model.h5", "model.py", *GRAPH_FILES])
def test_a_file_fails_past_a_bound_that_its_numbers_depend_on(bounded, file, tmp_path):
    bounded[1].save(tmp_path / file)
    run = export.load(tmp_path / file, ["inputs_0"], ["output_0"])
    np.testing.assert_allclose(run([np.zeros((9, 64, 80), "float32")])[0], 1)
    with pytest.raises(
        transplant.TransplantError, match="fails" if file == "model.tflite" else "axis h must be at most 64"
    ):
        run([np.zeros((1, 65, 80), "float32")])


def test_the_spec_keeps_an_enforced_bound(bounded, tmp_path):
    model, result = bounded
    assert "h: {max: 64, enforce: true}" in result.spec.to_yaml()
    with pytest.raises(Exception, match="axis h must be at most 64"):
        from_own_spec(result, model, tmp_path).model(np.zeros((1, 65, 80), "float32"))


def test_a_bound_that_changes_nothing_adds_no_layer():
    result = converted(nn.Conv1d(20, 3, 3), X, shapes=[("batch", 20, "w")], axes={"w": {"min": 3, "max": 64}})
    assert all(type(layer).__module__.startswith("keras.") for layer in result.model.layers)


def test_the_report_names_inputs_for_which_the_model_raises():
    def checked(x):
        if x.abs().max() > 1e6:
            raise ValueError("too large")
        return x.sin()

    (note,) = transplant.convert(function(checked), (X,)).report.model_notes
    assert note.kind is NoteKind.RUNTIME_FAILURE
    assert note.text.startswith("Every file fails where PyTorch raises ValueError")
