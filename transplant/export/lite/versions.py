"""Works out the version of each builtin that a file needs, and from that the oldest runtime that can run the file.

A file states a version for each operator, and a runtime that lacks this version refuses the file. Without the version,
an old runtime would ignore an option that it does not know, such as a dilation, and silently give other numbers.
`serialize/flatbuffer.py` writes the versions. Only the uses that this writer can emit are listed.
"""

from collections.abc import Callable

from transplant.export.lite.builtin_node import BuiltinNode

NodePredicate = Callable[[BuiltinNode], bool]


def _input_is(*dtypes: str, index: int = 0) -> NodePredicate:
    """Return a test of whether the input at `index` has one of these dtypes."""
    return lambda node: node.inputs[index].dtype in dtypes


def _casts_from_or_to(*dtypes: str) -> NodePredicate:
    return lambda node: node.inputs[0].dtype in dtypes or node.output.dtype in dtypes


def _input_rank_exceeds(rank: int) -> NodePredicate:
    return lambda node: node.inputs[0].rank > rank


def _has_option(*fields: str, default: int = 0) -> NodePredicate:
    """Return a test of whether any of these fields of a node's options differs from its default."""
    return lambda node: any(node.option(field) != default for field in fields)


def _broadcasts_in_5d(node: BuiltinNode) -> bool:
    """Return whether a binary operator has five or more axes, and operands whose shapes may differ."""
    x, y = node.inputs
    return node.output.rank > 4 and not (x.is_static and x.shape == y.shape)


def _is_hybrid(node: BuiltinNode) -> bool:
    """Return whether the node has integer weights and a float result, which TFLite calls a hybrid operator."""
    return node.inputs[1].dtype in ("int8", "int4") and node.output.dtype == "float32"


def _is_hybrid_with_many_scales(node: BuiltinNode) -> bool:
    """Return whether a hybrid operator's weights have a scale for each channel, or (in int4) for each block."""
    weights = node.inputs[1]
    return _is_hybrid(node) and (weights.block_scales is not None or weights.scales.size > 1)


def _gives_quantized_int16(node: BuiltinNode) -> bool:
    return node.output.dtype == "int16" and node.output.scales is not None


def _gives_int8(node: BuiltinNode) -> bool:
    return node.output.dtype == "int8"


def _scales_int8_product_up(node: BuiltinNode) -> bool:
    """Return whether an int8 MUL must multiply its integer product by 1 or more, to reach the result's scale."""
    return _gives_int8(node) and bool(node.inputs[0].scales * node.inputs[1].scales >= node.output.scales)


def _has_groups(node: BuiltinNode) -> bool:
    """Return whether a convolution may be grouped: its kernel is not known to span all of the input's channels."""
    x, kernel = node.inputs[:2]
    return x.shape is None or x.shape[-1] != kernel.shape[-1]


