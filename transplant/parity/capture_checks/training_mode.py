"""Checks the training-mode noise of a captured graph, such as a hand-written dropout, against the original.

Capture keeps such noise in `in_training` nodes. Both sides are fed the same random numbers, so their outputs must be
equal. If they are not, the capture is repeated without the noise.
"""

import torch

from transplant.capture.trace.training import in_training
from transplant.errors import TransplantError, UnsupportedError
from transplant.parity.metrics import measure
from transplant.parity.references.ground_truth import GroundTruth
from transplant.reference.program import RunMode


class TrainingModeMismatch(UnsupportedError):
    """The captured graph differs from the model in training mode."""


@torch.no_grad()
def matches_in_training_mode(ground_truth: GroundTruth) -> bool:
    """Returns whether the graph matches the original in training mode on every sample, or has no noise to check."""
    if not any(node.type == "in_training" for node in ground_truth.program.nodes):
        return True
    assert ground_truth.original
    try:
        with in_training(ground_truth.original):
            expected = [ground_truth.run(sample.inputs) for sample in ground_truth.samples]
        actual = [ground_truth.run_spec(sample.inputs, RunMode.TRAINING) for sample in ground_truth.samples]
    except TransplantError:
        return False
    return all(map(measure.outputs_agree, expected, actual))
