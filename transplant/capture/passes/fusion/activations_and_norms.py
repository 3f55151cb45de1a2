"""Fuses activations and normalizations that a model writes as arithmetic.

Both patterns compare values, and not structure. They include only smooth operators, with no `where`, `clamp` or
rounding, so a group of nodes cannot agree with a known function on the probes and then have a special case elsewhere.
"""

import functools
import itertools
import math
from collections.abc import Collection

import torch
from torch.nn import functional

from transplant._support.trees import as_list
from transplant.capture.passes.fusion.editor import GraphEditor, Subgraph, has_size_expressions
from transplant.capture.passes.fusion.probing import are_close, evaluate_nodes, random_probe
from transplant.ir import GraphValue, Node

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal", "addcmul"}
_NONLINEARITIES = {"erf", "erfc", "tanh", "sigmoid", "exp", "softplus"}
_REDUCTIONS = {"mean", "sum", "var", "var_mean", "std", "vector_norm"}
_WEIGHT_VIEWS = ("unsqueeze", "reshape")  # A weight may pass through these on its way to a broadcast.
# Each known activation is a function of `torch.nn.functional`, with its options.
_ACTIVATIONS: list[tuple[str, dict[str, str]]] = [
    ("gelu", {}),
    ("gelu", {"approximate": "tanh"}),
    ("silu", {}),
    ("mish", {}),
]
# Models type their constants with limited digits, such as 0.7978845608 for sqrt(2 / pi). This tolerance, relative to
# the input, allows the differences that float32 cannot show.
_ACTIVATION_TOLERANCE = 2e-7
_NORM_TOLERANCE = 1e-7
_NORM_INPUT_SCALES = (1, 1e-2, 1e-4, 1e2)  # The small ones show the epsilon, and whether it is inside the square root.


def _is_smooth_float_node(types: Collection[str], node: Node) -> bool:
    """Whether the node has one of these types, gives float32, does not round, and takes no dynamic size."""
    return (
        node.type in types
        and not has_size_expressions(node)
        and "rounding_mode" not in node.arguments
        and node.outputs[0].dtype == "float32"
    )


def _constant_tensors(editor: GraphEditor, values: list[GraphValue]) -> dict[GraphValue, torch.Tensor]:
    """Returns a float64 tensor for each of these values that is a constant number."""
    numbers = {value: editor.constant_number(value) for value in values}
    return {value: torch.tensor(number, dtype=torch.float64) for value, number in numbers.items() if number is not None}


def fuse_activation(editor: GraphEditor, root: Node) -> GraphValue | None:
    """Replaces element-wise arithmetic on one tensor by GELU, SiLU or Mish.

        0.5 * x * (1 + erf(x / sqrt(2)))    ->    gelu(x)
        x / (1 + exp(-x))                   ->    silu(x)

    It matches two or more nodes that include a nonlinearity, read only `x` and constant numbers, and share no
    intermediate result. They must equal the activation on a fine grid from -9 to 9, and at a few points far out.
    """
    may_include = functools.partial(_is_smooth_float_node, _ARITHMETIC | _NONLINEARITIES)

    def is_constant(value: GraphValue) -> bool:
        return editor.constant_number(value) is not None

    for x, nodes, constants in editor.single_input_subgraphs(root, may_include, is_constant):
        has_nonlinearity = any(node.type in _NONLINEARITIES for node in nodes)
        if len(nodes) < 2 or not has_nonlinearity or x.dtype != "float32" or not editor.is_self_contained(nodes):
            continue
        points = torch.cat([torch.linspace(-9, 9, 181), torch.tensor([-60.0, -19, 19, 60])]).double()
        actual = evaluate_nodes(nodes, {x: points, **_constant_tensors(editor, constants)})
        for name, options in _ACTIVATIONS:
            expected = getattr(functional, name)(points, **options)
            if are_close(actual, expected, _ACTIVATION_TOLERANCE * points.abs()):
                return editor.add(name, root.outputs[0], input=x, **options)
    return None


def fuse_norm(editor: GraphEditor, root: Node) -> GraphValue | None:
    """Replaces a normalization along one axis of fixed length by `layer_norm` or `rms_norm`.

        x * rsqrt(mean(x ** 2, -1) + eps) * w                     ->    rms_norm(x, w, eps)
        (x - mean(x, 1)) / sqrt(var(x, 1, correction=0) + eps)    ->    movedim(layer_norm(movedim(x, 1, -1)), -1, 1)

    It matches arithmetic and reductions that read only `x`, constant numbers and stored weights, and share no
    intermediate result. They must equal the norm on random inputs of several magnitudes, with random weights. The
    largest group is tried first, so that the weight and the bias become part of the norm.
    """
    may_include = functools.partial(_is_smooth_float_node, _ARITHMETIC | _REDUCTIONS | {"unsqueeze"})

    def is_constant_or_weight(value: GraphValue) -> bool:
        return editor.constant_number(value) is not None or editor.skip(value, *_WEIGHT_VIEWS) in editor.stored

    for subgraph in reversed(list(editor.single_input_subgraphs(root, may_include, is_constant_or_weight))):
        x = subgraph.input
        axis = _reduced_axis(subgraph)
        if axis is None or not isinstance(x.shape[axis], int) or x.shape[axis] <= 1:
            continue
        if x.dtype != "float32" or editor.shape(x) != editor.shape(root.outputs[0]):
            continue
        if not editor.is_self_contained(subgraph.nodes):
            continue
        result = _match_norm(editor, subgraph, axis)
        if result is not None:
            return result
    return None


