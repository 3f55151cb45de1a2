"""Makes a plan from a checkpoint and a config, and from the model's class where the config names one."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from transplant import checkpoints
from transplant.capture.module import flatten as flattening
from transplant.capture.module.prepared import PreparedModule
from transplant.capture.state.discover import watched
from transplant.checkpoints import Checkpoint, Weights
from transplant.checkpoints.accounting import fits
from transplant.checkpoints.messages import listed
from transplant.errors import CheckpointError, SpecError
from transplant.ir import Graph, with_inner
from transplant.parity.as_given import check_as_given
from transplant.parity.plan import Plan, ValidationInputs, make_plan
from transplant.pipeline.sources import user_code
from transplant.pipeline.sources.checkpoint import on_drawn
from transplant.pipeline.sources.model_class import Loader
from transplant.reference import binding, samples
from transplant.spec.cutting import keep_outputs
from transplant.spec.digest import architecture_digest
from transplant.spec.model import CapturedFrom, Cut, Input, Output, Source, Spec, next_of

_log = logging.getLogger("transplant")


@dataclass
class Config:
    """A config that has been read and checked.

    Attributes:
        graph: The expanded layers, with all their outputs. None where the spec has a `source` and no layers.
        is_as_captured: Whether the layers are still as `transplant init` wrote them.
    """

    spec: Spec
    graph: Graph | None
    is_as_captured: bool

    @property
    def inputs(self) -> dict[str, Input]:
        """Those that the model's `forward` takes, which leaves out the state."""
        return {name: described for name, described in self.spec.inputs.items() if name not in self.spec.state}

    @property
    def outputs(self) -> dict[str, Output]:
        """Those that the model's `forward` returns."""
        following = set(map(next_of, self.spec.state))
        return {name: output for name, output in self.spec.outputs.items() if name not in following}


def plan_config(path: Path, config: Config, key: str | None, trust: bool, evidence: ValidationInputs, cut: Cut) -> Plan:
    _log.info("Reading %s", path)
    checkpoint, spec = checkpoints.read(path, trust), config.spec
    if spec.source:
        flat, notes = _loaded(spec.source, config, checkpoint, key)
        plan = _as_written(flat, config, evidence, cut) if config.graph else _captured(flat, config, evidence, cut)
    elif not spec.captured_from:
        plan, notes = _without_class(checkpoint, config, key, evidence, cut), []
    elif absence := _why_absent(spec.captured_from, spec):
        plan, notes = _without_class(checkpoint, config, key, evidence, cut), [absence]
    else:
        plan, notes = _with_captured_class(spec.captured_from, checkpoint, config, key, evidence, cut)
    plan.notes[:0] = notes
    return plan


def _why_absent(origin: CapturedFrom, spec: Spec) -> str | None:
    """Returns a note if the class cannot be imported and the config can do without it."""
    user_code.add_to_import_path(Path.cwd())  # `init` imported the class from the current folder.
    try:
        user_code.find(origin, spec.folder)
    except user_code.NotFound as problem:
        if origin.optional:
            return f"The config is converted without {origin.model}, which it was captured from. {problem}"
        raise SpecError(
            f"{spec.path} needs {origin.model}, which it was captured from. {problem}\n"
            "That class derives values from its weights, and the layers in the config hold those of an untrained "
            "model. Put the class where 'captured_from' says, or correct the path there."
        ) from problem
    return None


def _with_captured_class(
    origin: CapturedFrom, checkpoint: Checkpoint, config: Config, key: str | None, evidence: ValidationInputs, cut: Cut
) -> tuple[Plan, list[str]]:
    spec = config.spec
    try:
        flat, notes = _loaded(origin, config, checkpoint, key, unused=spec.ignore if origin.optional else ())
    except CheckpointError as problem:
        raise CheckpointError(
            f"{problem}\nThe model is {origin.model}, built with the 'args' of 'captured_from' in {spec.path}. "
            "If the checkpoint was trained with other arguments, give them to `transplant init` with --arg."
        ) from problem
    if config.is_as_captured:
        plan = _captured(flat, config, evidence, cut)
        if cut.outputs:
            return plan, notes
        digest = architecture_digest(plan.spec)
        plan.spec = replace(plan.spec, captured_from=replace(origin, digest=digest))
        return plan, notes
    if origin.optional:
        advice = "If the edits are meant to change the results, remove 'captured_from' from the config."
    else:
        advice = "They hold values of an untrained model: to change the model, edit the class and run `init` again."
    note = f"The layers are not as `init` wrote them, so they are built as written and checked against {origin.model}."
    return _as_written(flat, config, evidence, cut), [*notes, f"{note} {advice}"]


def _loaded(
    source: Source, config: Config, checkpoint: Checkpoint, key: str | None, unused: Sequence[str] = ()
) -> tuple[flattening.FlatModule, list[str]]:
    spec = config.spec
    instantiate = functools.partial(user_code.instantiate, source, spec.folder)
    model, notes = Loader(instantiate, source.model, checkpoint, key, spec.tied, spec.ignore, unused).load()
    return flattening.from_names(PreparedModule(model), list(config.inputs)), notes


