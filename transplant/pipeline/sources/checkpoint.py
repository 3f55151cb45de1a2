"""Makes a plan from a file that needs no config: a whole pickled model, TorchScript or an exported program."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from transplant import checkpoints
from transplant._support.stages import fault
from transplant._support.torch_private import unguarded
from transplant.capture.module import flatten as flattening
from transplant.capture.module.prepared import PreparedModule
from transplant.errors import CheckpointError, InvalidInputs, TransplantError
from transplant.parity.plan import Plan, ValidationInputs
from transplant.reference import samples
from transplant.registry.values import Arguments
from transplant.spec.inputs import described_inputs, with_sizes
from transplant.spec.model import Cut, Input


def plan_model(
    model: torch.nn.Module, described: list[Arguments], sizes: dict[str, int], evidence: ValidationInputs, cut: Cut
) -> Plan:
    """From a module and the descriptions of its inputs, which take `forward`'s names where they have none."""
    from transplant.pipeline.sources.module import plan_flat

    prepared = PreparedModule(model)
    names = flattening.positional_names(prepared.model, len(described))
    fields = {
        given.get("name") or name: {key: given[key] for key in given if key != "name"}
        for name, given in zip(names, described, strict=True)
    }
    if len(fields) < len(described):
        raise TransplantError("--input: Two inputs have the same name.")
    inputs = with_sizes(described_inputs(fields, "--input"), sizes)
    flat = flattening.from_names(prepared, list(inputs))
    flat.cut = cut
    plan = on_drawn(inputs, evidence, lambda example: plan_flat(flat, example, inputs, evidence))
    for sample in plan.oracle.samples:  # `init` builds no Keras model, whose check would show this
        if not plan.oracle.spec_agrees(sample):
            raise fault("capturing the model", f"The captured graph differs from the model on {sample.label}.")
    return plan


def pickled_model(path: Path, key: str | None, trust: bool) -> torch.nn.Module:
    if key is None and (script := checkpoints.read_script(path, trust)) is not None:
        return script
    checkpoint = checkpoints.read(path, trust)
    model = checkpoint.module if key is None else checkpoint.modules.get(key)
    if model is None:
        several = f" Pick one of {', '.join(checkpoint.modules)} with --key." if checkpoint.modules else ""
        raise CheckpointError(
            f"{path} needs a config: transplant convert {path.name} config.yaml (`transplant init` writes one). "
            "Only an exported program (.pt2) needs none, or with --trust-pickle and --input, a TorchScript file or a "
            "whole pickled model." + several
        )
    return model


def exported_attempts(path: Path, trust: bool, evidence: ValidationInputs, cut: Cut) -> Iterator[Callable[[], Plan]]:
    """An exported program carries its own example inputs and dynamic axes."""
    from transplant.pipeline.sources.module import attempts

    program = checkpoints.read_exported_program(path, trust)
    if not program.example_inputs:
        raise CheckpointError(f"{path} holds no example inputs. Export it again, and leave `example_inputs` set.")
    user_inputs = set(program.graph_signature.user_inputs)
    values = [
        node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder" and node.name in user_inputs
    ]
    names: dict[Any, str] = {}
    axes: dict[str, dict[str, int]] = {}

    def axis_of(position: int, length: int | torch.SymInt) -> int | str:
        if not isinstance(length, torch.SymInt) or length.node.expr.is_number:
            return int(length)
        name = names.setdefault(length.node.expr, "batch" if not position and not names else f"axis{len(names)}")
        if span := program.range_constraints.get(length.node.expr):
            limits = {"min": span.lower if span.lower > 2 else None, "max": span.upper if span.upper < 2**31 else None}
            axes[name] = {key: int(limit) for key, limit in limits.items() if limit is not None}
        return name

    shapes = [[axis_of(*pair) for pair in enumerate(value.shape)] for value in values if torch.is_tensor(value)]
    args, kwargs = program.example_inputs
    return attempts(unguarded(program), args, kwargs, shapes, axes, evidence, cut)


def on_drawn(inputs: dict[str, Input], evidence: ValidationInputs, plan: Callable[[samples.Tensors], Plan]) -> Plan:
    """Plans on an example that is drawn from the inputs' description."""
    generator = torch.Generator().manual_seed(evidence.seed + 1)
    try:
        return plan(samples.draw_example(inputs, generator))
    except InvalidInputs:
        return plan(samples.draw_example(inputs, generator, is_cautious=True))
