"""Stores the kernel of a dense layer, or an embedding table, in int4.

Sixteen levels are too few for a whole row, so each row is cut into blocks of 32 numbers, and each block has a float16
scale of its own. `weight_only.py` decides which nodes come here.
"""

import math
from collections.abc import Mapping

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType

from transplant.export.ir.graph import OpValue, constant
from transplant.export.lite.builtin_node import (
    BuiltinNode,
    BuiltinOptions,
    builtin_like,
    builtin_shape_of,
    builtin_value,
)
from transplant.export.lite.quantization.shared import RoundedWeight

BLOCK_SIZE = 32
_MAX_MAGNITUDE = 4e5  # A larger weight could need a scale beyond float16, whose largest number is 65,504.
_SCALE_FACTORS = (1.05, 1.0, 0.95, 0.9, 0.85)  # The finest scale that clips nothing is tried at these multiples.
_MIN_SCALE = 2**-23  # A block of zeros gets this, since XNNPACK takes only positive scales.
_BFLOAT16_BITS = np.uint32(0xFFFF0000)  # of a float32
_ROWS_AT_A_TIME = 256  # This bounds the memory that rounding takes.
_ACTIVATION_BUILTINS: dict[object, str] = {ActivationFunctionType.RELU: "RELU", ActivationFunctionType.RELU6: "RELU6"}


def can_quantize(matrix: np.ndarray) -> bool:
    """Return whether an array is a matrix whose rows are whole blocks, and whose scales will fit float16."""
    if matrix.ndim != 2 or matrix.shape[1] % BLOCK_SIZE:
        return False
    return bool(np.abs(matrix).max() < _MAX_MAGNITUDE)  # false for NaN too


def round_to_nearest(matrix: np.ndarray) -> RoundedWeight:
    """Round each number of a matrix to its nearest level. `gptq.py` does better where the inputs are known."""
    scales = block_scales(matrix, importance=np.ones(matrix.shape[1]))
    levels = np.zeros(matrix.shape, "int8")
    squared_error = 0.0
    for rows in _row_groups(matrix):
        row_scales = scales[rows].repeat(BLOCK_SIZE, axis=1)
        levels[rows] = nearest_levels(matrix[rows] / row_scales)
        squared_error += np.square(levels[rows] * row_scales - matrix[rows]).sum(dtype="float64")
    return packed(levels, scales, math.sqrt(squared_error) / max(float(np.linalg.norm(matrix)), 1e-30))


def block_scales(matrix: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """Return the scale [row, block] that gives each block the smallest squared error, weighted by column.

    Several scales are tried. The finer ones clip the block's largest number, and round the others better.
    """
    column_weights = importance.astype("float32").reshape(-1, 1, BLOCK_SIZE)
    scales = np.zeros((len(matrix), len(column_weights)), "float32")
    for rows in _row_groups(matrix):
        blocks = np.ascontiguousarray(matrix[rows].T).reshape(len(column_weights), BLOCK_SIZE, -1)  # [block, 32, row]
        unclipped = np.maximum(blocks.max(1, keepdims=True) / 7, blocks.min(1, keepdims=True) / -8)
        candidates = np.stack([_storable(unclipped * factor) for factor in _SCALE_FACTORS])
        errors = [column_weights @ np.square(nearest_levels(blocks / scale) * scale - blocks) for scale in candidates]
        scales[rows] = np.take_along_axis(candidates, np.argmin(errors, 0)[None], 0)[0, :, 0].T
    return scales


def _row_groups(matrix: np.ndarray) -> list[slice]:
    return [slice(start, start + _ROWS_AT_A_TIME) for start in range(0, len(matrix), _ROWS_AT_A_TIME)]


def _storable(scales: np.ndarray) -> np.ndarray:
    """Round float32 scales to numbers that both float16 and bfloat16 hold. XNNPACK turns the file's into the latter."""
    in_bfloat16 = (np.maximum(scales, _MIN_SCALE).view("uint32") & _BFLOAT16_BITS).view("float32")
    return np.asarray(in_bfloat16.astype("float16").astype("float32"))


def nearest_levels(numbers: np.ndarray) -> np.ndarray:
    """Round numbers, which are in units of their scale, to the levels -8 to 7."""
    return np.asarray(np.rint(numbers).clip(-8, 7))


def packed(levels: np.ndarray, scales: np.ndarray, relative_error: float) -> RoundedWeight:
    """Return int8 levels as the file stores them: two in each byte, the first in the low half."""
    nibbles = np.ascontiguousarray(levels).view("uint8")
    pairs = (nibbles[:, 0::2] & 0x0F) | (nibbles[:, 1::2] << 4)
    return RoundedWeight(pairs, scales.astype("float16"), relative_error)


def int4_constant(weight: RoundedWeight) -> OpValue:
    """Return a new constant for a result of `packed`."""
    shape = (len(weight.levels), 2 * weight.levels.shape[1])
    return OpValue("int4", shape, weight.levels, block_scales=constant(weight.scales))


def int4_dense(dense: BuiltinNode, kernel: OpValue, attrs: Mapping[str, object]) -> OpValue:
    """Return the output of a dense layer with this int4 kernel. The node that reads the kernel gets `attrs`.

    An activation becomes an operator of its own, because without XNNPACK, LiteRT 1.4 to 2.3 skip a fused one:

        FULLY_CONNECTED(x, w, bias, RELU)  ->  RELU(FULLY_CONNECTED(x, w in int4, bias))
    """
    x, _, bias = dense.inputs
    product = dense.copy([x, kernel, bias], **attrs)
    product = product.with_options(asymmetricQuantizeInputs=True, fusedActivationFunction=ActivationFunctionType.NONE)
    activation = dense.option("fusedActivationFunction")
    if activation == ActivationFunctionType.NONE:
        return product.output
    return builtin_like(dense, _ACTIVATION_BUILTINS[activation], [product.output]).output


def int4_lookup(gather: BuiltinNode, table: OpValue, attrs: Mapping[str, object]) -> OpValue:
    """Return the output of a lookup in this int4 table. The node that reads the table gets `attrs`.

    EMBEDDING_LOOKUP is the only builtin that reads such a table, and it takes a vector of int32 ids:

        GATHER(table, ids)  ->  RESHAPE(EMBEDDING_LOOKUP(RESHAPE(CAST(ids), [-1]), table in int4), [*ids.shape, width])
    """
    ids = gather.inputs[1]
    layer = gather.layer
    width = table.shape[1]
    id_count = math.prod(ids.shape) if ids.is_static else None
    int32_ids = ids if ids.dtype == "int32" else builtin_value("CAST", [ids], "int32", ids.shape, layer)
    flat_ids = builtin_value("RESHAPE", [int32_ids, constant([-1], "int32")], "int32", (id_count,), layer)
    rows = builtin_value("EMBEDDING_LOOKUP", [flat_ids, table], "float32", (id_count, width), layer)
    rows.node.attrs.update(attrs)
    if ids.is_static:
        shape = constant(gather.output.shape, "int32")
    else:
        sizes = [builtin_shape_of(ids, layer), constant([width], "int32")]
        along_axis_0 = BuiltinOptions("Concatenation", {"axis": 0})
        shape = builtin_value("CONCATENATION", sizes, "int32", (ids.rank + 1,), layer, along_axis_0)
    return builtin_value("RESHAPE", [rows, shape], "float32", gather.output.shape, layer)
