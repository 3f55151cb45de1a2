"""What a GPU delegate takes, by its published source."""

from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.lite.versions import version

_OPERATORS = (
    "ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CAST CONCATENATION CONV_2D COS CUMSUM DEPTHWISE_CONV_2D DEPTH_TO_SPACE "
    "DEQUANTIZE DIV ELU EQUAL EXP FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GELU GREATER GREATER_EQUAL "
    "HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL "
    "NEG NOT_EQUAL ONE_HOT PACK PAD PADV2 POW PRELU QUANTIZE REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RESHAPE "
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SELECT_V2 SIGN SIN SLICE SOFTMAX SPACE_TO_DEPTH SPLIT SPLIT_V SQRT "
    "SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH TILE TRANSPOSE TRANSPOSE_CONV UNPACK"
)
# The newest version of each operator that the delegate's parser accepts, where this writer can emit a newer one.
_NEWEST = {
    **dict.fromkeys(("GATHER", "CUMSUM", "ONE_HOT", "PRELU", "RESHAPE", "SELECT_V2"), 1),
    **dict.fromkeys(("ABS", "ADD", "DIV", "LOGISTIC", "MAXIMUM", "MINIMUM", "SUB", "TANH"), 2),
    **dict.fromkeys(("AVERAGE_POOL_2D", "CONCATENATION", "MAX_POOL_2D", "MIRROR_PAD", "PAD", "PADV2"), 2),
    **dict.fromkeys(("LEAKY_RELU", "RELU", "RELU6", "SLICE", "SOFTMAX"), 2),
    **dict.fromkeys(("MUL", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TRANSPOSE_CONV"), 3),
    **dict.fromkeys(("STRIDED_SLICE", "TRANSPOSE"), 4),
    "FULLY_CONNECTED": 9,
}
_CASTS = ({"bool", "float32"}, {"int32", "float32"})


def _rejected_form(node: OpNode) -> str | None:
    """Describes what the delegate rejects, or gets wrong, in a use of an operator that it has."""
    first, *others = node.inputs
    fields = node.attrs["settings"][1] if node.attrs["settings"] else {}
    if node.op in _NEWEST and version(node) > _NEWEST[node.op]:
        return f"of version {version(node)}"
    if node.op in ("SLICE", "STRIDED_SLICE", "PAD", "PADV2", "MIRROR_PAD") and first.rank < 3:
        return "of fewer than 3 axes"
    if node.op == "STRIDED_SLICE" and fields["shrinkAxisMask"]:
        return "that drops an axis"
    if node.op == "BATCH_MATMUL":
        return _rejected_product(first, others[0], fields["adjX"] or fields["adjY"])
    if node.op == "GATHER" and others[0].rank != 1:
        return "whose indices are not a vector"
    if node.op == "CAST" and {first.dtype, node.output.dtype} not in _CASTS:
        return f"from {first.dtype} to {node.output.dtype}"
    if node.op == "SELECT_V2" and any(x.rank == 2 and not x.is_constant for x in others):
        return "of matrices"
    if node.op == "SELECT_V2" and any(x.shape not in ((), (1,), node.output.shape) for x in others):
        return "that broadcasts"
    if node.op == "LEAKY_RELU" and not 0 <= fields["alpha"] <= 1:
        return "with a slope outside 0 to 1"
    return None


def _rejected_product(x: OpValue, y: OpValue, is_transposed: bool) -> str | None:
    if x.is_constant or (y.is_constant and y.rank != 2):
        return "of a constant"
    if not y.is_constant and x.is_static and y.is_static and x.shape[:-2] != y.shape[:-2]:
        return "that broadcasts"
    return "that transposes" if is_transposed else None


def obstacles(graph: InferenceGraph) -> list[str]:
    nodes, known = list(graph.all_nodes()), set(_OPERATORS.split())
    found: dict[str, list[OpNode]] = {
        "rank above 4": [node for node in nodes if any(x.rank > 4 for x in (*node.inputs, *node.outputs))],
        "int64": [node for node in nodes if any(x.dtype == "int64" for x in (*node.inputs, *node.outputs))],
        "control flow": [node for node in nodes if node.bodies],
    }
    is_static = all(x.is_static for x in graph.inputs)
    if is_static:
        found["sizes that depend on the data"] = [node for node in nodes if not all(y.is_static for y in node.outputs)]
        for node in (node for node in nodes if not node.bodies):
            if node.op not in known:
                found.setdefault(node.op if "settings" in node.attrs else "Flex operators", []).append(node)
            elif form := _rejected_form(node):
                found.setdefault(f"{node.op} {form}", []).append(node)
    lines = [] if is_static else ["dynamic sizes (--static fixes them)"]
    for obstacle, culprits in found.items():
        if layers := list(dict.fromkeys(node.layer for node in culprits)):
            more = f" and {len(layers) - 3} more" if len(layers) > 3 else ""
            lines.append(f"{obstacle} in {', '.join(layers[:3])}{more}")
    return lines
