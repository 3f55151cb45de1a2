"""Picks the outputs that are images, and has them drawn for the HTML report."""

from transplant.build.builder import BuiltModel
from transplant.parity.findings import SampleOutputs
from transplant.parity.plan import Plan
from transplant.registry.values import Value, channels_last_order
from transplant.report.images import OutputImages, draw_output

_MAX_DRAWN_OUTPUTS = 8


def draw_image_outputs(plan: Plan, build: BuiltModel, subject: str, illustration: SampleOutputs) -> list[OutputImages]:
    """Draws the real-valued outputs of rank 4 that a convolution, pooling or resize has made image-like."""
    sample, outputs = illustration
    drawn = []
    graph_outputs = plan.program.graph.outputs.items()
    for (name, value), axes, expected, actual in zip(
        graph_outputs, build.output_axes, sample.expected, outputs, strict=False
    ):
        built = build.values[value]
        is_drawable = built.rank == 4 and actual.ndim == 4 and expected.dtype.kind != "c"
        if not is_drawable or actual.shape != expected.shape or not actual.size:
            continue
        order = [0, 1, 2, 3] if axes == channels_last_order(4) else _find_image_order(build, built)
        if order is not None:
            caption = f"{subject} on {sample.label}"
            drawn.append(draw_output(name, caption, expected.transpose(order), actual.transpose(order)))
        if len(drawn) == _MAX_DRAWN_OUTPUTS:
            break
    return drawn


def _find_image_order(build: BuiltModel, output: Value) -> list[int] | None:
    """Returns the transposition that turns an output into (batch, channel, height, width), or None if it is no image.

    The model may have permuted an image before returning it. A permutation makes no new Keras tensor, so the first
    image-like value of the same Keras tensor shows which axis is which.
    """
    images = (value for value in build.values.values() if value.image and None not in value.source_axes)
    image = next((value for value in images if value.source is output.source), None)
    if image is None or set(image.source_axes) != set(output.source_axes):
        return None
    return [output.source_axes.index(stored_axis) for stored_axis in image.source_axes]
