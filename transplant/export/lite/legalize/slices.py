"""Strided slices in the one form that every kernel takes."""

import functools
import operator

import tensorflow as tf

from transplant.export.ir.graph import OpNode, OpValue, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import trace
from transplant.export.lite.legalize.ranks import along, is_too_high, most_axes
from transplant.layers.kernels.table import dims

SLICES = Pass("slices", "x[..., None, 2] -> ExpandDims(Squeeze(x[:, :, 2:3]))")


@SLICES.on("StridedSlice")
def plain_strided_slice(node: OpNode) -> Replacement:
    """One entry an axis, with no ellipsis and no new axis; XNNPACK also takes no slice that drops an axis."""
    x, attrs = node.inputs[0], node.attrs
    if x.shape is None or not node.inputs[1].is_static:
        return None
    count = node.inputs[1].shape[0]
    drops = attrs["shrink_axis_mask"] and x.dtype == "float32" and node.inputs[1].is_constant
    if not (attrs["ellipsis_mask"] or attrs["new_axis_mask"] or count != x.rank or drops or is_too_high(node)):
        return None

    def flagged(mask: str, entry: int) -> bool:
        return bool(attrs[f"{mask}_mask"] >> entry & 1)

    def sliced(x: tf.Tensor, *bounds: tf.Tensor) -> tf.Tensor:
        begin, end, step = (
            tf.unstack(tensor) if value.array is None else value.array.tolist()
            for tensor, value in zip(bounds, node.inputs[1:], strict=True)
        )
        cuts: list[slice] = []
        dropped: list[int] = []
        added: list[int] = []
        named = sum(not flagged("ellipsis", i) and not flagged("new_axis", i) for i in range(count))
        for i in range(count):
            if flagged("ellipsis", i):
                cuts += [slice(None)] * (x.shape.rank - named)
            elif flagged("new_axis", i):
                added.append(len(cuts) - len(dropped) + len(added))
            elif flagged("shrink_axis", i):
                dropped.append(len(cuts))
                start = (
                    begin[i] if isinstance(begin[i], int) else begin[i] % tf.cast(dims(x)[len(cuts)], begin[i].dtype)
                )
                cuts.append(slice(start, (start + 1 or None) if isinstance(start, int) else start + 1))
            else:
                cuts.append(
                    slice(None if flagged("begin", i) else begin[i], None if flagged("end", i) else end[i], step[i])
                )
        cuts += [slice(None)] * (x.shape.rank - len(cuts))
        whole = [cut.start is None and cut.stop is None and (cut.step is None or _is_one(cut.step)) for cut in cuts]
        if x.shape.rank > most_axes(node):
            for axis, cut in enumerate(cuts):
                x = x if whole[axis] else along(x, axis, operator.itemgetter((slice(None), cut, slice(None))))
        elif not all(whole):
            x = x[tuple(cuts)]
        x = tf.squeeze(x, dropped) if dropped else x
        return functools.reduce(tf.expand_dims, added, x)

    return trace(sliced, *node.inputs)


def _is_one(step: object) -> bool:
    return isinstance(step, int) and step == 1


@SLICES.on("StridedSlice", "Slice")
def bounds_that_xnnpack_misreads(node: OpNode) -> Replacement:
    """It reads an end or size of 0 as "all", and does not clip bounds to the axis as Python does.

    On a static axis, they are clipped here. Otherwise they are hidden from it: it takes only constant bounds.
    """
    x, *bounds = node.inputs
    if (
        x.dtype != "float32"
        or not x.rank
        or not all(bound.is_constant and bound.shape == (x.rank,) for bound in bounds)
    ):
        return None
    if node.op == "Slice":
        return _hidden(node) if 0 in bounds[1].array else None
    begin, end, step = (bound.array.tolist() for bound in bounds)
    if set(step) != {1}:
        return None
    for axis, size in enumerate(x.shape):
        start, stop = (
            None if node.attrs[mask] >> axis & 1 else bound[axis]
            for mask, bound in (("begin_mask", begin), ("end_mask", end))
        )
        if size is None:
            if (start or 0) < 0 or (stop is not None and stop >= 0):
                return _hidden(node)
            continue
        first, last, _ = slice(start, stop).indices(size)
        if first >= last:
            return _hidden(node)
        begin[axis], end[axis] = begin[axis] if start is None else first, end[axis] if stop is None else last
    if [begin, end] == [bound.array.tolist() for bound in bounds[:2]]:
        return None
    return node.but([x, constant(begin, "int32"), constant(end, "int32"), bounds[2]])


def _hidden(node: OpNode) -> Replacement:
    x, begin, *others = node.inputs
    begin = constant(begin.array, "int32")
    computed = OpNode("Maximum", [begin, begin], {}, [OpValue("int32", begin.shape)], node.layer).output
    return node.but([x, computed, *others])