# Each row says that these builtins need at least this version, in the nodes for which the predicate holds.
_VERSION_RULES: list[tuple[str, int, NodePredicate]] = [
    (
        "ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION DEPTH_TO_SPACE GELU LOGISTIC MAXIMUM MAX_POOL_2D MEAN "
        "MINIMUM MIRROR_PAD MUL PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6 RESIZE_BILINEAR "
        "RESIZE_NEAREST_NEIGHBOR SLICE SOFTMAX SPACE_TO_DEPTH SPLIT SPLIT_V STRIDED_SLICE SUB SUM TANH TRANSPOSE "
        "TRANSPOSE_CONV",
        2,
        _gives_int8,
    ),
    ("BROADCAST_TO CONV_2D DEPTHWISE_CONV_2D REVERSE_V2 TILE", 3, _gives_int8),
    ("FULLY_CONNECTED", 4, _gives_int8),
    ("MUL", 3, _scales_int8_product_up),
    ("ARG_MAX", 2, _input_is("int8")),
    ("ABS", 5, _input_is("int32")),
    ("ADD SUB", 4, _input_is("int64")),
    ("BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND", 3, lambda node: node.inputs[0].rank != 4),
    ("BROADCAST_TO", 2, lambda node: True),
    ("CAST", 3, _casts_from_or_to("int8")),
    ("CAST", 5, _casts_from_or_to("float16", "float64")),
    ("CONV_2D", 5, _is_hybrid),
    ("CONV_2D", 6, _has_groups),
    ("DEPTHWISE_CONV_2D", 2, _has_option("dilationHFactor", "dilationWFactor", default=1)),
    ("DEQUANTIZE", 2, _input_is("int8")),
    ("DEQUANTIZE", 3, _input_is("float16")),
    ("DIV", 2, _broadcasts_in_5d),
    ("FILL", 2, _input_is("bool", index=1)),
    ("FLOOR_DIV", 2, _input_is("float32")),
    ("FULLY_CONNECTED", 5, _has_option("keepNumDims")),
    ("FULLY_CONNECTED", 9, _is_hybrid),
    ("FULLY_CONNECTED", 12, _is_hybrid_with_many_scales),
    ("EMBEDDING_LOOKUP", 4, _is_hybrid),
    ("LEAKY_RELU", 2, _gives_quantized_int16),
    (
        "ADD AVERAGE_POOL_2D BATCH_MATMUL BROADCAST_TO CONCATENATION LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD PAD PADV2 "
        "REDUCE_MAX REDUCE_MIN RELU RELU6 SOFTMAX TANH",
        3,
        _gives_quantized_int16,
    ),
    ("ABS CONV_2D GATHER MAXIMUM MINIMUM MUL RESIZE_NEAREST_NEIGHBOR SLICE SPLIT", 4, _gives_quantized_int16),
    ("DEPTHWISE_CONV_2D SUB TRANSPOSE", 5, _gives_quantized_int16),
    ("FULLY_CONNECTED", 7, _gives_quantized_int16),
    ("DEQUANTIZE", 3, _input_is("int16")),
    ("QUANTIZE", 2, _gives_quantized_int16),
    ("GATHER", 2, _input_is("int8")),
    ("GATHER", 5, _has_option("batchDims")),
    ("GATHER STRIDED_SLICE TRANSPOSE UNPACK", 3, _input_is("bool")),
    ("GATHER_ND", 5, _input_is("bool")),
    ("MAXIMUM MINIMUM SUB", 3, _broadcasts_in_5d),
    ("MUL", 5, _input_is("int64")),
    ("PAD PADV2 STRIDED_SLICE TRANSPOSE", 4, _input_rank_exceeds(4)),
    ("RANGE", 2, _input_is("int64")),
    ("RESIZE_BILINEAR", 3, _has_option("halfPixelCenters")),
    ("RESIZE_NEAREST_NEIGHBOR", 3, _has_option("halfPixelCenters", "alignCorners")),
    ("REVERSE_V2", 2, _input_is("bool")),
    ("SIGN", 2, _input_is("int32")),
    ("SLICE", 5, _input_rank_exceeds(4)),
    ("SPLIT", 3, _input_is("int32", "int64", index=1)),
    ("TRANSPOSE", 6, _input_rank_exceeds(5)),
    ("TRANSPOSE_CONV", 3, lambda node: len(node.inputs) == 4),  # a bias
    ("TRANSPOSE_CONV", 4, _has_option("fusedActivationFunction")),
    ("WHERE", 2, lambda node: node.inputs[0].dtype != "bool"),
]

