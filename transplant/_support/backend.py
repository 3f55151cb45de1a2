"""Imports Keras with the TensorFlow backend.

The import takes seconds, so the modules that the command line loads at startup call `load_keras` when they first
need Keras.
"""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import cast

from transplant._support.quiet import quiet
from transplant.errors import TransplantError


@functools.cache
def load_keras() -> ModuleType:
    """Import and return Keras, without TensorFlow's startup messages.

    Raises:
        TransplantError: The program has already imported Keras with another backend.
    """
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "tensorflow"
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with quiet():  # TensorFlow's C++ side logs before it reads its own log level.
        import keras
        import tensorflow as tf

        tf.config.list_physical_devices()  # The search for a GPU prints messages too.
    tf.get_logger().addFilter(lambda record: not is_grouped_convolution_warning(record))
    if keras.backend.backend() != "tensorflow":
        raise TransplantError(
            f"Keras is already running on {keras.backend.backend()}, and transplant builds TensorFlow models. "
            "Set KERAS_BACKEND=tensorflow before importing keras."
        )
    return cast(ModuleType, keras)


def is_grouped_convolution_warning(record: logging.LogRecord) -> bool:
    """Return whether a log record is TensorFlow's warning that Keras' grouped convolution is retraced often.

    Keras compiles each such convolution separately, so the user can do nothing about it. Only the message, which
    names Keras' inner function, identifies the warning.
    """
    return "_conv_xla" in record.getMessage()


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Disable TensorFloat-32 inside the block.

    By default, newer GPUs round the operands of a matrix product to 10 bits, which would fail any float32
    comparison.
    """
    from tensorflow import config

    was_enabled = config.experimental.tensor_float_32_execution_enabled()
    config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        config.experimental.enable_tensor_float_32_execution(was_enabled)
