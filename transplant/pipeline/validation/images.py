"""Picks the outputs that are images, and draws them for the report."""

import numpy as np

from transplant.build.builder import Build
from transplant.parity.plan import Plan
from transplant.reference.sample import Sample
from transplant.registry.values import channels_last_order
from transplant.report.pictures import picture_of
from transplant.report.report import Picture

_MAX_PICTURES = 8


def pictures(plan: Plan, build: Build, subject: str, sample: Sample, outputs: list[np.ndarray]) -> list[Picture]:
    """Of the outputs that a convolution, pooling or resize makes image-like."""
    images = {
        id(value.source): value for value in reversed(build.values.values()) if value.image and None not in value.places
    }
    drawn: list[Picture] = []
    rows = zip(plan.program.graph.outputs.items(), build.output_axes, sample.expected, outputs, strict=False)
    for (name, ref), axes, expected, got in rows:
        value = build.values[ref]
        if value.rank != 4 or got.ndim != 4 or expected.dtype.kind == "c" or len(drawn) == _MAX_PICTURES:
            continue
        if axes == channels_last_order(4):
            order = [0, 1, 2, 3]
        elif (image := images.get(id(value.source))) and set(image.places) == set(value.places):
            order = [value.places.index(place) for place in image.places]  # the model may have permuted it since
        else:
            continue
        if got.shape == expected.shape and got.size:
            caption = f"{subject} on {sample.label}"
            drawn.append(picture_of(name, caption, expected.transpose(order), got.transpose(order)))
    return drawn
