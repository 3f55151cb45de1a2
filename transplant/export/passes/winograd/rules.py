"""Which convolutions become fast ones, and what the report says of it."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import activated, trace
from transplant.export.passes.winograd import costs, forms
from transplant.export.passes.winograd.tiles import Axis, Tiling

Chooser: TypeAlias = Callable[[Axis, Axis, int, int], costs.Choice | None]
Form: TypeAlias = Callable[[OpValue, np.ndarray, OpValue, Tiling, Tiling], OpValue]


def _winograd(name: str, example: str, cheapest: Chooser, in_both: Form, advice: str = "") -> Pass:
    def chosen(node: OpNode) -> costs.Choice | None:
        if not _is_plain(node) or None in node.inputs[0].shape[1:] or not np.isfinite(node.inputs[1].array).all():
            return None
        return cheapest(*_axes(node)[1:], *node.inputs[1].shape[2:])

    def note(graph: InferenceGraph) -> None:
        plain = list(filter(_is_plain, graph.all_nodes()))
        if fast := sum(chosen(node) is not None for node in plain):
            graph.notes.append(
                f"Fast convolutions: {fast} of {len(plain)}. An infinity or NaN in one spreads beyond its window."
                + advice
            )
        if free := sum(None in node.inputs[0].shape[1:] for node in plain):
            graph.notes.append(
                f"Convolutions that stay direct, as their height or width is free: {free}. Try --static."
            )

    winograd = Pass(name, example, note)

    @winograd.on("Conv")
    def fast_convolution(node: OpNode) -> Replacement:
        if not (choice := chosen(node)):
            return None
        (x, rows, columns), (_, kernel, bias) = _axes(node), node.inputs
        if choice.rows:
            y = in_both(x, kernel.array, bias, choice.rows, choice.columns)
        else:
            y = forms.along_rows(x, kernel.array, bias.array, rows, choice.columns)
        return activated(trace(lambda y: y[:, : rows.outputs, : columns.outputs], y), node.attrs.get("activation"))

    return winograd


def _is_plain(node: OpNode) -> bool:
    """Without groups or dilation, and more than a pixel wide."""
    if node.op != "Conv" or node.output.rank != 4 or node.output.dtype != "float32":
        return False
    x, kernel, bias = node.inputs
    is_dense = kernel.shape[2] == x.shape[3] and max(node.attrs["dilations"]) == 1
    return kernel.is_constant and bias.is_constant and is_dense and kernel.shape[1] > 1


def _axes(node: OpNode) -> tuple[OpValue, Axis, Axis]:
    """With the input as it was before any padding with zeros."""
    (x, kernel, _), axes = node.inputs, []
    amounts = x.node.inputs[1].array if x.op == "Pad" else None
    source = x.node.inputs[0] if amounts is not None and not amounts[[0, 3]].any() else x
    for axis, (taps, stride) in enumerate(zip(kernel.shape, node.attrs["strides"], strict=False), 1):
        outputs = node.output.shape[axis]
        before = max((outputs - 1) * stride + taps - x.shape[axis], 0) // 2  # none where the padding is VALID
        before += 0 if source is x or amounts is None else int(amounts[axis, 0])
        axes.append(Axis(source.shape[axis], outputs, taps, stride, before))
    return source, axes[0], axes[1]


WINOGRAD = _winograd(
    "winograd", "Conv(x, 3x3) -> writing @ Conv(reading @ x, 3x1, grouped)", costs.cheapest, forms.in_both
)
GATHERED_WINOGRAD = _winograd(
    "gathered-winograd",
    "Conv(x, 3x3) -> writing @ (reading @ Gather(x) @ w)",
    costs.cheapest_gathered,
    forms.gathered,
    " They are slower without oneDNN: set TF_ENABLE_ONEDNN_OPTS=1.",
)
