"""Move a trained PyTorch model into TensorFlow/Keras 3, and check the result."""

from typing import TYPE_CHECKING

from transplant.errors import CheckpointError, InternalError, ParityError, SpecError, TransplantError, UnsupportedError

if TYPE_CHECKING:
    from transplant.api import (
        convert,
        convert_checkpoint,
        convert_methods,
        convert_pretrained,
        export_model,
        generate,
        generate_text,
        set_precision,
    )

__all__ = [
    "CheckpointError",
    "InternalError",
    "ParityError",
    "SpecError",
    "TransplantError",
    "UnsupportedError",
    "convert",
    "convert_checkpoint",
    "convert_methods",
    "convert_pretrained",
    "export_model",
    "generate",
    "generate_text",
    "set_precision",
]


def __getattr__(name: str) -> object:
    """Imports `api` on first use, so that `transplant.layers` works where only TensorFlow is installed."""
    if name not in __all__:
        raise AttributeError(f"module 'transplant' has no attribute '{name}'")
    from transplant import api

    return getattr(api, name)