def _reduced_axis(subgraph: Subgraph) -> int | None:
    """Returns the axis of the subgraph's last reduction. None if it has no reduction, or one over several axes."""
    rank = len(subgraph.input.shape)
    reduced = [as_list(node.arguments.get("dim")) for node in subgraph.nodes if node.type in _REDUCTIONS]
    if not reduced or rank == 0 or not all(len(axes) == 1 and isinstance(axes[0], int) for axes in reduced):
        return None
    axis: int = reduced[0][0] % rank
    return axis


def _match_norm(editor: GraphEditor, subgraph: Subgraph, axis: int) -> GraphValue | None:
    """Adds the norm along `axis` that the subgraph equals on random numbers, and returns its result, if there is one.

    It tries both kinds of norm, each constant that the subgraph adds as the epsilon, and each way to assign the stored
    tensors to the weight and the bias.
    """
    x, nodes, side_inputs = subgraph
    channels = x.shape[axis]
    trailing_axes = len(x.shape) - 1 - axis
    constants = _constant_tensors(editor, side_inputs)
    weights = [value for value in side_inputs if value not in constants]
    if len(weights) > 2 or not all(_is_per_channel(weight, channels, trailing_axes) for weight in weights):
        return None
    weight_probes = {weight: random_probe(weight, -1 - trailing_axes, seed) for seed, weight in enumerate(weights, 1)}
    noise = random_probe(x, axis, 0)

    @functools.cache
    def run_subgraph(probe: torch.Tensor) -> torch.Tensor:
        return evaluate_nodes(nodes, {x: probe, **constants, **weight_probes})

    if run_subgraph(noise).shape != noise.shape:
        return None
    probes = [(noise + 0.5) * scale for scale in _NORM_INPUT_SCALES]  # The offset gives them a mean other than zero.
    addends = [argument for node in nodes if node.type == "add" for argument in node.arguments.values()]
    epsilons = [editor.constant_number(addend) for addend in addends]
    for name, eps, order in itertools.product(("layer_norm", "rms_norm"), epsilons, itertools.permutations(weights)):
        if not eps or eps < 0 or (name == "rms_norm" and len(order) > 1):  # `rms_norm` has no bias.
            continue
        affine = dict(zip(("weight", "bias"), order, strict=False))
        vectors = {role: weight_probes[weight].flatten() for role, weight in affine.items()}
        norm = functools.partial(getattr(functional, name), normalized_shape=[channels], eps=eps, **vectors)
        pairs = ((run_subgraph(probe).movedim(axis, -1), norm(probe.movedim(axis, -1))) for probe in probes)
        if all(are_close(actual, expected, _NORM_TOLERANCE) for actual, expected in pairs):
            return _add_norm(editor, name, x, axis, float(eps), affine)
    return None


def _is_per_channel(weight: GraphValue, channels: int, trailing_axes: int) -> bool:
    """Whether a weight holds one number for each channel, and broadcasts along an axis with so many axes after it."""
    broadcast_shape = [channels] + [1] * trailing_axes
    return weight.shape[-len(broadcast_shape) :] == broadcast_shape and math.prod(weight.shape) == channels


def _add_norm(
    editor: GraphEditor, name: str, x: GraphValue, axis: int, eps: float, affine: dict[str, GraphValue]
) -> GraphValue:
    """Adds a norm of `x` along `axis`. PyTorch's norms work on the last axis, so any other is moved there and back."""
    channels = x.shape[axis]
    is_last_axis = axis == len(x.shape) - 1
    moved = x
    if not is_last_axis:
        moved_shape = [*x.shape[:axis], *x.shape[axis + 1 :], channels]
        moved = editor.add("movedim", x, moved_shape, input=x, source=axis, destination=-1)
    vectors = {role: _as_vector(editor, weight) for role, weight in affine.items()}
    result = editor.add(name, moved, input=moved, normalized_shape=[channels], eps=eps, **vectors)
    return result if is_last_axis else editor.add("movedim", x, input=result, source=-1, destination=axis)


def _as_vector(editor: GraphEditor, weight: GraphValue) -> GraphValue:
    """Returns the stored tensor behind a view of a weight, reshaped to a vector if it is not one."""
    stored = editor.skip(weight, *_WEIGHT_VIEWS)
    length = math.prod(weight.shape)
    return stored if stored.shape == [length] else editor.add("reshape", stored, [length], input=stored, shape=[length])
