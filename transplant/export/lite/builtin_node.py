"""Defines the node of a TFLite builtin operator.

Selection (`selection.py`) replaces the nodes of TensorFlow operators by these. A plain `OpNode` that is left after
selection has no builtin form. It is refused, or with `--allow-flex` written as a Flex operator.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from ai_edge_litert import schema_py_generated as schema

from transplant.export.ir.graph import OpNode, OpShape, OpValue


class BuiltinOptions(NamedTuple):
    """The options of one builtin operator, in the words of TFLite's schema.

    Attributes:
        table: The name of the schema's table without its suffix, such as "Conv2D" for `Conv2DOptions`.
        fields: The values of that table's fields, such as `{"strideH": 2}`. A missing field has the schema's default.
    """

    table: str
    fields: Mapping[str, object]

    def __str__(self) -> str:
        return f"{self.table}Options({', '.join(f'{name}={value}' for name, value in self.fields.items())})"


@dataclass(eq=False, repr=False)
class BuiltinNode(OpNode):
    """One use of a TFLite builtin. `op` is its name in the schema, such as "CONV_2D", and `inputs` are in its order.

    The file stores `options`, which is None for a builtin that has none. It does not store `attrs`, which here holds
    only the marks that one pass leaves for another.
    """

    options: BuiltinOptions | None = None

    def option(self, name: str) -> object:
        """Return one field of the options, which must have been set."""
        assert self.options is not None, f"{self.op} has no options"
        return self.options.fields[name]

    def with_options(self, **fields: object) -> Self:
        """Return a copy of this node, with new outputs, in which these fields of the options are set."""
        assert self.options is not None, f"{self.op} has no options"
        options = BuiltinOptions(self.options.table, {**self.options.fields, **fields})
        return dataclasses.replace(self.copy(), options=options)

    def printed_attributes(self) -> list[str]:
        marks = super().printed_attributes()
        return marks if self.options is None else [str(self.options), *marks]


def builtin_value(
    op: str,
    inputs: Sequence[OpValue],
    dtype: str,
    shape: OpShape | None,
    layer: str,
    options: BuiltinOptions | None = None,
) -> OpValue:
    """Make a builtin node that has one output of this dtype and shape, and return that output."""
    return BuiltinNode(op, list(inputs), {}, [OpValue(dtype, shape)], layer, options=options).output


def builtin_like(
    node: OpNode, op: str, inputs: Sequence[OpValue], options: BuiltinOptions | None = None
) -> BuiltinNode:
    """Make a builtin node that can replace `node`: it has the same layer and bodies, and outputs of the same types."""
    outputs = [OpValue(value.dtype, value.shape) for value in node.outputs]
    return BuiltinNode(op, list(inputs), {}, outputs, node.layer, node.bodies, options)


def builtin_shape_of(x: OpValue, layer: str) -> OpValue:
    """Return the output of a new SHAPE node: the shape that `x` has at run time, as an int32 vector."""
    options = BuiltinOptions("Shape", {"outType": tensor_type("int32")})
    return builtin_value("SHAPE", [x], "int32", (x.rank,), layer, options)


def tensor_type(dtype: str) -> int:
    """Return the schema's code for a dtype such as "float32"."""
    return int(getattr(schema.TensorType, dtype.upper()))
