"""The inference graph: TensorFlow's operators and a few fused ones, with weights held as NumPy arrays.

The fused operators, all channels-last:

    Conv, Depthwise, Dense  (x, kernel, bias)          kernels in TensorFlow's layouts; may carry an `activation`
    ConvTranspose           (x, kernel, bias, shape)
    Normalize               (x)                        zero mean and unit variance over `axes`
    Prelu (x, slope), Gelu (x), HardSwish (x)
    Require                 (x, condition)             x, or an error with a `message`
    DynamicUpdateSlice      (stack, item, start)       the stack, with the item written at start
    OnGrid                  (x)                        x, on the int8 `grid` that training set
    If, While                                          hold their `bodies` as graphs
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

Shape: TypeAlias = tuple[int | None, ...]
LINEAR = ("Conv", "Depthwise", "ConvTranspose", "Dense")


@dataclass(eq=False, repr=False)
class OpValue:
    dtype: str
    shape: Any  # a Shape, or None where even the rank is unknown
    array: Any = None  # set for a constant
    node: "OpNode" = None  # type: ignore[assignment]  # what computes it; rules test `op` first, so None is not typed
    uses: int = 0  # a guide to whether a rewrite pays, never to whether it is right
    scales: Any = None  # of a quantized tensor: what one step stands for
    zero_point: int = 0
    block_scales: "OpValue | None" = None  # of an int4 matrix, whose `array` holds two numbers a byte
    stand_in: Any = None  # its tensor in the tracer, for shape inference

    @property
    def op(self) -> str | None:
        return self.node.op if self.node else None

    @property
    def rank(self) -> int:
        return len(self.shape or ())

    @property
    def is_constant(self) -> bool:
        return self.array is not None

    @property
    def is_static(self) -> bool:
        return self.shape is not None and None not in self.shape


def constant(array: ArrayLike, dtype: str | None = None) -> OpValue:
    array = np.asarray(array, dtype)
    return OpValue(array.dtype.name, array.shape, array)


def memory_of(array: np.ndarray) -> Hashable:
    """Equal for views that hold the same numbers in the same order."""
    layout = tuple((size, step) for size, step in zip(array.shape, array.strides, strict=True) if size != 1)
    return array.ctypes.data, layout, array.dtype


def fixed_shape(value: OpValue) -> OpValue | None:
    """The constant that a Reshape to this value's shape takes, where one -1 can stand for all that is free."""
    if value.shape is None or value.shape.count(None) > 1 or 0 in value.shape:
        return None
    return constant([-1 if size is None else size for size in value.shape], "int32")


@dataclass(eq=False, repr=False)
class OpNode:
    op: str
    inputs: list[OpValue]
    attrs: dict[str, Any]
    outputs: list[OpValue]
    layer: str  # the Keras layer that it comes from
    bodies: list["InferenceGraph"] = field(default_factory=list)

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.node = self

    @property
    def output(self) -> OpValue:
        return self.outputs[0]

    def copy(self, inputs: Sequence[OpValue] | None = None, **attrs: object) -> "OpNode":
        """This node with other inputs or attributes, and outputs of the same shapes."""
        outputs = [OpValue(value.dtype, value.shape) for value in self.outputs]
        return OpNode(self.op, list(inputs or self.inputs), self.attrs | attrs, outputs, self.layer, self.bodies)

    def but(self, inputs: Sequence[OpValue] | None = None, **attrs: object) -> OpValue:
        return self.copy(inputs, **attrs).output

    def becomes(self, op: str, inputs: Sequence[OpValue], **attrs: object) -> OpValue:
        """The output of another operator that computes the same thing."""
        return OpNode(op, list(inputs), attrs, [OpValue(self.output.dtype, self.output.shape)], self.layer).output


@dataclass(eq=False, repr=False)
class InferenceGraph:
    inputs: list[OpValue]
    outputs: list[OpValue]
    notes: list[str] = field(default_factory=list)  # for the report

    def nodes(self) -> list[OpNode]:
        """The nodes that the outputs need, each after its inputs. Graphs are too deep for recursion."""
        ordered: dict[OpNode, None] = {}
        entered: set[OpNode] = set()
        stack = [value.node for value in reversed(self.outputs) if value.node]
        while stack:
            waiting = [value.node for value in stack[-1].inputs if value.node and value.node not in ordered]
            if not waiting:
                ordered[stack.pop()] = None
            elif stack[-1] in entered:
                raise ValueError(f"{stack[-1].op} in '{stack[-1].layer}' depends on its own result.")
            else:
                entered.add(stack[-1])
                stack.extend(reversed(waiting))
        return list(ordered)

    def all_nodes(self) -> Iterator[OpNode]:
        """Those inside loops and branches too."""
        for node in self.nodes():
            yield node
            for body in node.bodies:
                yield from body.all_nodes()

    def count_uses(self) -> None:
        nodes = self.nodes()
        used = [*self.outputs, *(value for node in nodes for value in node.inputs)]
        for value in (*used, *(value for node in nodes for value in node.outputs)):
            value.uses = 0
        for value in used:
            value.uses += 1
        weights = Counter(value.array.ctypes.data for value in used if value.is_constant and value.rank > 1)
        for value in (value for value in used if value.is_constant and value.rank > 1):
            value.uses = weights[value.array.ctypes.data]  # also as its transpose


def is_open(x: OpValue, *ops: str) -> bool:
    """Whether x comes straight from one of these operators, without an activation, and nothing else reads it."""
    return x.op in ops and x.uses <= 1 and "activation" not in x.node.attrs
