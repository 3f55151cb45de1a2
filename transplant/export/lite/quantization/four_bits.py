"""Dense kernels and tables in int4, with a float16 scale for each block of a row."""

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType

from transplant.export.ir.graph import OpNode, OpValue, constant
from transplant.export.lite.builtin_ops import tensor_type

BLOCK = 32
_REACHES = (7.0, 7.5, 8.0, 8.5)  # how many steps a block's largest number is tried at; the ends are clipped
_ROWS = 1024  # at a time
_ACTIVATIONS = {ActivationFunctionType.RELU: "RELU", ActivationFunctionType.RELU6: "RELU6"}


def in_four_bits(node: OpNode) -> list[OpValue] | None:
    is_table = node.op == "GATHER" and node.attrs["settings"][1] == {"axis": 0, "batchDims": 0}
    if node.op != "FULLY_CONNECTED" and not (is_table and node.inputs[1].rank and "holds_scales" not in node.attrs):
        return None
    weight = node.inputs[not is_table]
    if not weight.is_constant or weight.rank != 2 or weight.shape[1] % BLOCK or not np.abs(weight.array).max() < 4e5:
        return None
    parts = [_rounded(weight.array[start : start + _ROWS]) for start in range(0, len(weight.array), _ROWS)]
    packed, scales, squares = map(np.concatenate, zip(*parts, strict=True))
    blocks = OpValue("int4", weight.shape, packed, block_scales=constant(scales))
    loss = float(np.sqrt(squares.sum()) / max(np.linalg.norm(weight.array), 1e-30))
    if not is_table:
        return [_product(node, blocks, loss)]
    return [_looked_up(node, blocks, loss)]


def _product(dense: OpNode, kernel: OpValue, loss: float) -> OpValue:
    """An activation becomes an operator of its own: without XNNPACK, LiteRT 1.4 to 2.3 skip a fused one."""
    table, fields = dense.attrs["settings"]
    settings = (
        table,
        fields | {"asymmetricQuantizeInputs": True, "fusedActivationFunction": ActivationFunctionType.NONE},
    )
    product = dense.but([dense.inputs[0], kernel, dense.inputs[2]], loss=loss, settings=settings)
    if fields["fusedActivationFunction"] == ActivationFunctionType.NONE:
        return product
    return dense.becomes(_ACTIVATIONS[fields["fusedActivationFunction"]], [product], settings=None)


def _rounded(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two numbers to a byte, the scales, and the squared errors."""
    blocks = rows.reshape(len(rows), -1, BLOCK)
    tried = np.maximum(np.abs(blocks).max(2, keepdims=True) / np.reshape(_REACHES, (-1, 1, 1, 1)), 1e-7)
    tried = tried.astype("float16").astype("float32")
    squares = np.square(np.rint(blocks / tried).clip(-8, 7) * tried - blocks).sum(3, keepdims=True)
    scales = np.take_along_axis(tried, squares.argmin(0)[None], 0)[0]
    steps = np.rint(blocks / scales).clip(-8, 7).astype("int8").reshape(len(rows), -1).view("uint8")
    return steps[:, 0::2] & 15 | steps[:, 1::2] << 4, scales[..., 0].astype("float16"), squares.min(0)


def _looked_up(gather: OpNode, table: OpValue, loss: float) -> OpValue:
    """The one builtin that reads such blocks takes a row of int32 ids."""

    def builtin(op: str, inputs: list[OpValue], dtype: str, shape: tuple[int | None, ...], **attrs: object) -> OpValue:
        return OpNode(op, inputs, {"settings": None} | attrs, [OpValue(dtype, shape)], gather.layer).output

    ids, width = gather.inputs[1], table.shape[1]
    count = int(np.prod(ids.shape)) if ids.is_static else None
    narrow = ids if ids.dtype == "int32" else builtin("CAST", [ids], "int32", ids.shape)
    row = builtin("RESHAPE", [narrow, constant([-1], "int32")], "int32", (count,))
    rows = builtin("EMBEDDING_LOOKUP", [row, table], "float32", (count, width), loss=loss)
    if ids.is_static:
        shape = constant(gather.output.shape, "int32")
    else:
        sizes = builtin("SHAPE", [ids], "int32", (ids.rank,), settings=("Shape", {"outType": tensor_type("int32")}))
        joined = "Concatenation", {"axis": 0}
        shape = builtin("CONCATENATION", [sizes, constant([width], "int32")], "int32", (ids.rank + 1,), settings=joined)
    return builtin("RESHAPE", [rows, shape], "float32", gather.output.shape)
