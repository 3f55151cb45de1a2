"""Dense layers and attention, written as matrix products."""

import math
from typing import NamedTuple

from transplant.capture.passes.fusion.editor import Editor
from transplant.ir import GraphValue, Node
from transplant.registry.values import Arguments

_PRODUCTS = ("matmul", "bmm", "einsum")


def dense(edit: Editor, root: Node) -> GraphValue | None:
    """addmm(bias, x.view(-1, k), weight).view(...) or x @ weight + bias -> linear(x, weight.T, bias)"""
    product, (result,) = edit.only_made_for(root, root.arguments.get("input"), "addmm", "mm", "matmul"), root.outputs
    if product is None or len(product.arguments) != 2 + (product.type == "addmm"):
        return None
    *biases, x, weight = product.arguments.values()
    if root.type == "add" and not biases and len(root.arguments) == 2:
        biases = [root.arguments["other"]]
    elif root.type != "reshape":
        return None
    if weight not in edit.stored or len(weight.shape) != 2 or result.shape[-1:] != weight.shape[1:]:
        return None
    bias = next(iter(biases), None)
    if biases and not (isinstance(bias, GraphValue) and bias in edit.stored and bias.shape == weight.shape[1:]):
        return None
    while edit.shape(x) != [*edit.shape(result)[:-1], weight.shape[0]]:
        if not (flattening := edit.made_by(x, "reshape")):
            return None
        x = flattening.arguments["input"]
    turned = edit.add("t", weight, weight.shape[::-1], input=weight)
    return edit.add("linear", root.outputs[0], input=x, weight=turned, bias=bias)


def own_attention(edit: Editor, root: Node) -> GraphValue | None:
    """scaled_dot_product_attention(q, repeat_kv(k), repeat_kv(v), expand(mask)) -> attention(q, k, v, mask)"""
    if root.type != "scaled_dot_product_attention" or "dropout_p" in root.arguments:
        return None
    names = {"attn_mask": "mask", "is_causal": "causal", "enable_gqa": "grouped"}
    return _attention(edit, root, {names.get(name, name): given for name, given in root.arguments.items()})


def _attention(edit: Editor, root: Node, given: Arguments) -> GraphValue:
    key, value = (_before_repeating(edit, given[name]) for name in ("key", "value"))
    if key is not given["key"] and key.shape[1] == value.shape[1] and given["query"].shape[1] == given["key"].shape[1]:
        given |= {"key": key, "value": value, "grouped": True}
    if given.get("mask"):
        given["mask"] = edit.before(given["mask"], "expand")
    width = given["query"].shape[-1]
    if isinstance(width, int) and width and given.get("scale") == width**-0.5 and given.get("safe", True):
        del given["scale"]
    return edit.add("attention", root.outputs[0], **given)


def _before_repeating(edit: Editor, x: GraphValue) -> GraphValue:
    """Keys or values before each head was repeated for its group."""
    if len(x.shape) != 4 or not isinstance(x.shape[1], int):
        return x
    if (repeat := edit.made_by(x, "repeat_interleave")) and repeat.arguments.get("dim") in (1, -3):
        return repeat.arguments["input"] if isinstance(repeat.arguments["repeats"], int) else x
    joined = edit.made_by(x, "reshape", "flatten")
    spread = joined and edit.made_by(joined.arguments["input"], "expand")
    added = spread and edit.made_by(spread.arguments["input"], "unsqueeze")
    if not spread or not added or added.arguments["dim"] not in (2, -3):
        return x
    source: GraphValue = added.arguments["input"]
    own, wide, flat = edit.shape(source), edit.shape(spread.outputs[0]), edit.shape(x)
    is_repeated = len(own) == 4 and wide[:2] + wide[3:] == own and flat[:1] + flat[2:] == own[:1] + own[2:]
    return source if is_repeated and isinstance(own[1], int) else x


class _Factors(NamedTuple):
    left: GraphValue
    right: GraphValue
    is_turned: bool  # the product is with the transpose of `right`


def _factors(node: Node) -> _Factors | None:
    if node.type != "einsum":
        return _Factors(node.arguments["input"], node.arguments["other"], False)
    terms, _, result = node.arguments["equation"].replace(" ", "").replace("...", ".").partition("->")
    left, _, right = terms.partition(",")
    if not (len(set(left)) == len(left) == len(right) == len(result) > 2) or len({*left, *right}) != len(left) + 1:
        return None
    for is_turned in (False, True):
        inner, outer = right[-2:][:: -1 if is_turned else 1]
        if (
            left[:-2] == right[:-2]
            and inner == left[-1]
            and result == left[:-1] + outer
            and "." not in left[-2:] + outer
        ):
            return _Factors(node.arguments["operands"][0], node.arguments["operands"][1], is_turned)
    return None


