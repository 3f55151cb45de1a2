"""Arrays are converted to and from the inputs and outputs of a file."""

import numpy as np
import pytest

from transplant.export.lite.runtime.interpreter import from_port, to_port

pytestmark = pytest.mark.unit


def test_a_quantized_port_rounds_and_saturates():
    port = {"dtype": np.uint8, "quantization": (0.5, 10)}
    levels = to_port(np.float32([-100, 0, 0.8, 1000]), port)
    np.testing.assert_array_equal(levels, np.uint8([0, 10, 12, 255]), strict=True)
    np.testing.assert_array_equal(from_port(levels, port), np.float32([-5, 0, 1, 122.5]), strict=True)


def test_a_plain_port_only_casts():
    port = {"dtype": np.int32, "quantization": (0.0, 0)}
    np.testing.assert_array_equal(from_port(to_port(np.int64([300]), port), port), np.int32([300]), strict=True)
