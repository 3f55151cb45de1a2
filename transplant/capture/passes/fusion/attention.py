"""Fuses attention into one `attention` node, whether the model calls PyTorch's function or writes out the products.

These patterns match by structure. `reference/fused_ops.py` defines what the new node computes.
"""

import math
from typing import NamedTuple

from transplant.capture.passes.fusion.editor import GraphEditor
from transplant.ir import GraphValue, Node
from transplant.registry.values import Arguments

_PRODUCTS = ("matmul", "bmm", "einsum")
_RENAMED_ARGUMENTS = {"attn_mask": "mask", "is_causal": "causal", "enable_gqa": "grouped"}


def simplify_builtin_attention(editor: GraphEditor, root: Node) -> GraphValue | None:
    """Replaces a call of `scaled_dot_product_attention` without dropout by `attention`.

        scaled_dot_product_attention(q, repeat_kv(k), repeat_kv(v), expand(mask))
            ->    attention(q, k, v, mask, grouped=True)

    The two compute the same. The new node shares key heads and broadcasts the mask itself, so it needs no such copies.
    """
    if root.type != "scaled_dot_product_attention" or "dropout_p" in root.arguments:
        return None
    arguments = {_RENAMED_ARGUMENTS.get(name, name): argument for name, argument in root.arguments.items()}
    return _add_attention(editor, root, arguments)


def fuse_attention(editor: GraphEditor, root: Node) -> GraphValue | None:
    """Replaces attention that is written as two matrix products and a softmax.

        dropout(softmax(q @ k.mT * scale + mask, -1)) @ v    ->    attention(q, k, v, mask, scale, dropout)

    The match goes backwards from the second product. Dropout, mask and scale are optional. A constant factor commutes
    with the product, so it may also be on `q` or `k`. Nothing else may read the scores or the attention weights, which
    would then be computed twice. The tensors must be float32, of rank 3 or 4, with fixed widths and head counts.
    """
    second_product = _matrix_factors(root) if root.type in _PRODUCTS else None
    if second_product is None or second_product.is_right_transposed:
        return None
    attention_weights, value, _ = second_product
    rank = len(attention_weights.shape)
    arguments: Arguments = {"value": value, "scale": 1.0}
    dropout = editor.exclusive_producer(root, attention_weights, "Dropout")
    if dropout is None:
        softmax = editor.exclusive_producer(root, attention_weights, "softmax")
    else:
        arguments["dropout"] = dropout.arguments.get("p", 0.5)
        softmax = editor.exclusive_producer(dropout, dropout.arguments["input"], "softmax")
    if softmax is None or softmax.arguments.get("dim") not in (-1, rank - 1) or rank not in (3, 4):
        return None
    masked = _strip_mask(editor, softmax, softmax.arguments["input"])
    arguments |= masked.mask_arguments
    reader, scores, scale = _strip_scale(editor, masked.reader, masked.scores, 1.0)
    product_node = editor.exclusive_producer(reader, scores, *_PRODUCTS)
    if product_node is None or editor.shape(scores) != editor.shape(attention_weights):  # A mask may have broadcast.
        return None
    first_product = _matrix_factors(product_node)
    if first_product is None or not _fit_attention_layer(first_product.left, first_product.right, value, rank):
        return None
    _, query, scale = _strip_scale(editor, product_node, first_product.left, scale)
    _, key, scale = _strip_scale(editor, product_node, first_product.right, scale)
    if not first_product.is_right_transposed:
        key = _swap_last_axes(editor, key)
    arguments |= {"scale": scale, "query": query, "key": key}
    if "mask" in arguments:
        arguments["safe"] = False  # For a query that sees no key, a plain softmax does not give zeros.
    return _add_attention(editor, root, arguments)


