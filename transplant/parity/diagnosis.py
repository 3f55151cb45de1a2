"""Finds where a model that failed its check begins to differ."""

import contextlib
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

from transplant._support.stages import fault, stage
from transplant._support.trees import leaves
from transplant.build.builder import Build
from transplant.errors import TransplantError, first_line
from transplant.ir import Node
from transplant.parity import measure
from transplant.parity.findings import LayerError
from transplant.parity.lockstep import Lockstep
from transplant.parity.oracle import Oracle
from transplant.reference.program import Program, Values
from transplant.reference.sample import Origin, Sample
from transplant.reference.torch_forms import to_numpy

_LARGE_NOISE = 1e-2


def diagnose(oracle: Oracle, build: Build, sample: Sample, is_captured: bool) -> tuple[Node | None, str]:
    """The first layer that differs, where one does, and what to make of it."""
    if not oracle.spec_agrees(sample):
        node = (
            _first_unlike_original(oracle, sample) if oracle.original and sample.origin is not Origin.RECORDED else None
        )
        truth = f"the outputs recorded in {sample.label}" if sample.origin is Origin.RECORDED else "the original model"
        place = f" The first named layer that differs is {node.title}." if node else ""
        if is_captured and sample.origin is not Origin.RECORDED:
            raise fault("capturing the model", f"The captured graph differs from the model on {sample.label}.{place}")
        return node, (
            f"The spec itself, run in PyTorch, differs from {truth}.{place} Check what a checkpoint cannot tell: "
            "stride, padding, dilation, eps, modes, activations and wiring."
        )
    lockstep = Lockstep(oracle.program, build, isolate=True)
    try:
        lockstep.run(sample.inputs)
    except Exception as problem:
        done = set(lockstep.errors)
        node = next(candidate for candidate in oracle.program.nodes if build.steps[candidate] and candidate not in done)
        return node, f"The first layer that fails in Keras is {node.title}: {first_line(problem)}"
    worst = max(lockstep.errors, key=lockstep.errors.__getitem__, default=None)
    differing = [node for node, error in lockstep.errors.items() if error > measure.TOLERANCE]
    if all(node.is_discrete for node in differing) and (noise := max(oracle.noise(sample))) >= _LARGE_NOISE:
        return None, (
            f"Each Keras layer matches on PyTorch's own inputs{', apart from its choices' * bool(differing)}, "
            f"but on {sample.label} PyTorch differs from itself by {noise:.1e} between float32 and float64, so nothing "
            "can be proved there. Load trained weights, and give the input a 'range' or a realistic example."
        )
    first = next(iter(differing), None)
    if first and first in lockstep.faded:
        return first, (
            f"The activations fade to almost nothing by {first.title}, and TensorFlow rounds numbers below 1e-38 to "
            "zero. That is usual in an untrained model: load its trained weights."
        )
    if first:
        return first, (
            f"The first layer that differs is {first.title}: error {lockstep.errors[first]:.1e} on PyTorch's own "
            "inputs. Its weights were changed, or its mapping is wrong for these arguments."
        )
    if worst and lockstep.errors[worst] > measure.TOLERANCE / 20:
        return worst, (
            "No layer passes the tolerance alone, but their errors add up. The largest, "
            f"{lockstep.errors[worst]:.1e} on PyTorch's own inputs, is that of {worst.title}."
        )
    return None, (
        "Each Keras layer matches on PyTorch's own inputs. Either the file differs from the Keras model, or the "
        "model magnifies rounding errors on these inputs: try your own with --inputs."
    )


@torch.no_grad()
def _first_unlike_original(oracle: Oracle, sample: Sample) -> Node | None:
    assert oracle.original is not None
    results: dict[str, list[np.ndarray]] = defaultdict(list)

    def recorder(path: str) -> Callable[[object, object, object], None]:
        return lambda _, __, output: results[path].extend(
            to_numpy(tensor).copy() for tensor in list(leaves(output, torch.Tensor))[:1]
        )

    with oracle.original.prepared.applied(), contextlib.ExitStack() as hooks:
        for path, module in oracle.original.model.named_modules(remove_duplicate=False):
            hooks.enter_context(module.register_forward_hook(recorder(path)))
        oracle.run(sample.inputs)
    unlike: list[Node] = []

    def compare(node: Node, values: Values) -> None:
        seen, own = results.get(node.label), to_numpy(values[node.outputs[0]])
        if seen and not any(measure.agree([earlier], [own]) for earlier in seen):
            unlike.append(node)

    with contextlib.suppress(TransplantError):
        oracle.program.run(sample.inputs, compare)
    return unlike[0] if unlike else None


@stage("measuring the layers")
def layer_errors(program: Program, build: Build, sample: Sample) -> list[LayerError]:
    lockstep = Lockstep(program, build)
    with contextlib.suppress(Exception):  # a model that stops running still has the layers before that
        lockstep.run(sample.inputs)
    rules = defaultdict(list)
    for binding in build.tape.bindings:
        keys = " + ".join(value.source.key or "constant" for value in binding.transfer.values)
        rules[id(binding.layer)].append(f"{keys}: {binding.transfer.rule}")
    return [
        LayerError(
            node.label,
            node.form.name,
            node.where,
            tuple(f"{step.layer.name} ({type(step.layer).__name__})" for step in build.steps[node]),
            node.outputs[0].example,
            build.values[node.outputs[0]].order,
            tuple(rule for step in build.steps[node] for rule in rules[id(step.layer)]),
            error,
        )
        for node, error in lockstep.errors.items()
    ]