def spelled_attention(edit: Editor, root: Node) -> GraphValue | None:
    """dropout(softmax(q @ k.mT * scale + mask, -1)) @ v -> attention(q, k, v, mask)"""
    if root.type not in _PRODUCTS or not (second := _factors(root)) or second.is_turned:
        return None
    given: Arguments = {"value": second.right, "scale": 1.0}
    reader, x, rank = root, second.left, len(second.left.shape)
    if dropout := edit.only_made_for(reader, x, "Dropout"):
        reader, x, given["dropout"] = dropout, dropout.arguments["input"], dropout.arguments.get("p", 0.5)
    softmax = edit.only_made_for(reader, x, "softmax")
    if not softmax or softmax.arguments.get("dim") not in (-1, rank - 1) or rank not in (3, 4):
        return None
    reader, x = _without_mask(edit, softmax, softmax.arguments["input"], given)
    reader, x = _without_scale(edit, reader, x, given)
    product = edit.only_made_for(reader, x, *_PRODUCTS)
    if not product or not (first := _factors(product)) or edit.shape(x) != edit.shape(second.left):
        return None
    tensors = [first.left, first.right, second.right]
    fixed = [first.left.shape[-1], second.right.shape[-1], *(tensor.shape[1] for tensor in tensors if rank == 4)]
    if any((len(tensor.shape), tensor.dtype) != (rank, "float32") for tensor in tensors):
        return None
    if not all(isinstance(length, int) for length in fixed) or len({*fixed[2:]}) > 1:
        return None
    given["query"] = _without_scale(edit, product, first.left, given)[1]
    key = _without_scale(edit, product, first.right, given)[1]
    given["key"] = key if first.is_turned else _transposed(edit, key)
    return _attention(edit, root, given | ({"safe": False} if "mask" in given else {}))


def _transposed(edit: Editor, x: GraphValue) -> GraphValue:
    rank, node = len(x.shape), edit.made_by(x, "transpose")
    if node and {node.arguments["dim0"] % rank, node.arguments["dim1"] % rank} == {rank - 2, rank - 1}:
        source: GraphValue = node.arguments["input"]
        return source
    return edit.add("transpose", x, [*x.shape[:-2], x.shape[-1], x.shape[-2]], input=x, dim0=-1, dim1=-2)


def _without_scale(edit: Editor, reader: Node, x: GraphValue, given: Arguments) -> tuple[Node, GraphValue]:
    while (node := edit.only_made_for(reader, x, "mul", "div")) and len(node.arguments) == 2:
        rest, factor = node.arguments["input"], edit.number(node.arguments["other"])
        if not factor or not math.isfinite(factor) or not isinstance(rest, GraphValue) or rest.dtype != x.dtype:
            break
        given["scale"] *= factor if node.type == "mul" else 1 / factor
        reader, x = node, rest
    return reader, x


def _without_mask(edit: Editor, reader: Node, x: GraphValue, given: Arguments) -> tuple[Node, GraphValue]:
    """A mask that hides stays apart from one that is added, since adding -1e9 is not the same as writing it."""
    node = edit.only_made_for(reader, x, "add", "masked_fill", "where")
    if node and node.type == "add" and len(node.arguments) == 2 and len(pair := list(node.operands())) == 2:
        for scores, bias in (pair, pair[::-1]):
            if (
                edit.made_by(_without_scale(edit, node, scores, {"scale": 1})[1], *_PRODUCTS)
                and bias.dtype == "float32"
            ):
                given["mask"] = bias
                return node, scores
    if node and node.type != "add" and isinstance(scores := node.arguments["input"], GraphValue):
        mask = node.arguments["condition" if node.type == "where" else "mask"]
        fill = edit.number(node.arguments["other" if node.type == "where" else "value"])
        if fill is not None and not math.isnan(fill) and fill != math.inf and mask.dtype == "bool":
            given["mask"] = mask if node.type == "where" else edit.add("logical_not", mask, input=mask)
            given["mask_value"] = None if fill == -math.inf else float(fill)
            return node, scores
    return reader, x