def _fit_attention_layer(query: GraphValue, key: GraphValue, value: GraphValue, rank: int) -> bool:
    """Whether all three are float32 of this rank, with fixed widths and, at rank 4, the same fixed number of heads."""
    tensors = (query, key, value)
    if any(len(tensor.shape) != rank or tensor.dtype != "float32" for tensor in tensors):
        return False
    if not (isinstance(query.shape[-1], int) and isinstance(value.shape[-1], int)):
        return False
    return rank == 3 or all(
        isinstance(tensor.shape[1], int) and tensor.shape[1] == query.shape[1] for tensor in tensors
    )


def _add_attention(editor: GraphEditor, root: Node, arguments: Arguments) -> GraphValue:
    """Adds an `attention` node. It drops the repetition of key heads, the expansion of the mask and a default scale."""
    arguments = dict(arguments)
    query = arguments["query"]
    key = _skip_head_repetition(editor, arguments["key"])
    value = _skip_head_repetition(editor, arguments["value"])
    if key is not arguments["key"] and key.shape[1] == value.shape[1] and query.shape[1] == arguments["key"].shape[1]:
        arguments |= {"key": key, "value": value, "grouped": True}
    if arguments.get("mask"):
        arguments["mask"] = editor.skip(arguments["mask"], "expand")
    width = query.shape[-1]
    has_default_scale = isinstance(width, int) and width > 0 and arguments.get("scale") == width**-0.5
    if has_default_scale and arguments.get("safe", True):
        del arguments["scale"]
    return editor.add("attention", root.outputs[0], **arguments)


def _skip_head_repetition(editor: GraphEditor, x: GraphValue) -> GraphValue:
    """Returns keys or values as they were before each head was repeated for its group of queries, or else `x` itself.

    For a source of shape `[n, heads, t, width]`, it recognizes these two forms:

        source.repeat_interleave(group, dim=1)
        source[:, :, None].expand(n, heads, group, t, width).reshape(n, heads * group, t, width)
    """
    if len(x.shape) != 4 or not isinstance(x.shape[1], int):
        return x
    repeat = editor.producer(x, "repeat_interleave")
    if repeat and repeat.arguments.get("dim") in (1, -3):
        return repeat.arguments["input"] if isinstance(repeat.arguments["repeats"], int) else x
    reshape = editor.producer(x, "reshape", "flatten")
    expand = editor.producer(reshape.arguments["input"], "expand") if reshape else None
    unsqueeze = editor.producer(expand.arguments["input"], "unsqueeze") if expand else None
    if expand is None or unsqueeze is None or unsqueeze.arguments["dim"] not in (2, -3):
        return x
    source: GraphValue = unsqueeze.arguments["input"]
    source_shape = editor.shape(source)
    if len(source_shape) != 4 or not isinstance(source_shape[1], int):
        return x
    expands_only_the_group = _without_axis(editor.shape(expand.outputs[0]), 2) == source_shape
    changes_only_the_heads = _without_axis(editor.shape(x), 1) == _without_axis(source_shape, 1)
    return source if expands_only_the_group and changes_only_the_heads else x


def _without_axis(shape: list[object], axis: int) -> list[object]:
    return shape[:axis] + shape[axis + 1 :]


class _MatrixFactors(NamedTuple):
    """The operands of a batched matrix product: `left @ right`, or `left @ right.mT` if `is_right_transposed`."""

    left: GraphValue
    right: GraphValue
    is_right_transposed: bool


def _matrix_factors(node: Node) -> _MatrixFactors | None:
    """Returns the factors of a `matmul`, `bmm` or `einsum`. None for an `einsum` that is no batched matrix product.

    "bhij,bhjd->bhid" is a plain product, and "bhid,bhjd->bhij" is one with the transpose of the right operand.
    """
    if node.type != "einsum":
        return _MatrixFactors(node.arguments["input"], node.arguments["other"], False)
    equation = node.arguments["equation"].replace(" ", "").replace("...", ".")  # An ellipsis counts as one label.
    operand_labels, _, result = equation.partition("->")
    left, _, right = operand_labels.partition(",")
    has_equal_ranks = len(left) == len(right) == len(result) > 2
    has_one_new_label = len(set(left)) == len(left) and len({*left, *right}) == len(left) + 1
    if not has_equal_ranks or not has_one_new_label or left[:-2] != right[:-2]:
        return None
    is_right_transposed = right[-1] == left[-1]
    summed, kept = (right[-1], right[-2]) if is_right_transposed else (right[-2], right[-1])
    if summed != left[-1] or result != left[:-1] + kept or "." in left[-2:] + kept:
        return None
    left_operand, right_operand = node.arguments["operands"]
    return _MatrixFactors(left_operand, right_operand, is_right_transposed)


