"""Move a trained PyTorch model into TensorFlow/Keras 3, and check the result."""

from transplant.errors import CheckpointError, ParityError, SpecError, TransplantError, UnsupportedError

__all__ = ["CheckpointError", "ParityError", "SpecError", "TransplantError", "UnsupportedError"]
