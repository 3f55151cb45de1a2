"""The builtin operator for each operator of the inference graph, and what its kernel accepts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from transplant.export.ir.graph import OpNode, OpValue, constant
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.ir.tracing import trace

Settings = tuple[str, dict[str, Any]]  # the name of an options table in the schema, and its fields
FLOAT = ("float32",)
NARROW = (*FLOAT, "int32")
NUMBERS = (*NARROW, "int64")
ANY = (*NUMBERS, "bool")
BOOL = ("bool",)


@dataclass(frozen=True)
class Builtin:
    name: str
    dtypes: tuple[str, ...] = FLOAT  # of the inputs that carry data
    max_rank: int = 6  # XNNPACK fails on more, where it should leave the operator to the plain kernel
    indices: tuple[int, ...] = ()  # inputs that are axes, sizes or amounts, which every kernel takes as int32
    positions: tuple[int, ...] = ()  # other inputs that are not data
    settings: Callable[[OpNode], Settings] | None = None
    inputs: Callable[[OpNode], list[OpValue]] = lambda node: node.inputs

    def data(self, node: OpNode) -> list[int]:
        others = {index % len(node.inputs) for index in (*self.indices, *self.positions)}
        return [index for index in range(len(node.inputs)) if index not in others]


def tensor_type(dtype: str) -> int:
    return int(getattr(schema.TensorType, dtype.upper()))


def _from(table: str, **fields: str) -> Callable[[OpNode], Settings]:
    """Settings whose fields are copies of these attributes."""
    return lambda node: (table, {field: node.attrs[attribute] for field, attribute in fields.items()})


def _activation(node: OpNode) -> dict[str, int]:
    name = node.attrs.get("activation", "None").upper()
    return {"fusedActivationFunction": getattr(schema.ActivationFunctionType, name)}


def _window(node: OpNode) -> Settings:
    axes = "DHW"[-len(node.attrs["strides"]) :]
    fields = {"padding": getattr(schema.Padding, node.attrs["padding"]), **_activation(node)}
    fields |= {f"stride{axis}": step for axis, step in zip(axes, node.attrs["strides"], strict=True)}
    if node.op == "ConvTranspose" and len(axes) == 2:
        return "TransposeConv", fields
    fields |= {f"dilation{axis}Factor": step for axis, step in zip(axes, node.attrs["dilations"], strict=True)}
    if node.op == "Depthwise":
        return "DepthwiseConv2D", fields | {"depthMultiplier": node.inputs[1].shape[-1]}
    return f"Conv{len(axes)}D", fields


def _pool(node: OpNode) -> Settings:
    values = (*node.attrs["ksize"][1:3], *node.attrs["strides"][1:3])
    fields = dict(zip(("filterHeight", "filterWidth", "strideH", "strideW"), values, strict=True))
    return "Pool2D", fields | {"padding": getattr(schema.Padding, node.attrs["padding"].decode())}


def _linear_inputs(node: OpNode) -> list[OpValue]:
    x, kernel, bias, *shape = node.inputs
    if node.op == "Depthwise":
        kernel = trace(tf.reshape, kernel, [1, *kernel.shape[:2], -1])
    elif kernel.rank < 5:
        order = {"Conv": (3, 0, 1, 2), "ConvTranspose": (2, 0, 1, 3), "Dense": (1, 0)}[node.op]
        kernel = constant(kernel.array.transpose(order)) if kernel.is_constant else trace(tf.transpose, kernel, order)
    return [*shape, kernel, x, bias] if shape else [x, kernel, bias]


def _prelu_inputs(node: OpNode) -> list[OpValue]:
    x, slope = node.inputs
    if slope.is_constant and x.shape[-1] is not None and slope.array.size in (1, slope.shape[-1]):
        slope = constant(np.broadcast_to(slope.array.reshape(-1), x.shape[-1:]))
    return [x, slope]


def _reducer(name: str, dtypes: tuple[str, ...]) -> Builtin:
    return Builtin(name, dtypes, indices=(1,), settings=_from("Reducer", keepDims="keep_dims"))


def _arg(name: str, table: str) -> Builtin:
    return Builtin(name, NARROW, indices=(1,), settings=lambda n: (table, {"outputType": tensor_type(n.output.dtype)}))


def _arithmetic(name: str, dtypes: tuple[str, ...], max_rank: int) -> Builtin:
    return Builtin(name, dtypes, max_rank, settings=lambda node: (name.title(), _activation(node)))


def _resize(name: str, table: str) -> Builtin:
    settings = _from(table, alignCorners="align_corners", halfPixelCenters="half_pixel_centers")
    return Builtin(name, indices=(1,), settings=settings)


_MASKS = _from("StridedSlice", beginMask="begin_mask", endMask="end_mask", shrinkAxisMask="shrink_axis_mask")
_UNARY = (
    "Ceil",
    "Cos",
    "Elu",
    "Exp",
    "Floor",
    "Log",
    "Relu",
    "Relu6",
    "Round",
    "Rsqrt",
    "Sin",
    "Sqrt",
    "Square",
    "Tanh",
)

ELEMENTWISE: dict[str, Builtin] = {
    **{op: Builtin(op.upper()) for op in _UNARY},
    "Abs": Builtin("ABS", NARROW),
    "Neg": Builtin("NEG", NUMBERS),
    "Sign": Builtin("SIGN", NARROW),
    "Rint": Builtin("ROUND"),
    "Sigmoid": Builtin("LOGISTIC"),
    "HardSwish": Builtin("HARD_SWISH"),
    "Gelu": Builtin("GELU", settings=_from("Gelu", approximate="approximate")),
    "LeakyRelu": Builtin("LEAKY_RELU", settings=_from("LeakyRelu", alpha="alpha")),
    "Prelu": Builtin("PRELU", max_rank=4, inputs=_prelu_inputs),
    "AddV2": _arithmetic("ADD", NUMBERS, 6),
    "Sub": _arithmetic("SUB", NUMBERS, 6),
    "Mul": _arithmetic("MUL", NUMBERS, 6),
    "RealDiv": _arithmetic("DIV", FLOAT, 5),
    "FloorDiv": Builtin("FLOOR_DIV", NARROW, 4),
    "FloorMod": Builtin("FLOOR_MOD", NUMBERS, 4),
    "Pow": Builtin("POW", NARROW, 4),
    "Atan2": Builtin("ATAN2", max_rank=8),
    "SquaredDifference": Builtin("SQUARED_DIFFERENCE", NARROW, 4),
    "Maximum": Builtin("MAXIMUM", NUMBERS, 5),
    "Minimum": Builtin("MINIMUM", NUMBERS, 5),
    "Equal": Builtin("EQUAL", ANY, 4),
    "NotEqual": Builtin("NOT_EQUAL", ANY, 4),
    "Less": Builtin("LESS", NUMBERS, 4),
    "LessEqual": Builtin("LESS_EQUAL", NUMBERS, 4),
    "Greater": Builtin("GREATER", NUMBERS, 4),
    "GreaterEqual": Builtin("GREATER_EQUAL", NUMBERS, 4),
    "LogicalAnd": Builtin("LOGICAL_AND", BOOL, 4),
    "LogicalOr": Builtin("LOGICAL_OR", BOOL, 4),
    "LogicalNot": Builtin("LOGICAL_NOT", BOOL),
    "BitwiseXor": Builtin("BITWISE_XOR", ("int32",), 4),
    "SelectV2": Builtin("SELECT_V2", ANY, 5, positions=(0,)),
}
BUILTINS: dict[str, Builtin] = {
    **ELEMENTWISE,
    "Conv": Builtin("CONV_2D", settings=_window, inputs=_linear_inputs),
    "Depthwise": Builtin("DEPTHWISE_CONV_2D", settings=_window, inputs=_linear_inputs),
    "ConvTranspose": Builtin("TRANSPOSE_CONV", indices=(3,), settings=_window, inputs=_linear_inputs),
    "Dense": Builtin(
        "FULLY_CONNECTED",
        settings=lambda node: ("FullyConnected", {"keepNumDims": node.output.rank != 2, **_activation(node)}),
        inputs=_linear_inputs,
    ),
    "BatchMatMulV2": Builtin("BATCH_MATMUL", max_rank=5, settings=_from("BatchMatMul", adjX="adj_x", adjY="adj_y")),
    "MatMul": Builtin("BATCH_MATMUL", settings=_from("BatchMatMul", adjX="transpose_a", adjY="transpose_b")),
    "MaxPool": Builtin("MAX_POOL_2D", settings=_pool),
    "AvgPool": Builtin("AVERAGE_POOL_2D", settings=_pool),
    "ResizeBilinear": _resize("RESIZE_BILINEAR", "ResizeBilinear"),
    "ResizeNearestNeighbor": _resize("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
    "Softmax": Builtin("SOFTMAX", settings=lambda node: ("Softmax", {"beta": 1.0})),
    "LogSoftmax": Builtin("LOG_SOFTMAX"),
    "LRN": Builtin(
        "LOCAL_RESPONSE_NORMALIZATION",
        settings=_from("LocalResponseNormalization", radius="depth_radius", bias="bias", alpha="alpha", beta="beta"),
    ),
    "Mean": _reducer("MEAN", NUMBERS),
    "Sum": _reducer("SUM", NUMBERS),
    "Prod": _reducer("REDUCE_PROD", NUMBERS),
    "Max": _reducer("REDUCE_MAX", NUMBERS),
    "Min": _reducer("REDUCE_MIN", NUMBERS),
    "Any": _reducer("REDUCE_ANY", BOOL),
    "All": _reducer("REDUCE_ALL", BOOL),
    "ArgMax": _arg("ARG_MAX", "ArgMax"),
    "ArgMin": _arg("ARG_MIN", "ArgMin"),
    "Cumsum": Builtin(
        "CUMSUM", NUMBERS, indices=(1,), settings=_from("Cumsum", exclusive="exclusive", reverse="reverse")
    ),
    "TopKV2": Builtin("TOPK_V2", NUMBERS, indices=(1,)),
    "Unique": Builtin(
        "UNIQUE", NUMBERS, settings=lambda n: ("Unique", {"idxOutType": tensor_type(n.outputs[1].dtype)})
    ),
    "Cast": Builtin("CAST", (*ANY, "uint8", "int8", "int16", "float16", "float64", "complex64"), 8),
    "Bitcast": Builtin("BITCAST", (*NUMBERS, "float64")),
    "Shape": Builtin(
        "SHAPE",
        (*ANY, "uint8", "int8", "int16"),
        8,
        settings=lambda node: ("Shape", {"outType": tensor_type(node.output.dtype)}),
    ),
    "Rank": Builtin("RANK", ANY, 8),
    "Reshape": Builtin("RESHAPE", (*ANY, "uint8", "int8", "int16"), 8, indices=(1,)),
    "ExpandDims": Builtin("EXPAND_DIMS", ANY, indices=(1,)),
    "Squeeze": Builtin("SQUEEZE", ANY, settings=_from("Squeeze", squeezeDims="squeeze_dims")),
    "Transpose": Builtin("TRANSPOSE", ANY, 6, indices=(1,)),
    "ConcatV2": Builtin(
        "CONCATENATION",
        ANY,
        indices=(-1,),
        settings=lambda node: ("Concatenation", {"axis": int(node.inputs[-1].array)}),
        inputs=lambda node: node.inputs[:-1],
    ),
    "Pack": Builtin("PACK", NUMBERS, settings=_from("Pack", valuesCount="N", axis="axis")),
    "Unpack": Builtin("UNPACK", (*NARROW, "bool"), settings=_from("Unpack", num="num", axis="axis")),
    "Split": Builtin("SPLIT", NUMBERS, indices=(0,), settings=_from("Split", numSplits="num_split")),
    "SplitV": Builtin("SPLIT_V", NUMBERS, indices=(1, 2), settings=_from("SplitV", numSplits="num_split")),
    "Slice": Builtin("SLICE", ANY, 5, indices=(1, 2)),
    "StridedSlice": Builtin("STRIDED_SLICE", ANY, 5, indices=(1, 2, 3), settings=_MASKS),
    "Pad": Builtin("PAD", NUMBERS, 5, indices=(1,)),
    "PadV2": Builtin("PADV2", NUMBERS, 5, indices=(1,)),
    "MirrorPad": Builtin(
        "MIRROR_PAD",
        NUMBERS,
        indices=(1,),
        settings=lambda node: ("MirrorPad", {"mode": getattr(schema.MirrorPadMode, node.attrs["mode"].decode())}),
    ),
    "ReverseV2": Builtin("REVERSE_V2", ANY, 8, indices=(1,)),
    "Tile": Builtin("TILE", ANY, 8, indices=(1,)),
    "BroadcastTo": Builtin("BROADCAST_TO", ANY, 8, indices=(1,)),
    "BroadcastArgs": Builtin("BROADCAST_ARGS", ("int32", "int64")),
    "Fill": Builtin("FILL", ANY, 8, indices=(0,)),
    "ZerosLike": Builtin("ZEROS_LIKE", NUMBERS),
    "Range": Builtin("RANGE", NUMBERS),
    "OneHot": Builtin("ONE_HOT", ANY, indices=(1,), positions=(0,), settings=_from("OneHot", axis="axis")),
    "Where": Builtin("WHERE", ANY),
    "GatherV2": Builtin(
        "GATHER",
        ANY,
        8,
        indices=(2,),
        positions=(1,),
        settings=lambda node: ("Gather", {"axis": int(node.inputs[2].array), "batchDims": node.attrs["batch_dims"]}),
        inputs=lambda node: node.inputs[:2],
    ),
    "GatherNd": Builtin("GATHER_ND", ANY, 8, positions=(1,)),
    "ScatterNd": Builtin("SCATTER_ND", NUMBERS, indices=(0, 2)),
    **{
        f"UnsortedSegment{kind}": Builtin(f"UNSORTED_SEGMENT_{kind.upper()}", NARROW, indices=(1, 2))
        for kind in ("Sum", "Prod", "Max", "Min")
    },
    "DynamicUpdateSlice": Builtin("DYNAMIC_UPDATE_SLICE", ANY, indices=(2,)),
    "DepthToSpace": Builtin("DEPTH_TO_SPACE", NUMBERS, settings=_from("DepthToSpace", blockSize="block_size")),
    "SpaceToDepth": Builtin("SPACE_TO_DEPTH", NUMBERS, settings=_from("SpaceToDepth", blockSize="block_size")),
    "SpaceToBatchND": Builtin("SPACE_TO_BATCH_ND", NUMBERS, 4, indices=(1, 2)),
    "BatchToSpaceND": Builtin("BATCH_TO_SPACE_ND", NUMBERS, 4, indices=(1, 2)),
    "NonMaxSuppressionV4": Builtin("NON_MAX_SUPPRESSION_V4", indices=(2,)),
    "RandomUniform": Builtin("RANDOM_UNIFORM", indices=(0,)),
    "RandomStandardNormal": Builtin("RANDOM_STANDARD_NORMAL", indices=(0,)),
}
IN_3D = {"Conv": "CONV_3D", "ConvTranspose": "CONV_3D_TRANSPOSE"}

SELECTION = Pass("selection", "Conv(x, kernel, bias) -> CONV_2D(x, transposed kernel, bias)")


def is_builtin(node: OpNode) -> bool:
    """Selection renames a node after its builtin; TensorFlow has upper-case names of its own, such as FFT."""
    return "settings" in node.attrs


def builtin_node(name: str, inputs: list[OpValue], like: OpNode, settings: Settings | None = None) -> OpNode:
    outputs = [OpValue(value.dtype, value.shape) for value in like.outputs]
    return OpNode(name, inputs, {"settings": settings}, outputs, like.layer, like.bodies)


@SELECTION.on(*BUILTINS)
def select(node: OpNode) -> Replacement:
    builtin = BUILTINS[node.op]
    data = [node.inputs[index] for index in builtin.data(node)]
    if is_builtin(node) or any(value.dtype not in builtin.dtypes for value in data):
        return None
    if any(value.rank > builtin.max_rank for value in (*data, *node.outputs)):
        return None
    if node.attrs.get("data_format", b"NHWC") != b"NHWC" or node.attrs.get("padding") == b"EXPLICIT":
        return None
    name = IN_3D[node.op] if node.op in IN_3D and node.output.rank == 5 else builtin.name
    selected = builtin_node(name, builtin.inputs(node), node, builtin.settings and builtin.settings(node))
    selected.attrs["saturates"] = node.attrs.get("saturates")
    return selected.outputs


@SELECTION.on("If", "While")
def select_control_flow(node: OpNode) -> Replacement:
    return builtin_node(node.op.upper(), node.inputs, node).outputs