def _swap_last_axes(editor: GraphEditor, x: GraphValue) -> GraphValue:
    """Returns `x.mT`. If `x` is itself such a transpose, that is its input, and no node is added."""
    rank = len(x.shape)
    transpose = editor.producer(x, "transpose")
    if transpose and {transpose.arguments["dim0"] % rank, transpose.arguments["dim1"] % rank} == {rank - 2, rank - 1}:
        source: GraphValue = transpose.arguments["input"]
        return source
    return editor.add("transpose", x, [*x.shape[:-2], x.shape[-1], x.shape[-2]], input=x, dim0=-1, dim1=-2)


class _Unscaled(NamedTuple):
    """A tensor before its multiplications by constants."""

    reader: Node  # the node that reads `value`
    value: GraphValue
    scale: float


def _strip_scale(editor: GraphEditor, reader: Node, x: GraphValue, scale: float) -> _Unscaled:
    """Goes back from `x`, an operand of `reader`, through multiplications and divisions by finite, non-zero constants.

    It passes only nodes whose results nothing else reads. Their factors are multiplied into `scale`.
    """
    while True:
        node = editor.exclusive_producer(reader, x, "mul", "div")
        if node is None or len(node.arguments) != 2:
            break
        unscaled = node.arguments["input"]
        factor = editor.constant_number(node.arguments["other"])
        if not factor or not math.isfinite(factor) or not isinstance(unscaled, GraphValue) or unscaled.dtype != x.dtype:
            break
        scale *= factor if node.type == "mul" else 1 / factor
        reader, x = node, unscaled
    return _Unscaled(reader, x, scale)


class _Unmasked(NamedTuple):
    """Attention scores before their mask."""

    reader: Node  # the node that reads `scores`
    scores: GraphValue
    mask_arguments: Arguments  # the arguments with which `attention` applies the mask; empty if there is none


def _strip_mask(editor: GraphEditor, softmax: Node, x: GraphValue) -> _Unmasked:
    """Goes back from `x`, the input of the softmax, through one node that masks the scores, if there is one.

        scores + bias                     ->    mask=bias
        where(keep, scores, -1e9)         ->    mask=keep, mask_value=-1e9
        scores.masked_fill(hide, -1e9)    ->    mask=~hide, mask_value=-1e9

    An additive mask stays additive and a boolean one stays boolean, because adding -1e9 is not the same as writing it.
    """
    no_mask = _Unmasked(softmax, x, {})
    node = editor.exclusive_producer(softmax, x, "add", "masked_fill", "where")
    if node is None:
        return no_mask
    if node.type == "add":
        operands = list(node.operands())
        if len(node.arguments) != 2 or len(operands) != 2:
            return no_mask
        for scores, bias in (operands, operands[::-1]):
            unscaled = _strip_scale(editor, node, scores, 1.0).value
            if editor.producer(unscaled, *_PRODUCTS) and bias.dtype == "float32":
                return _Unmasked(node, scores, {"mask": bias})
        return no_mask
    scores = node.arguments["input"]
    mask = node.arguments["condition" if node.type == "where" else "mask"]
    fill = editor.constant_number(node.arguments["other" if node.type == "where" else "value"])
    if not isinstance(scores, GraphValue) or mask.dtype != "bool":
        return no_mask
    if fill is None or math.isnan(fill) or fill == math.inf:
        return no_mask
    is_visible = mask if node.type == "where" else editor.add("logical_not", mask, input=mask)
    return _Unmasked(node, scores, {"mask": is_visible, "mask_value": None if fill == -math.inf else float(fill)})