def _without_class(
    checkpoint: Checkpoint, config: Config, key: str | None, evidence: ValidationInputs, cut: Cut
) -> Plan:
    spec, graph = _cut_graph(config, cut)
    weights = checkpoint.select(binding.needed_keys(graph), key, binding.transposed_keys(graph))
    extra = checkpoint.extra_state_keys(weights)
    if unread := [key for key in extra if not any(fits(pattern, key) for pattern in spec.ignore)]:
        raise CheckpointError(
            f"{checkpoint.path} holds the extra state {listed(unread)}, which only the model's class can apply. Name "
            "the class as 'source' in the config. If the layers already reflect that state, say so in the config: "
            f"`ignore: [{unread[0]!r}]`."
        )
    # The accounting of tensors would report a pattern for extra state as one that matches nothing.
    ignore = [pattern for pattern in spec.ignore if fits(pattern, *weights) or not fits(pattern, *extra)]
    of_tensors = replace(spec, ignore=ignore)
    plan = on_drawn(spec.inputs, evidence, lambda x: make_plan(of_tensors, graph, weights, x, None, evidence))
    return replace(plan, spec=spec, notes=weights.notes + plan.notes)


def _as_written(flat: flattening.FlatModule, config: Config, evidence: ValidationInputs, cut: Cut) -> Plan:
    """Builds the config's own layers, with the weights of the loaded class, and checks them against it."""
    flat.cut = _in_class_names(cut, flat, config, evidence)
    spec, graph = _cut_graph(config, cut)
    with flat.prepared.applied():
        weights = Weights(flat.prepared.weights())
        if spec.state:
            _carry_state(flat, config, evidence)
    plan = on_drawn(spec.inputs, evidence, lambda example: make_plan(spec, graph, weights, example, flat, evidence))
    plan.notes[:0] = check_as_given(plan.oracle, None)
    return plan


def _carry_state(flat: flattening.FlatModule, config: Config, evidence: ValidationInputs) -> None:
    """Makes the class take and give the state that the config declares."""
    from transplant.pipeline.sources.module import plan_flat

    example, declared = _example(config, evidence), list(config.spec.state)
    found = list(watched(flat, config.inputs, example, evidence.seed).inputs)[len(config.inputs) :]
    if found != declared:  # State that only rare inputs write shows in a trace alone.
        found = list(plan_flat(flat, example, config.inputs, evidence).spec.state)
    if found != declared:
        raise SpecError(f"The state of the model's class is {found}, but the config's is {declared}.")


def _captured(flat: flattening.FlatModule, config: Config, evidence: ValidationInputs, cut: Cut) -> Plan:
    """Captures the loaded class, and applies what the config says about anything but the layers."""
    from transplant.pipeline.sources.module import plan_flat

    spec, inputs = config.spec, config.inputs
    flat.cut = _in_class_names(cut, flat, config, evidence) if cut.outputs else cut
    plan = on_drawn(inputs, evidence, lambda example: plan_flat(flat, example, inputs, evidence))
    binding.check_patterns(spec, plan.weights)
    frozen = plan.spec.frozen
    if config.graph:
        _name_outputs(plan, config, dict(zip(flat.cut.outputs, cut.outputs, strict=True)))
        # The config decides which tensors are frozen, except for those that its own layers do not read.
        layers = {node.name for node in with_inner(config.graph.nodes)}
        unread = [key for key in plan.weights if layers.isdisjoint((key, key.rpartition(".")[0]))]
        frozen = [pattern for pattern in frozen if fits(pattern, *unread)]
    plan.spec = replace(plan.spec, frozen=frozen + spec.frozen, plugins=spec.plugins, path=spec.path)
    return plan


def _name_outputs(plan: Plan, config: Config, chosen: dict[str, str]) -> None:
    """Gives the captured outputs the config's names and layouts. `chosen` maps what --outputs picked to its name."""
    following = set(map(next_of, plan.spec.state))
    captured = [name for name in plan.spec.outputs if name not in following]
    if not chosen and len(captured) != len(config.outputs):
        raise SpecError(
            f"With this checkpoint the model's class has {len(captured)} outputs, but {config.spec.path} has "
            f"{len(config.outputs)}. Run `transplant init` again, or name the class as 'source' in a config "
            "without layers."
        )
    names = chosen or dict(zip(captured, config.outputs, strict=True))
    outputs = {names.get(name, name): output for name, output in plan.spec.outputs.items()}
    for name in outputs.keys() & config.outputs.keys():
        outputs[name] = replace(outputs[name], layout=config.outputs[name].layout)
    graph = plan.program.graph
    plan.spec.outputs, graph.outputs = outputs, dict(zip(outputs, graph.outputs.values(), strict=True))


def _in_class_names(cut: Cut, flat: flattening.FlatModule, config: Config, evidence: ValidationInputs) -> Cut:
    """Says which of the class's outputs are wanted. The config may have renamed them, or left some out."""
    if not config.outputs or not (cut.outputs or config.spec.captured_from):
        return cut
    with flat.prepared.applied():
        seen = watched(flat, config.inputs, _example(config, evidence), evidence.seed)
    own = flattening.output_names(seen.results, [])
    own = own[: len(own) - len(seen.inputs) + len(config.inputs)]
    flat.lifted_state = None
    if set(config.outputs) <= set(own):
        return cut if cut.outputs or list(config.outputs) == own else replace(cut, outputs=tuple(config.outputs))
    names = dict(zip(config.outputs, own, strict=False))
    return replace(cut, outputs=tuple(names.get(name, name) for name in cut.outputs))


def _cut_graph(config: Config, cut: Cut) -> tuple[Spec, Graph]:
    assert config.graph
    spec, graph = replace(config.spec), replace(config.graph)
    if cut.outputs:
        keep_outputs(spec, graph, cut.outputs)
    return spec, graph


def _example(config: Config, evidence: ValidationInputs) -> samples.Tensors:
    return samples.draw_example(config.inputs, torch.Generator().manual_seed(evidence.seed))
