"""Spellings that XNNPACK, the CPU delegate, takes whole. Each operator that it leaves splits the graph."""

from transplant.export.graph import Node, Replacement, Rules, constant

FOR_XNNPACK = Rules()


@FOR_XNNPACK.on("Relu", "Relu6")
def activation_after_arithmetic(node: Node) -> Replacement:
    x = node.inputs[0]
    if x.op in ("AddV2", "Mul") and x.uses <= 1 and x.dtype == "float32" and "activation" not in x.node.attrs:
        return x.node.but(activation=node.op) if x.rank <= 6 else None
    return None


@FOR_XNNPACK.on("Squeeze", "ExpandDims")
def as_reshape(node: Node) -> Replacement:
    shape = node.output.shape
    if shape is None or shape.count(None) > 1 or 0 in shape:
        return None
    return node.becomes("Reshape", [node.inputs[0], constant([-1 if n is None else n for n in shape], "int32")])
