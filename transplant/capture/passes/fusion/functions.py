"""Activations and norms. They are smooth, so one that equals a known function on random numbers is that function."""

import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch.nn import functional

from transplant._support.trees import as_list
from transplant.capture.passes.fusion.editor import VIEWS, Editor, are_equal, computed, has_sizes, noise_like
from transplant.ir import GraphValue, Node

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal", "addcmul"}
_CURVES = {"erf", "erfc", "tanh", "sigmoid", "exp", "softplus"}
_REDUCTIONS = {"mean", "sum", "var", "var_mean", "std", "vector_norm"}
_ACTIVATIONS: list[tuple[str, dict[str, str]]] = [
    ("gelu", {}),
    ("gelu", {"approximate": "tanh"}),
    ("silu", {}),
    ("mish", {}),
]
_DIGITS_OF_A_CONSTANT = 2e-7  # as far as float32 tells a typed 0.7978845608 from the root of 2 / pi


def _among(types: set[str]) -> Callable[[Node], bool]:
    return lambda node: (
        node.type in types
        and not has_sizes(node)
        and "rounding_mode" not in node.arguments
        and node.outputs[0].dtype == "float32"
    )


def _numbers(edit: Editor, values: list[GraphValue]) -> dict[GraphValue, torch.Tensor]:
    return {x: torch.tensor(number, dtype=torch.float64) for x in values if (number := edit.number(x)) is not None}


def activation(edit: Editor, root: Node) -> GraphValue | None:
    """0.5 * x * (1 + erf(x / sqrt(2))) -> gelu(x)"""
    admits = _among(_ARITHMETIC | _CURVES)
    for x, nodes, aside in edit.cones(root, admits, lambda x: edit.number(x) is not None) if admits(root) else ():
        if nodes[1:] and {node.type for node in nodes} & _CURVES and edit.is_private(nodes) and x.dtype == "float32":
            points = torch.cat([torch.linspace(-9, 9, 181), torch.tensor([-60.0, -19, 19, 60])]).double()
            got = computed(nodes, {x: points, **_numbers(edit, aside)})
            for name, options in _ACTIVATIONS:
                if are_equal(got, getattr(functional, name)(points, **options), _DIGITS_OF_A_CONSTANT * points.abs()):
                    return edit.add(name, root.outputs[0], input=x, **options)
    return None


def norm(edit: Editor, root: Node) -> GraphValue | None:
    """x * rsqrt(mean(x ** 2) + eps) * weight -> rms_norm(x, weight), and likewise layer_norm, along any one axis"""
    admits = _among(_ARITHMETIC | _REDUCTIONS | {"unsqueeze"})

    def is_aside(value: GraphValue) -> bool:
        return edit.number(value) is not None or edit.before(value, *VIEWS) in edit.stored

    for x, nodes, aside in reversed(list(edit.cones(root, admits, is_aside)) if admits(root) else []):
        named = [as_list(node.arguments.get("dim")) for node in nodes if node.type in _REDUCTIONS]
        if not named or not x.shape or not all(len(axes) == 1 and isinstance(axes[0], int) for axes in named):
            continue
        axis = named[0][0] % len(x.shape)
        is_alike = x.dtype == "float32" and edit.shape(x) == edit.shape(root.outputs[0])
        may_be = is_alike and isinstance(x.shape[axis], int) and x.shape[axis] > 1 and edit.is_private(nodes)
        if may_be and (found := _as_a_norm(edit, x, nodes, aside, axis)):
            return found
    return None


def _as_a_norm(edit: Editor, x: GraphValue, nodes: list[Node], aside: list[GraphValue], axis: int) -> GraphValue | None:
    numbers, channels, trailing = _numbers(edit, aside), x.shape[axis], len(x.shape) - 1 - axis
    weights = [value for value in aside if value not in numbers]
    along = [channels, *[1] * trailing]
    if len(weights) > 2 or any(w.shape[-len(along) :] != along or math.prod(w.shape) != channels for w in weights):
        return None
    drawn = {w: noise_like(w, -1 - trailing, seed) for seed, w in enumerate(weights, 1)}
    noise = noise_like(x, axis, 0)
    run = functools.cache(lambda sample: computed(nodes, {x: sample, **numbers, **drawn}).movedim(axis, -1))
    samples = [(noise + 0.5) * scale for scale in (1, 1e-2, 1e-4, 1e2)]
    if computed(nodes, {x: noise, **numbers, **drawn}).shape != noise.shape:
        return None
    added = [edit.number(operand) for node in nodes if node.type == "add" for operand in node.arguments.values()]
    for name, eps, order in itertools.product(("layer_norm", "rms_norm"), added, itertools.permutations(weights)):
        if not eps or eps < 0 or (name == "rms_norm" and order[1:]):
            continue
        known = functools.partial(getattr(functional, name), normalized_shape=[channels], eps=eps)
        affine = dict(zip(("weight", "bias"), order, strict=False))
        vectors = {key: drawn[w].flatten() for key, w in affine.items()}
        if all(are_equal(run(sample), known(sample.movedim(axis, -1), **vectors), 1e-7) for sample in samples):
            shape = [*x.shape[:axis], *x.shape[axis + 1 :], channels]
            moved = edit.add("movedim", x, shape, input=x, source=axis, destination=-1) if trailing else x
            given = {key: _as_a_vector(edit, w) for key, w in affine.items()}
            y = edit.add(name, moved, input=moved, normalized_shape=[channels], eps=float(eps), **given)
            return edit.add("movedim", x, input=y, source=-1, destination=axis) if trailing else y
    return None


def _as_a_vector(edit: Editor, weight: GraphValue) -> GraphValue:
    stored, length = edit.before(weight, *VIEWS), math.prod(weight.shape)
    return stored if stored.shape == [length] else edit.add("reshape", stored, [length], input=stored, shape=[length])
