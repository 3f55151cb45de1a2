"""The roads from a checkpoint to a plan: with a spec, with a `source`, or alone."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from transplant import binding, checkpoints, sources
from transplant.capture import flat as flattening
from transplant.capture import prepare
from transplant.checkpoints import Checkpoint, Expected, Weights
from transplant.errors import CheckpointError, TransplantError, UnsupportedError
from transplant.graph import Graph
from transplant.parity import samples
from transplant.plan import Evidence, Plan, make_plan
from transplant.spec.inputs import described_inputs, with_sizes
from transplant.spec.model import Input, Spec

_log = logging.getLogger("transplant")


def plan_config(path: Path, spec: Spec, graph: Graph | None, key: str | None, trust: bool, evidence: Evidence) -> Plan:
    """`graph` is None where the spec has a `source` and no layers."""
    _log.info("Reading %s", path)
    checkpoint = checkpoints.read(path, trust)
    example = _example(spec.inputs, evidence)
    if spec.source:
        model = sources.instantiate(spec.source, spec.folder)
        notes = _load_into(model, checkpoint, key, spec)
        flat = flattening.from_names(prepare.plain_copy(model, notes), list(spec.inputs))
        weights = Weights(prepare.tensors_of(flat.model))
    else:
        assert graph
        flat, weights = None, checkpoint.select(binding.needed_keys(graph), key, binding.transposed_keys(graph))
        notes = weights.notes
    if graph:
        plan = make_plan(spec, graph, weights, example, flat, evidence)
        plan.notes[:0] = notes
        return plan
    from transplant.from_module import plan_flat

    assert flat
    plan = plan_flat(flat, example, spec.inputs, evidence, notes)
    binding.check_patterns(spec, weights)
    plan.spec = replace(plan.spec, frozen=plan.spec.frozen + spec.frozen, plugins=spec.plugins)
    return plan


def plan_model(model: Any, described: list[dict[str, Any]], sizes: dict[str, int], evidence: Evidence) -> Plan:
    """From a module and the descriptions of its inputs, which take `forward`'s names where they have none."""
    from transplant.from_module import plan_flat

    notes: list[str] = []
    model = prepare.plain_copy(model, notes)
    names = flattening.positional_names(model, len(described))
    fields = {
        it.get("name") or name: {key: it[key] for key in it if key != "name"}
        for name, it in zip(names, described, strict=True)
    }
    if len(fields) < len(described):
        raise TransplantError("--input: Two inputs have the same name.")
    inputs = with_sizes(described_inputs(fields, "--input"), sizes)
    plan = plan_flat(flattening.from_names(model, list(inputs)), _example(inputs, evidence), inputs, evidence, notes)
    for sample in plan.oracle.samples:  # `init` builds no Keras model, whose check would show this
        if not plan.oracle.spec_agrees(sample):
            raise UnsupportedError(f"The captured graph gives other results than the model on {sample.label}.")
    return plan


def pickled_model(path: Path, key: str | None, trust: bool) -> Any:
    checkpoint = checkpoints.read(path, trust)
    model = checkpoint.module if key is None else checkpoint.modules.get(key)
    if model is None:
        several = f" Pick one of {', '.join(checkpoint.modules)} with --key." if checkpoint.modules else ""
        raise CheckpointError(
            f"{path} needs a config: transplant convert {path.name} config.yaml (`transplant init` writes one). "
            "Only an exported program (.pt2), or a whole pickled model with --trust-pickle and --input, needs none."
            + several
        )
    return model


def exported_attempts(path: Path, trust: bool, evidence: Evidence) -> Iterator[Callable[[], Plan]]:
    """An exported program carries its own example inputs and dynamic axes."""
    from transplant.from_module import attempts

    program = checkpoints.read_exported_program(path, trust)
    if not program.example_inputs:
        raise CheckpointError(f"{path} holds no example inputs. Export it again, and leave `example_inputs` set.")
    user_inputs = set(program.graph_signature.user_inputs)
    values = [
        node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder" and node.name in user_inputs
    ]
    names: dict[Any, str] = {}
    axes: dict[str, dict[str, int]] = {}

    def axis_of(position: int, length: Any) -> int | str:
        if not isinstance(length, torch.SymInt) or length.node.expr.is_number:
            return int(length)
        name = names.setdefault(length.node.expr, "batch" if not position and not names else f"axis{len(names)}")
        if span := program.range_constraints.get(length.node.expr):
            limits = {"min": span.lower if span.lower > 2 else None, "max": span.upper if span.upper < 2**31 else None}
            axes[name] = {key: int(it) for key, it in limits.items() if it is not None}
        return name

    shapes = [[axis_of(*pair) for pair in enumerate(it.shape)] for it in values if torch.is_tensor(it)]
    args, kwargs = program.example_inputs
    return attempts(program.module(check_guards=False), args, kwargs, shapes, axes, evidence)


def _example(inputs: dict[str, Input], evidence: Evidence) -> list[torch.Tensor]:
    return samples.draw_example(inputs, torch.Generator().manual_seed(evidence.seed + 1))


def _load_into(model: torch.nn.Module, checkpoint: Checkpoint, key: str | None, spec: Spec) -> list[str]:
    """Fills the `source` model from the checkpoint, with every tensor accounted for."""
    state = prepare.tensors_of(model.float())
    state = {name: tensor for name, tensor in state.items() if not name.endswith("num_batches_tracked")}
    tied, learned = {**prepare.tied_keys(model), **spec.tied}, dict(model.named_parameters(remove_duplicate=False))
    transposed = [f"{path}.weight" for path, it in model.named_modules() if getattr(it, "transposed", False) is True]
    weights = checkpoint.select(list(state), key, transposed).with_ties(tied)
    where = spec.source.model if spec.source else ""
    expected = {name: Expected(tuple(it.shape), where, name not in learned) for name, it in state.items()}
    notes = weights.notes + checkpoints.account(weights, expected, spec.ignore)
    with torch.no_grad():
        for name, tensor in state.items():
            tensor.copy_(weights[name])
    return notes
