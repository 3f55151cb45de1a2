"""Compares the gradient of every trainable weight with PyTorch's, for the same random cotangents."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import torch

from transplant._support.backend import full_precision
from transplant._support.trees import as_list
from transplant._support.types import Model
from transplant.build.builder import Build
from transplant.errors import TransplantError, UnsupportedError, first_line
from transplant.export.fed_draws import fed_draws
from transplant.ir import Node
from transplant.parity import measure
from transplant.parity.findings import GradientError
from transplant.parity.plan import Plan
from transplant.parity.torch_judge import keras_inputs
from transplant.reference import samples
from transplant.reference.binding import frozen_keys
from transplant.reference.program import Mode, Observer, Program, Values
from transplant.reference.sample import Origin, Sample
from transplant.reference.torch_forms import doubled, from_numpy, to_numpy
from transplant.tuning.variables import Pairs, paired

TOLERANCE = 1e-3
# The gradient of a lone number, such as a PReLU's slope, is near zero by chance in one draw, but not in all.
_DRAWS = 3

Gradients = dict[str, np.ndarray]  # by canonical key; the first axis counts the draws


@full_precision()
@fed_draws()
def compare_gradients(plan: Plan, build: Build, model: Model) -> list[GradientError]:
    """The worst row of each weight, over the example and the user's own inputs."""
    worst: dict[str, GradientError] = {}
    for sample in plan.oracle.samples:
        for row in (
            [] if sample.origin in (Origin.DRAWN, Origin.STREAMED) else _Comparison(plan, build, model, sample).rows()
        ):
            worst[row.weight] = max(worst.get(row.weight, row), row, key=lambda row: row.share_of_tolerance)
    return list(worst.values())


