"""Holds the graph's training side against the model in training mode, with both fed the same draws."""

import torch

from transplant.capture.trace.training import in_training
from transplant.errors import TransplantError, UnsupportedError
from transplant.parity import measure
from transplant.parity.oracle import Oracle
from transplant.reference.program import Mode


class UnlikeTraining(UnsupportedError):
    """The captured graph is not the model in training mode."""


@torch.no_grad()
def trains_alike(oracle: Oracle) -> bool:
    if not any(node.type == "in_training" for node in oracle.program.nodes):
        return True
    assert oracle.original
    try:
        with in_training(oracle.original):
            expected = [oracle.run(sample.inputs) for sample in oracle.samples]
        got = [oracle.run_spec(sample.inputs, Mode.TRAINING) for sample in oracle.samples]
    except TransplantError:
        return False
    return all(map(measure.agree, expected, got))
