"""uint8 pictures are resized in PyTorch's fixed-point arithmetic, so every pixel must be equal."""

import random

import numpy as np
import pytest
import tensorflow as tf
import torch
from helpers.conversion_checks import assert_same, converted, function, in_tflite, keras_outputs, torch_outputs
from torch.nn import functional
from torchvision.transforms import InterpolationMode, v2

from transplant.layers.kernels.resize import resize


def picture(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@pytest.mark.unit
@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "lanczos"])
def test_random_sizes_and_options(mode):
    rng = random.Random(0)
    for _ in range(20):
        x = picture(2, rng.choice([1, 3, 5]), rng.choice([3, 37, 480, 20_000]), rng.randint(3, 9))
        options = {"mode": mode, "antialias": mode == "lanczos" or rng.random() < 0.5}
        options["align_corners"] = mode != "lanczos" and rng.random() < 0.3
        if rng.random() < 0.3:
            options["scale_factor"] = rng.choice([0.7, 1.01, 2**-0.5, 2.5])
        else:
            options["size"] = [rng.choice([1, 5, 224, 3001]), rng.randint(2, 12)]
        got = resize(tf.constant(x.permute(0, 2, 3, 1).numpy()), **options).numpy().transpose(0, 3, 1, 2)
        np.testing.assert_array_equal(got, functional.interpolate(x, **options), str((x.shape, options)))


def check_at_free_sizes(run, folder, channels=3):
    model = function(run)
    result = converted(model, picture(1, channels, 30, 41), shapes=[(1, channels, "height", "width")])
    lite = in_tflite(result, folder)
    for size in [(51, 26), (12, 13), (5, 700)]:
        inputs = [picture(1, channels, *size)]
        expected = torch_outputs(model, inputs)
        assert_same(keras_outputs(result, inputs), expected)
        assert_same(lite(inputs), expected)


def test_free_sizes(tmp_path):
    def run(x):
        return (
            functional.interpolate(x, (12, 17), mode="bicubic", antialias=True),
            functional.interpolate(x, scale_factor=1.3, mode="bilinear"),
            functional.interpolate(x, (9, 40), mode="nearest"),
        )

    check_at_free_sizes(run, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "transform",
    [
        v2.Resize((12, 17)),
        v2.Resize(14, InterpolationMode.BICUBIC, antialias=False),
        v2.Resize((12, 17), InterpolationMode.NEAREST_EXACT),
    ],
    ids=["bilinear", "bicubic", "nearest"],
)
def test_torchvision(transform, channels, tmp_path):
    check_at_free_sizes(lambda x: transform(x[0]), tmp_path, channels)
