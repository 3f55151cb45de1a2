"""A check that compared no number is a failure."""

import keras
import numpy as np
import pytest
import torch
from helpers.conversion_checks import Net, converted, function
from torch import nn

import transplant

R = torch.randn


@pytest.mark.parametrize("spoil", [lambda y: y * 0 / 0, lambda y: (y.abs() + 1) / 0], ids=["NaN", "infinity"])
def test_an_output_without_a_finite_number_fails_beside_a_good_one(spoil):
    model = Net(lambda m, x: {"good": m.fc(x), "bad": spoil(m.fc(x))}, fc=nn.Linear(5, 3))
    with pytest.raises(transplant.ParityError, match=r"Nothing could be compared in 'bad'.*--outputs") as caught:
        transplant.convert(model, (R(2, 5),))
    assert not caught.value.report.passed
    assert transplant.convert(model, (R(2, 5),), outputs=["good"]).report.passed


def test_outputs_that_are_all_empty_fail():
    with pytest.raises(transplant.ParityError, match="is empty"):
        transplant.convert(function(lambda x: x[x > 1e6] * 2), (R(2, 5),))
    assert "proves nothing about 'output_1'" in str(converted(function(lambda x: (x + 1, x[x > 1e6])), R(2, 5)).report)


def test_other_inputs_are_tried_before_the_check_gives_up():
    result = transplant.convert(function(lambda x: x.log().sum(1)), (R(3, 41),))
    assert "on the example, made positive" in str(result.report)


def test_some_nans_are_compared_like_any_number():
    assert converted(function(torch.sqrt), R(3, 7)).report.passed


def test_a_keras_model_that_gives_nan_is_not_exported(tmp_path):
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(3)])
    model.set_weights([np.full(weight.shape, np.nan) for weight in model.weights])
    with pytest.raises(transplant.ParityError, match="Nothing could be compared"):
        transplant.export_model(model, tmp_path / "m.tflite", example_inputs=np.ones((2, 5), "float32"))
    assert not list(tmp_path.iterdir())