OLDEST_RELEASE = "2.9.0"  # No file claims to run on an older runtime.
# What each later release of TensorFlow Lite brought: new builtins, and new versions in the form BUILTIN:VERSION.
_NEW_IN_RELEASE = {
    "2.10.0": "ATAN2 UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM",
    "2.11.0": "SIGN UNSORTED_SEGMENT_MIN",
    "2.12.0": "ABS:5 CAST:5 MIRROR_PAD:3 SIGN:2 TRANSPOSE:6",
    "2.13.0": "BITCAST BITWISE_XOR TRANSPOSE_CONV:4",
    "2.14.0": "RANGE:2",
    "2.16.0": "GATHER_ND:5",
    "2.17.0": "FULLY_CONNECTED:12",
}
INT8_SUM_SINCE = "2.13.0"  # On older runtimes, an int8 SUM can overflow if its result has a zero point.
EXTERNAL_WEIGHTS_SINCE = "2.14.0"  # Older runtimes look for weights only inside the flatbuffer.
WIDE_BROADCASTS_SINCE = "2.17.0"  # Older runtimes cannot be trusted to broadcast tensors of five or more axes.
_BROADCASTING = ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SELECT_V2")


def _is_wide_broadcast(node: BuiltinNode) -> bool:
    """Return whether an elementwise builtin has five or more axes, and an operand that may need broadcasting."""
    if node.op not in _BROADCASTING or node.output.rank < 5:
        return False
    return not all(x.is_static and x.shape == node.output.shape for x in node.inputs)


def _is_dense_with_channel_scales(node: BuiltinNode) -> bool:
    return node.op == "FULLY_CONNECTED" and node.inputs[1].scales is not None and node.inputs[1].scales.size > 1


def _is_int16_dense_on_other_than_a_matrix(node: BuiltinNode) -> bool:
    return _is_dense_with_channel_scales(node) and _gives_quantized_int16(node) and node.output.rank != 2


# These uses of an operator have no version of their own, so an older runtime does not know to refuse them. It aborts,
# or computes other numbers. Each comes with the oldest release on which test_old_runtimes.py finds it right.
_UNVERSIONED_USES: list[tuple[str, NodePredicate]] = [
    ("2.10.0", _is_dense_with_channel_scales),
    ("2.10.0", lambda node: node.op == "BATCH_MATMUL" and node.output.rank > 4),
    (INT8_SUM_SINCE, lambda node: node.op == "SUM" and _gives_int8(node)),
    (WIDE_BROADCASTS_SINCE, _is_wide_broadcast),
    ("2.17.0", lambda node: node.op == "TRANSPOSE_CONV" and _is_hybrid(node)),
    ("2.20.0", _is_int16_dense_on_other_than_a_matrix),
    ("2.20.0", lambda node: any(x.block_scales for x in node.inputs)),
    # In LiteRT 1.4 and 2.0, XNNPACK gets this wrong on some processors with AVX-512, such as AMD's Zen 5.
    ("2.21.0", lambda node: node.op == "FULLY_CONNECTED" and node.inputs[1].dtype == "int4"),
]


def parse_release(text: str) -> tuple[int, ...]:
    """Return a release as three numbers that can be compared: "2.14" gives (2, 14, 0)."""
    return (*map(int, text.split(".")), 0)[:3]


def must_support_older_than(release: str, min_runtime: str | None) -> bool:
    """Return whether `--min-runtime` asks for a file that runs on a runtime older than `release`."""
    return min_runtime is not None and parse_release(min_runtime) < parse_release(release)


def operator_version(node: BuiltinNode) -> int:
    """Return the version that the file must state for this node's builtin: the highest that any rule asks for."""
    needed = [version for builtins, version, applies in _VERSION_RULES if node.op in builtins.split() and applies(node)]
    return max(needed, default=1)


def oldest_release_for(node: BuiltinNode) -> str:
    """Return the oldest release of TensorFlow Lite that runs this node correctly, but none before `OLDEST_RELEASE`."""
    releases = [OLDEST_RELEASE, *(release for release, applies in _UNVERSIONED_USES if applies(node))]
    for release, additions in _NEW_IN_RELEASE.items():
        for addition in additions.split():
            op, _, version = addition.partition(":")
            if op == node.op and operator_version(node) >= int(version or 1):
                releases.append(release)
    return max(releases, key=parse_release)