class _Comparison:
    def __init__(self, plan: Plan, build: Build, model: Model, sample: Sample) -> None:
        self.plan, self.build, self.model, self.sample = plan, build, model, sample
        weights = plan.weights
        frozen = frozen_keys(weights, plan.spec.frozen)
        bound = [plan.program.modules[node] for node in plan.program.all_nodes if node in plan.program.modules]
        keys = [
            weights.canonical(key) for module in bound for name, key in module.keys.items() if name in module.parameters
        ]
        self.keys = [key for key in dict.fromkeys(keys) if key not in frozen and weights[key].is_floating_point()]
        generator = torch.Generator().manual_seed(plan.oracle.generator.initial_seed())
        self.cotangents = [  # shaped by Keras' run, because a near-tie may change an output's length
            functools.cache(lambda shape, dtype: torch.randn((_DRAWS, *shape), generator=generator, dtype=dtype))
            for _ in sample.expected
        ]

    @functools.cached_property
    def pairs(self) -> Pairs:
        return paired(self.build, self.model)

    def rows(self) -> list[GradientError]:
        if not self.keys and not self.model.trainable_weights:
            raise TransplantError("The model has no trainable weight, so there is no gradient to compare.")
        got = self.of_keras()
        expected = self.of_spec() if self.plan.oracle.original is None else self.of_original()
        rows = self.measured(expected, got)
        if all(row.passed for row in rows) or not self.spec_agrees(expected):
            return rows
        # Rounding puts some activations on the other side of a ReLU's kink or of a tie, and each changes gradients.
        return self.measured(self.of_spec(self.follower()), got, replayed=True)

    def spec_agrees(self, expected: Gradients) -> bool:
        """Only a spec that has the original's gradients may stand in for it."""
        if self.plan.oracle.original is None:
            return True
        own = self.of_spec()
        return all(self.judged(key, expected, [(expected[key], own[key])]).passed for key in self.keys)

    def measured(self, expected: Gradients, got: list[Any], replayed: bool = False) -> list[GradientError]:
        pieces, untrained, rows = defaultdict(list), set(), []
        for (transfer, variable), gradient in zip(self.pairs, got, strict=True):
            stored = [value.source for value in transfer.values]
            keys = [source.key and self.plan.weights.canonical(source.key) for source in stored]
            if variable.trainable and (fixed := [key for key in keys if key not in expected]):
                problem = "Keras trains it, and PyTorch does not"
                rows.append(GradientError(fixed[0] or variable.path, self.sample.label, np.inf, TOLERANCE, problem))
            elif not variable.trainable:
                untrained.update(keys)
            else:
                for draw in range(_DRAWS):
                    parts = transfer.parts([expected[key][draw] for key in keys])
                    # Each term of a sum has the sum's gradient.
                    own = np.split(gradient[draw].ravel(), len(parts)) if transfer.rule.merge == "stack" else None
                    for index, (key, part) in enumerate(zip(keys, parts, strict=True)):
                        pieces[key].append((part, (own[index] if own else gradient[draw]).reshape(part.shape)))
        for key in self.keys:
            if key in untrained:
                rows.append(GradientError(key, self.sample.label, np.inf, TOLERANCE, "Keras does not train it"))
            else:
                absent = [(expected[key], np.zeros_like(expected[key]))]
                rows.append(self.judged(key, expected, pieces.get(key, absent), replayed))
        return rows

    def judged(
        self, key: str, expected: Gradients, pieces: list[tuple[np.ndarray, np.ndarray]], replayed: bool = False
    ) -> GradientError:
        want, have = (np.concatenate([piece.ravel() for piece in side]) for side in zip(*pieces, strict=True))
        error, problem = measure.difference(want, have)
        row = functools.partial(GradientError, key, self.sample.label, problem=problem, replayed=replayed)
        if problem or not self.vanishes(key, want, error):
            return row(error, TOLERANCE)
        # Zero is no scale, so Keras' gradient must be rounding beside those of the nearest weights that have one.
        owner, scale = key, 0.0
        while owner and not scale:
            owner = owner.rpartition(".")[0]
            near = [other for other in expected if other.startswith(f"{owner}." * bool(owner))]
            scale = max(
                (_largest(expected[other]) for other in near if not self.vanishes(other, expected[other])), default=0.0
            )
        return row(_largest(have) / max(scale, float(np.finfo("float32").tiny)), measure.TOLERANCE, vanishes=True)

    def vanishes(self, key: str, gradient: np.ndarray, error: float = np.inf) -> bool:
        """Whether PyTorch's own gradient is zero, or only rounding: it then shrinks as the precision grows."""
        if not gradient.any():
            return True
        return error > TOLERANCE and key in self.precise and self.precise[key] < _largest(gradient) * measure.TOLERANCE

    @functools.cached_property
    def precise(self) -> dict[str, float]:
        """The size of each gradient in float64, for which some operators have no kernel."""
        with contextlib.suppress(TransplantError):
            return {key: _largest(gradient) for key, gradient in self.of_spec(mode=Mode.DOUBLE).items()}
        return {}

    def of_keras(self) -> list[np.ndarray | None]:
        """For each of the paired variables; None where it is not trainable."""
        inputs = [tf.constant(x) for x in keras_inputs(self.build, self.sample.inputs)]
        variables = [variable for _, variable in self.pairs]
        trained = [variable.value for variable in variables if variable.trainable]
        try:
            with tf.GradientTape(persistent=True) as tape:
                outputs = as_list(self.model(inputs if len(inputs) > 1 else inputs[0], training=False))
            targets, cotangents = [], []
            for y, axes, drawn in zip(outputs, self.build.output_axes, self.cotangents, strict=True):
                if y.dtype.is_floating or y.dtype.is_complex:
                    noise = drawn(tuple(y.shape[place] for place in np.argsort(axes).tolist()), _noise_dtype(y.dtype))
                    targets.append(y)
                    cotangents.append([tf.cast(draw.numpy().transpose(axes), y.dtype) for draw in noise])
            if not targets:
                raise TransplantError("The model has no floating-point output, so it has no gradients.")
            draws = [tape.gradient(targets, trained, list(draw)) for draw in zip(*cotangents, strict=True)]
        except (tf.errors.OpError, LookupError, ValueError) as problem:
            raise UnsupportedError(f"TensorFlow cannot differentiate this model: {first_line(problem)}") from problem
        stacked = (
            np.stack(
                [tf.zeros_like(variable) if gradient is None else tf.convert_to_tensor(gradient) for gradient in own]
            )
            for variable, own in zip(trained, zip(*draws, strict=True), strict=True)
        )
        return [next(stacked) if variable.trainable else None for variable in variables]

    def of_spec(self, observe: Observer | None = None, mode: Mode = Mode.PLAIN) -> Gradients:
        program, weights = self.plan.program, self.plan.weights
        leaves = {
            key: (doubled(weights[key]) if mode is Mode.DOUBLE else weights[key]).detach().requires_grad_()
            for key in self.keys
        }
        tensors = {key: leaves.get(weights.canonical(key), weights[key]) for key in weights}
        with _differentiating():
            outputs = Program(program.graph, program.modules, tensors).run(self.sample.inputs, observe, mode)
            return self.backward(outputs, leaves)

    def of_original(self) -> Gradients:
        original, weights = self.plan.oracle.original, self.plan.weights
        assert original is not None
        leaves = {key: weights[key].detach().requires_grad_() for key in self.keys}
        tensors = {
            f"model.{key}": leaves[canonical] for key in weights if (canonical := weights.canonical(key)) in leaves
        }
        inputs = map(samples.preprocess, self.plan.spec.inputs.values(), self.sample.inputs)
        with original.prepared.applied(), _differentiating():
            outputs = torch.func.functional_call(original, tensors, tuple(x.clone() for x in inputs))
            return self.backward(list(outputs), leaves)

    def backward(self, outputs: list[torch.Tensor], leaves: dict[str, torch.Tensor]) -> Gradients:
        pairs = [(y, drawn) for y, drawn in zip(outputs, self.cotangents, strict=True) if y.requires_grad]
        if not pairs:
            return {key: np.zeros((_DRAWS, *leaf.shape), "float32") for key, leaf in leaves.items()}
        targets, cotangents = (
            [y for y, _ in pairs],
            [drawn(tuple(y.shape), _noise_dtype(y.dtype)) for y, drawn in pairs],
        )
        gradient = functools.partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)
        draws = [
            gradient(
                targets, list(leaves.values()), [noise.to(y.dtype) for y, noise in zip(targets, draw, strict=True)]
            )
            for draw in zip(*cotangents, strict=True)
        ]
        return {key: to_numpy(torch.stack(own)) for key, own in zip(leaves, zip(*draws, strict=True), strict=True)}

    def follower(self) -> Observer:
        """Gives each of PyTorch's layers Keras' result, where that is its own within the tolerance of parity.

        PyTorch then differentiates by its own rules, at the very point at which Keras does.
        """
        inputs = zip(self.plan.program.graph.inputs.values(), keras_inputs(self.build, self.sample.inputs), strict=True)
        tensors = {id(self.build.values[ref].source): tf.constant(x) for ref, x in inputs}

        def follow(node: Node, values: Values) -> None:
            for step in self.build.steps[node]:
                step.replay(tensors)
            for ref in node.outputs:
                if not (value := self.build.values[ref]).is_stored and values[ref].is_floating_point():
                    theirs = value.view_of(np.asarray(tensors[id(value.source)].numpy()))
                    if measure.agree([to_numpy(values[ref])], [theirs]):
                        values[ref] = values[ref].clone()
                        values[ref].detach().copy_(from_numpy(theirs))

        return follow


@contextlib.contextmanager
def _differentiating() -> Iterator[None]:
    try:
        with torch.enable_grad():
            yield
    except RuntimeError as problem:
        raise UnsupportedError(f"PyTorch cannot differentiate this model: {first_line(problem)}") from problem


def _noise_dtype(dtype: tf.DType | torch.dtype) -> torch.dtype:
    return torch.complex64 if dtype.is_complex else torch.float32


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
