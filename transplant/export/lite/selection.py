"""Selects a TFLite builtin for each operator of the inference graph.

This pass runs after legalization has left only operators that `builtin_ops.py` lists, in the dtypes and ranks that
their kernels accept. It replaces each by a `BuiltinNode`:

    Conv(x, kernel[h, w, in, out], bias, strides=(2, 2), activation=Relu)
    -> CONV_2D(x, kernel[out, h, w, in], bias, Conv2DOptions(strideH=2, strideW=2, fusedActivationFunction=1, ...))

A node for which no builtin fits stays a TensorFlow operator, which the file can hold only as a Flex operator.
"""

from transplant.export.ir.graph import OpNode
from transplant.export.ir.passes import Pass, Replacement
from transplant.export.lite.builtin_node import builtin_like
from transplant.export.lite.builtin_ops import BUILTINS, Builtin

SELECTION = Pass("selection", "Conv(x, kernel, bias) -> CONV_2D(x, transposed kernel, bias)")
_BUILTINS_IN_3D = {"Conv": "CONV_3D", "ConvTranspose": "CONV_3D_TRANSPOSE"}


@SELECTION.on(*BUILTINS)
def select_builtin(node: OpNode) -> Replacement:
    """Replace a node by the builtin that the table lists for it, if that builtin's kernel accepts the node."""
    builtin = BUILTINS[node.op]
    if not _kernel_accepts(builtin, node):
        return None
    is_3d_convolution = node.op in _BUILTINS_IN_3D and node.output.rank == 5
    name = _BUILTINS_IN_3D[node.op] if is_3d_convolution else builtin.name
    selected = builtin_like(node, name, builtin.inputs(node), builtin.options(node) if builtin.options else None)
    if node.attrs.get("saturates"):  # a mark for integer quantization; see `quantization/preparation.py`
        selected.attrs["saturates"] = True
    return selected.outputs


def _kernel_accepts(builtin: Builtin, node: OpNode) -> bool:
    """Return whether the builtin's kernel takes the node's dtypes, ranks, data format and kind of padding."""
    data = [node.inputs[index] for index in builtin.data(node)]
    if any(value.dtype not in builtin.dtypes for value in data):
        return False
    if any(value.rank > builtin.max_rank for value in (*data, *node.outputs)):
        return False
    return bool(node.attrs.get("data_format", b"NHWC") == b"NHWC" and node.attrs.get("padding") != b"EXPLICIT")


@SELECTION.on("If", "While")
def select_control_flow(node: OpNode) -> Replacement:
    """Replace `If` by IF, and `While` by WHILE. The writer fills in their options, which number the bodies."""
    return builtin_like(node, node.op.upper(), node.inputs).outputs
