"""Fuses a matrix product with a stored weight into a dense layer."""

from transplant.capture.passes.fusion.editor import GraphEditor
from transplant.ir import GraphValue, Node


def fuse_dense(editor: GraphEditor, root: Node) -> GraphValue | None:
    """Replaces a product with a stored matrix, together with the addition or reshape after it, by `linear`.

        x @ weight + bias                                            ->    linear(x, weight.T, bias)
        addmm(bias, x.reshape(-1, k), weight).reshape(n, t, width)   ->    linear(x, weight.T, bias)

    The second form is GPT-2's `Conv1D`, and may also lack the bias. `linear` works on the last axis of a tensor of any
    rank. So reshapes that only merge the leading axes before the product, and split them again after it, can go.
    """
    product = editor.exclusive_producer(root, root.arguments.get("input"), "addmm", "mm", "matmul")
    if product is None:
        return None
    if len(product.arguments) != (3 if product.type == "addmm" else 2):  # It scales by `alpha` or `beta`.
        return None
    bias = None
    if product.type == "addmm":
        bias, x, weight = product.arguments.values()
    else:
        x, weight = product.arguments.values()
    if root.type == "add" and bias is None and len(root.arguments) == 2:
        bias = root.arguments["other"]
    elif root.type != "reshape":
        return None
    (result,) = root.outputs
    if weight not in editor.stored or len(weight.shape) != 2 or result.shape[-1:] != weight.shape[1:]:
        return None
    is_stored_vector = isinstance(bias, GraphValue) and bias in editor.stored and bias.shape == weight.shape[1:]
    if bias is not None and not is_stored_vector:
        return None
    # Go back through reshapes, to the tensor that has the result's leading axes.
    while editor.shape(x) != [*editor.shape(result)[:-1], weight.shape[0]]:
        reshape = editor.producer(x, "reshape")
        if reshape is None:
            return None
        x = reshape.arguments["input"]
    transposed = editor.add("t", weight, weight.shape[::-1], input=weight)
    return editor.add("linear", result, input=x, weight=transposed, bias=bias)
