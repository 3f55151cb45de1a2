"""The version of each builtin that a file needs. A runtime that lacks it refuses the file.

Without it, an old runtime would skip a setting that it does not know, such as a dilation, and give other numbers.
Only what this writer can emit is listed.
"""

from collections.abc import Callable

from transplant.export.ir.graph import OpNode

Need = Callable[[OpNode], bool]


def _takes(*dtypes: str, position: int = 0) -> Need:
    return lambda node: node.inputs[position].dtype in dtypes


def _casts(*dtypes: str) -> Need:
    return lambda node: node.inputs[0].dtype in dtypes or node.output.dtype in dtypes


def _rank_above(rank: int) -> Need:
    return lambda node: node.inputs[0].rank > rank


def _sets(*fields: str, default: int = 0) -> Need:
    return lambda node: any(node.attrs["settings"][1][field] != default for field in fields)


def _broadcasts_in_5d(node: OpNode) -> bool:
    x, y = node.inputs
    return node.output.rank > 4 and not (x.is_static and x.shape == y.shape)


def _has_int8_weights(node: OpNode) -> bool:
    return node.inputs[1].dtype in ("int8", "int4") and node.output.dtype == "float32"


def _has_many_scales(node: OpNode) -> bool:
    return _has_int8_weights(node) and (node.inputs[1].scales is None or node.inputs[1].scales.size > 1)


def _is_int16(node: OpNode) -> bool:
    return node.output.dtype == "int16" and node.output.scales is not None


def _is_int8(node: OpNode) -> bool:
    return node.output.dtype == "int8"


def _is_magnified(node: OpNode) -> bool:
    return _is_int8(node) and bool(node.inputs[0].scales * node.inputs[1].scales >= node.output.scales)


def _has_groups(node: OpNode) -> bool:
    return node.inputs[0].shape is None or node.inputs[0].shape[-1] != node.inputs[1].shape[-1]


_NEEDS: list[tuple[str, int, Need]] = [
    (
        "ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION DEPTH_TO_SPACE GELU LOGISTIC MAXIMUM MAX_POOL_2D MEAN "
        "MINIMUM MIRROR_PAD MUL PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6 RESIZE_BILINEAR "
        "RESIZE_NEAREST_NEIGHBOR SLICE SOFTMAX SPACE_TO_DEPTH SPLIT SPLIT_V STRIDED_SLICE SUB SUM TANH TRANSPOSE "
        "TRANSPOSE_CONV",
        2,
        _is_int8,
    ),
    ("BROADCAST_TO CONV_2D DEPTHWISE_CONV_2D REVERSE_V2 TILE", 3, _is_int8),
    ("FULLY_CONNECTED", 4, _is_int8),
    ("MUL", 3, _is_magnified),
    ("ABS", 5, _takes("int32")),
    ("ADD SUB", 4, _takes("int64")),
    ("BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND", 3, lambda node: node.inputs[0].rank != 4),
    ("BROADCAST_TO", 2, lambda node: True),
    ("CAST", 3, _casts("int8")),
    ("CAST", 5, _casts("float16", "float64")),
    ("CONV_2D", 5, _has_int8_weights),
    ("CONV_2D", 6, _has_groups),
    ("DEPTHWISE_CONV_2D", 2, _sets("dilationHFactor", "dilationWFactor", default=1)),
    ("DEQUANTIZE", 2, _takes("int8")),
    ("DEQUANTIZE", 3, _takes("float16")),
    ("DIV", 2, _broadcasts_in_5d),
    ("FILL", 2, _takes("bool", position=1)),
    ("FLOOR_DIV", 2, _takes("float32")),
    ("FULLY_CONNECTED", 5, _sets("keepNumDims")),
    ("FULLY_CONNECTED", 9, _has_int8_weights),
    ("FULLY_CONNECTED", 12, _has_many_scales),
    ("EMBEDDING_LOOKUP", 4, _has_int8_weights),
    ("LEAKY_RELU", 2, _is_int16),
    (
        "ADD AVERAGE_POOL_2D BATCH_MATMUL BROADCAST_TO CONCATENATION LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD PAD PADV2 "
        "REDUCE_MAX REDUCE_MIN RELU RELU6 SOFTMAX TANH",
        3,
        _is_int16,
    ),
    ("ABS CONV_2D GATHER MAXIMUM MINIMUM MUL RESIZE_NEAREST_NEIGHBOR SLICE SPLIT", 4, _is_int16),
    ("DEPTHWISE_CONV_2D SUB TRANSPOSE", 5, _is_int16),
    ("FULLY_CONNECTED", 7, _is_int16),
    ("DEQUANTIZE", 3, _takes("int16")),
    ("QUANTIZE", 2, _is_int16),
    ("GATHER", 2, _takes("int8")),
    ("GATHER", 5, _sets("batchDims")),
    ("GATHER STRIDED_SLICE TRANSPOSE UNPACK", 3, _takes("bool")),
    ("GATHER_ND", 5, _takes("bool")),
    ("MAXIMUM MINIMUM SUB", 3, _broadcasts_in_5d),
    ("MUL", 5, _takes("int64")),
    ("PAD PADV2 STRIDED_SLICE TRANSPOSE", 4, _rank_above(4)),
    ("RANGE", 2, _takes("int64")),
    ("RESIZE_BILINEAR", 3, _sets("halfPixelCenters")),
    ("RESIZE_NEAREST_NEIGHBOR", 3, _sets("halfPixelCenters", "alignCorners")),
    ("REVERSE_V2", 2, _takes("bool")),
    ("SIGN", 2, _takes("int32")),
    ("SLICE", 5, _rank_above(4)),
    ("SPLIT", 3, _takes("int32", "int64", position=1)),
    ("TRANSPOSE", 6, _rank_above(5)),
    ("TRANSPOSE_CONV", 3, lambda node: len(node.inputs) == 4),  # a bias
    ("TRANSPOSE_CONV", 4, _sets("fusedActivationFunction")),
    ("WHERE", 2, lambda node: node.inputs[0].dtype != "bool"),
]

