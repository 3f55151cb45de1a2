"""Fixed noise that replaces the results of random ops while a model is validated.

PyTorch and TensorFlow have different generators, so a model that calls `rand` or `randn` can be compared only if
both sides get the same numbers. `reference/` injects them into PyTorch, and `export/` into TensorFlow.
"""

import functools

import numpy as np

# The noise repeats after this many numbers. It is a prime, so that the period does not line up with a tensor's axes.
NOISE_PERIOD = 65_537


@functools.cache
def fixed_noise(is_normal: bool) -> np.ndarray:
    """Return the fixed noise: standard normal, or else uniform in [0, 1).

    A random tensor of any shape is filled from the start of this vector, in the row-major order of PyTorch's axes.
    """
    generator = np.random.default_rng(0)
    return (
        generator.standard_normal(NOISE_PERIOD, "float32") if is_normal else generator.random(NOISE_PERIOD, "float32")
    )
