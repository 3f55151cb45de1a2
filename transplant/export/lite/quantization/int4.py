"""Stores the kernel of a dense layer, or an embedding table, in int4.

Sixteen levels are too few for a whole row, so each row is cut into blocks of 32 numbers, and each block has a float16
scale of its own. `weight_only.py` decides which nodes come here.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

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

BLOCK_SIZE = 32
_MAX_MAGNITUDE = 4e5  # A larger weight could need a scale beyond float16, whose largest number is 65,504.
_TOP_LEVELS = (7.0, 7.5, 8.0, 8.5)  # A block's largest magnitude is tried at each of these levels.
_ROWS_AT_A_TIME = 1024  # This bounds the memory that trying those levels takes.
_ACTIVATION_BUILTINS: dict[object, str] = {ActivationFunctionType.RELU: "RELU", ActivationFunctionType.RELU6: "RELU6"}


class _RoundedRows(NamedTuple):
    packed: np.ndarray  # two levels in each byte, the first in the low half
    scales: np.ndarray  # float16, one for each block
    squared_errors: np.ndarray  # summed over each block


def can_quantize(weight: OpValue) -> bool:
    """Return whether a value is a constant matrix whose rows are whole blocks, and whose scales will fit float16."""
    if not weight.is_constant or weight.rank != 2 or weight.shape[1] % BLOCK_SIZE:
        return False
    return bool(np.abs(weight.array).max() < _MAX_MAGNITUDE)  # false for NaN too


def quantize_matrix(matrix: np.ndarray) -> tuple[OpValue, float]:
    """Return a float matrix as an int4 constant with block scales, and the relative rms error of that."""
    starts = range(0, len(matrix), _ROWS_AT_A_TIME)
    parts = [_round_rows(matrix[start : start + _ROWS_AT_A_TIME]) for start in starts]
    packed, scales, squared_errors = map(np.concatenate, zip(*parts, strict=True))
    error = float(np.sqrt(squared_errors.sum()) / max(np.linalg.norm(matrix), 1e-30))
    return OpValue("int4", matrix.shape, packed, block_scales=constant(scales)), error


def _round_rows(rows: np.ndarray) -> _RoundedRows:
    """Round each block to the levels -8 to 7, with the scale that gives the smallest squared error.

    Four scales are tried for each block. The finer ones clip the block's largest number, and round the others better.
    """
    blocks = rows.reshape(len(rows), -1, BLOCK_SIZE)
    largest = np.abs(blocks).max(2, keepdims=True)
    candidates = np.maximum(largest / np.reshape(_TOP_LEVELS, (-1, 1, 1, 1)), 1e-7)  # [candidate, row, block, 1]
    candidates = candidates.astype("float16").astype("float32")  # as the file will store them
    squared_errors = np.square(np.rint(blocks / candidates).clip(-8, 7) * candidates - blocks).sum(3, keepdims=True)
    scales = np.take_along_axis(candidates, squared_errors.argmin(0)[None], 0)[0]
    levels = np.rint(blocks / scales).clip(-8, 7).astype("int8").reshape(len(rows), -1).view("uint8")
    packed = (levels[:, 0::2] & 0x0F) | (levels[:, 1::2] << 4)
    return _RoundedRows(packed, scales[..., 0].astype("float16"), squared_errors.min(0))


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