# The release of TensorFlow Lite that brought a version, where that is after the oldest that a file states.
OLDEST_RELEASE = "2.9.0"
_RELEASES = {
    "2.10.0": "ATAN2 UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM",
    "2.11.0": "SIGN UNSORTED_SEGMENT_MIN",
    "2.12.0": "ABS:5 CAST:5 MIRROR_PAD:3 SIGN:2 TRANSPOSE:6",
    "2.13.0": "BITCAST BITWISE_XOR TRANSPOSE_CONV:4",
    "2.14.0": "RANGE:2",
    "2.16.0": "GATHER_ND:5",
    "2.17.0": "FULLY_CONNECTED:12",
}
WEIGHTS_AFTER_SINCE = "2.14.0"  # older runtimes look for weights only inside the flatbuffer
WIDE_BROADCASTS_SINCE = "2.17.0"
_BROADCASTING = ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SELECT_V2")


def _broadcasts_over_five_axes(node: OpNode) -> bool:
    if node.op not in _BROADCASTING or node.output.rank < 5:
        return False
    return not all(x.is_static and x.shape == node.output.shape for x in node.inputs)


def _is_dense_with_channel_scales(node: OpNode) -> bool:
    return node.op == "FULLY_CONNECTED" and node.inputs[1].scales is not None and node.inputs[1].scales.size > 1


# Uses of an operator that have no version of their own, so that an older runtime does not know to refuse them. It
# aborts, or computes other numbers. Each has the oldest release on which test_old_runtimes.py finds it right.
_UNVERSIONED: list[tuple[str, Need]] = [
    ("2.10.0", _is_dense_with_channel_scales),
    ("2.10.0", lambda node: node.op == "BATCH_MATMUL" and node.output.rank > 4),
    (WIDE_BROADCASTS_SINCE, _broadcasts_over_five_axes),
    ("2.17.0", lambda node: node.op == "TRANSPOSE_CONV" and _has_int8_weights(node)),
    ("2.20.0", lambda node: _is_dense_with_channel_scales(node) and _is_int16(node) and node.output.rank != 2),
    ("2.20.0", lambda node: any(x.block_scales for x in node.inputs)),
]


def release_of(text: str) -> tuple[int, ...]:
    return (*map(int, text.split(".")), 0)[:3]


def first_release(node: OpNode) -> str:
    releases = [OLDEST_RELEASE, *(release for release, applies in _UNVERSIONED if applies(node))]
    for release, line in _RELEASES.items():
        for op, _, number in (entry.partition(":") for entry in line.split()):
            if op == node.op and version(node) >= int(number or 1):
                releases.append(release)
    return max(releases, key=release_of)


def version(node: OpNode) -> int:
    return max((number for names, number, applies in _NEEDS if node.op in names.split() and applies(node)), default=1)
