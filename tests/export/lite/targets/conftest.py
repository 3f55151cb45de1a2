import pytest
import torch
from helpers.command_runs import own_folder_and_seed  # noqa: F401

import transplant


@pytest.fixture
def saved():
    """Saves m.tflite, and gives the report's lines about it."""

    def save(model, *inputs, **options):
        result = transplant.convert(model.eval(), inputs, shapes=[tuple(x.shape) for x in inputs])
        if options.get("quantize") in ("int8", "int16x8"):
            options.setdefault("calibration", [tuple(map(torch.randn_like, inputs)) for _ in range(24)])
        result.save("m.tflite", **options)
        return "\n".join(result.report.details["m.tflite"])

    return save
