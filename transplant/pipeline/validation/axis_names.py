"""Names the dynamic axes of a converted model's inputs and outputs, for the report.

An input's axes have their names from the spec. An output's axes are described in those names:

    batch, 2*height, time - 2    The axis has this length.
    f(height)                    It depends on that axis, by a formula that is long or unknown.
    None                         It depends on the data, or nothing is known about it.

The names are only shown. No stage of the conversion reads them.
"""

import re
from collections.abc import Mapping

import sympy

from transplant.build.builder import BuiltModel
from transplant.parity.findings import Port
from transplant.parity.plan import Plan
from transplant.spec.model import Bounds, axis_bounds

_MAX_FORMULA_CHARACTERS = 20
_FUNCTION_CALL = re.compile(r"\w\(")  # PyTorch's own functions, such as `TruncToInt`, mean nothing to a reader.
# PyTorch prints a division as "(height//2)", and its double as "2*((height//2))".
_NEEDLESS_PARENTHESES = re.compile(r"(?:^|(?<=\())\(([^()]*)\)(?=\)|$)")


def converted_ports(plan: Plan, build: BuiltModel) -> list[Port]:
    """Describes the Keras model's inputs and outputs, with a name for each dynamic axis that has one."""
    model = build.model
    ports = []
    for tensor, described, axes in zip(model.inputs, plan.spec.inputs.values(), build.input_axes, strict=True):
        ports.append(Port("input", tensor.name, tensor.dtype, tuple(described.shape[axis] for axis in axes), axes))
    outputs = zip(model.output_names, model.outputs, build.output_axes, strict=True)
    for index, (name, tensor, axes) in enumerate(outputs):
        lengths = _output_lengths(plan, build, index)
        shape = tuple(lengths[axis] if size is None else size for axis, size in zip(axes, tensor.shape, strict=True))
        ports.append(Port("output", name, tensor.dtype, shape, axes))
    return ports


def _output_lengths(plan: Plan, build: BuiltModel, index: int) -> list[int | str | None]:
    """Describes each axis of one output, in PyTorch's order.

    A captured graph has a formula for each length. A hand-written config has none, so its samples are consulted.
    """
    graph = plan.program.graph
    value = list(graph.outputs.values())[index]
    rank = len(value.example)
    if len(value.shape) == rank:
        return [_describe_length(length, axis_bounds(plan.spec.inputs)) for length in value.shape]
    if any(value in node.outputs for node in graph.after_selections()):
        return [None] * rank
    return [_infer_length(plan, index, axis, build.values[value].image) for axis in range(rank)]


def _describe_length(length: "int | sympy.Expr", input_axes: Mapping[str, Bounds]) -> int | str | None:
    if isinstance(length, int) or length.is_Integer:
        return int(length)
    symbols = {str(symbol) for symbol in length.free_symbols}
    if not symbols or not symbols.issubset(input_axes):
        return None
    length = _without_exact_divisions(length, input_axes)
    if length.is_Symbol:
        return str(length)
    formula = str(length)
    if len(formula) <= _MAX_FORMULA_CHARACTERS and not _FUNCTION_CALL.search(formula):
        return _NEEDLESS_PARENTHESES.sub(r"\1", formula)
    return f"f({', '.join(axis for axis in input_axes if axis in symbols)})"


def _without_exact_divisions(length: sympy.Expr, input_axes: Mapping[str, Bounds]) -> sympy.Expr:
    """Turns `14*(height//14)` into `height` if that axis is a multiple of 14. A length that needs a division stays."""
    steps = {symbol: input_axes[str(symbol)].multiple_of for symbol in length.free_symbols}
    in_steps = length.xreplace({symbol: step * symbol for symbol, step in steps.items()})
    if not in_steps.is_polynomial(*steps):  # Some division leaves a remainder.
        return length
    exact = in_steps.xreplace({symbol: symbol / step for symbol, step in steps.items()})
    return exact if all(number.is_Integer for number in exact.atoms(sympy.Number)) else length


def _infer_length(plan: Plan, index: int, axis: int, is_image: bool) -> str | None:
    """Returns the name of the input axis that is as long as this axis of an output in every sample, if there is one.

    Otherwise, an image's height is taken to follow from the height of the input image, and likewise its width.
    """
    samples = [sample for sample in plan.ground_truth.samples if sample.expected[index].ndim > axis]
    lengths = [sample.expected[index].shape[axis] for sample in samples]
    rank = samples[0].expected[index].ndim
    equal_axes: set[str] = set()
    axes_at_this_position: set[str] = set()
    for input_index, described in enumerate(plan.spec.inputs.values()):
        for position, name in enumerate(described.shape):
            if not isinstance(name, str):
                continue
            if lengths == [sample.inputs[input_index].shape[position] for sample in samples]:
                equal_axes.add(name)
            if position == axis and len(described.shape) == rank:
                axes_at_this_position.add(name)

    has_varied = len(set(lengths)) > 1  # Two axes that each had only one length may be equal by chance.
    candidates = equal_axes & axes_at_this_position or equal_axes
    if has_varied and len(candidates) == 1:
        return candidates.pop()
    if is_image and axis >= 2 and len(axes_at_this_position) == 1:
        return f"f({axes_at_this_position.pop()})"
    return None
