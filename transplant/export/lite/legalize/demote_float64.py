"""TFLite has no double precision, which NumPy code brings in unasked. Where only rounding differs, float32 does."""

import functools

import numpy as np
import tensorflow as tf

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue, constant
from transplant.export.ir.passes import Pass
from transplant.export.lite.legalize.float32_range import fail_beyond_float32

NOTE = "float64 arithmetic is done in float32, because TFLite has no other"
# The last bit decides these where an operand is a round number, as those made from sizes are.
_CHOICES = ("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual", "Sign", "ArgMax", "ArgMin", "TopKV2")
_JUMPS = (
    "Floor",
    "Ceil",
    "Round",
    "Rint",
    "FloorDiv",
    "FloorMod",
    "Mod",
    "TruncateDiv",
    "TruncateMod",
    "Bitcast",
    "Range",
)


def _narrow(graph: InferenceGraph, checks_range: bool) -> None:
    """Gives each float64 value a float32 twin, for the readers that can do with it. The others keep what they read."""
    twins: dict[OpValue, OpValue] = {}
    measured = {value for value in graph.inputs if value.dtype in ("float32", "float16", "bfloat16")}
    exits: dict[OpValue, OpValue] = {}

    def twin(value: OpValue) -> OpValue | None:
        if value.dtype == "float64" and value.is_constant:
            return _narrowed(value.array)
        return twins.get(value) if value.dtype == "float64" else exits.get(value, value)

    nodes = graph.nodes()
    for node in nodes:
        if node.op != "Shape" and measured.intersection(node.inputs):
            measured.update(node.outputs)
        inputs = [single for value in node.inputs if (single := twin(value))]
        node.inputs = [exits.get(value, value) for value in node.inputs]
        is_wide = any(value.dtype == "float64" for value in (*node.inputs, *node.outputs))
        if not is_wide or len(inputs) < len(node.inputs) or _needs_all_bits(node, node.output in measured):
            continue
        attrs = {name: tf.float32 if _is_double(given) else given for name, given in node.attrs.items()}
        outputs = [OpValue("float32" if x.dtype == "float64" else x.dtype, x.shape) for x in node.outputs]
        OpNode(node.op, inputs, attrs, outputs, node.layer)
        for old, new in zip(node.outputs, outputs, strict=True):
            (twins if old.dtype == "float64" else exits)[old] = new
    graph.outputs = [_widened(twins[x]) if x in twins and not _is_exact(x) else exits.get(x, x) for x in graph.outputs]
    kept = set(graph.nodes())
    if any(value.node not in kept and value.op != "Cast" for value in twins):
        graph.notes.append(NOTE if checks_range else f"{NOTE}; nothing checks that its numbers fit float32")
        if checks_range:
            fail_beyond_float32(graph, set(twins.values()))


def _needs_all_bits(node: OpNode, is_measured: bool) -> bool:
    if node.bodies or any(value.dtype in ("complex128", "variant") for value in (*node.inputs, *node.outputs)):
        return True
    is_choice = node.op in _CHOICES or (node.op == "Cast" and node.output.dtype == "bool")
    cuts = node.op == "Cast" and "int" in node.output.dtype
    return cuts or node.op in _JUMPS or (is_choice and not is_measured)


def _is_exact(value: OpValue) -> bool:
    return value.op == "Cast" and value.node.inputs[0].dtype != "float64"


def _is_double(attribute: object) -> bool:
    return isinstance(attribute, tf.DType) and attribute == tf.float64


def _narrowed(array: np.ndarray) -> OpValue | None:
    with np.errstate(over="ignore"):
        single = array.astype("float32")
    is_lost = (np.isinf(single) & np.isfinite(array)).any() or (array.any() and not single.any())
    return None if is_lost else constant(single)


def _widened(single: OpValue) -> OpValue:
    attrs = {"SrcT": tf.float32, "DstT": tf.float64, "Truncate": False}
    return OpNode("Cast", [single], attrs, [OpValue("float64", single.shape)], single.node.layer).output


def singles(checks_range: bool) -> Pass:
    """`checks_range` makes the file fail where a number leaves float32's range, which not every target can do."""
    example = "Cast(Mul(Cast(x, float64), c), float32) -> Mul(x, c)"
    return Pass("singles", example, functools.partial(_narrow, checks_range=checks_range))
