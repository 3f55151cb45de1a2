"""Captures a flat model as a spec."""

import glob
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import sympy
import torch

from transplant.capture import locations
from transplant.capture.attempt import Attempt, CaptureMode, NeedsInterpreter, NoMapping
from transplant.capture.control.symbolic.guards import checks_by_guard_evaluator
from transplant.capture.lower import decomposition
from transplant.capture.lower.functionalize import functionalize_writes
from transplant.capture.lower.symbols import by_axis_names
from transplant.capture.lower.translate import Translation, Unmapped
from transplant.capture.module import normalize
from transplant.capture.module.flatten import FlatModule
from transplant.capture.passes.dead_code import prune
from transplant.capture.passes.fusion.patterns import find_idioms
from transplant.capture.passes.merge_modes import merge_phase, merge_training
from transplant.capture.passes.recover_modules import lift, with_declarations
from transplant.capture.state.later_calls import LaterCalls, starts_like_zeros
from transplant.capture.state.lifted import MoreState, StateRequest
from transplant.capture.trace import leaf_modules
from transplant.capture.trace.export import Exported, Trace, answer_of, export
from transplant.capture.trace.training import Training, in_training
from transplant.checkpoints.selection import is_counter
from transplant.errors import InternalError, UnsupportedError, first_line
from transplant.ir import Graph, Node, with_inner
from transplant.spec.expand import expand
from transplant.spec.folding import Folding
from transplant.spec.model import Input, Output, Spec, axis_bounds, axis_sizes
from transplant.spec.wiring import is_safe_axis

_log = logging.getLogger("transplant")
_MAX_DECOMPOSITIONS = 3


@dataclass
class Captured:
    spec: Spec
    graph: Graph
    exported: Exported
    squeezes: list[str]  # the places of `squeeze`, whose result's rank may depend on a size
    notes: list[str]


def capture(
    flat: FlatModule,
    example: Sequence[torch.Tensor],
    inputs: dict[str, Input],
    outputs: list[str],
    attempt: Attempt,
    training: Training,
) -> Captured:
    """Raises `UnsupportedError`, or one of its subclasses that tell which other attempt may succeed."""
    _log.info("Capturing the model")
    state, tied = normalize.tensors_of(flat.model), normalize.tied_keys(flat.model)
    names = defaultdict(list)
    for key in state:
        names[tied.get(key, key)].append(key)
    aliases = {key: tuple(names[tied.get(key, key)]) for key in state}
    with leaf_modules.kept_whole(flat.model), checks_by_guard_evaluator():
        exported = export(flat, example, inputs, attempt)
        _check_state(flat, example, inputs, attempt, exported)
        _enforce(inputs, exported.needed_bounds)
        squeezes = [
            locations.of_node(node) for node in exported.program.graph.nodes if "aten.squeeze" in str(node.target)
        ]
        safe_axes = {symbol: axis for symbol, axis in exported.axes.items() if is_safe_axis(axis, inputs)}
        safe_axes = {} if flat.cut.nested else safe_axes  # a block that reads the inputs' sizes cannot be called alone
        translation, notes = _translate(exported, safe_axes, aliases), list(exported.notes)
        if (
            flat.lifted_state and attempt.mode is CaptureMode.ONE_PATH
        ):  # The interpreter has traced each phase as a branch.
            for number in range(len(flat.lifted_state.phases) - 1):
                with mock.patch.object(flat.lifted_state, "traced_phase", number):
                    first = export(flat, example, inputs, attempt)
                _check_state(flat, example, inputs, attempt, first)
                _enforce(inputs, first.needed_bounds)
                merge_phase(translation, _translate(first, safe_axes, aliases), number)
        if training.has_noise and not attempt.keeps_training_noise:
            notes.append(training.left_out("they could not be reproduced"))
        elif training.has_noise:
            try:
                with in_training(flat):
                    noisy = export(flat, example, inputs, attempt)
                merge_training(translation, _translate(noisy, safe_axes, aliases))
            except InternalError:
                raise
            except UnsupportedError as problem:
                notes.append(training.left_out(re.split(r" at (?:\w:)?[\\/]", first_line(problem))[0].rstrip(".")))
    graph = Graph(
        dict(zip(inputs, translation.inputs, strict=True)),
        translation.nodes,
        dict(zip(outputs, translation.outputs, strict=True)),
    )
    prune(graph)
    find_idioms(graph, translation.stored, exported.axes)
    for node in (node for node in with_inner(graph.nodes) if node.type == "attention"):
        if rate := training.attention_dropout.get(node.scopes[-1].path if node.scopes else ""):
            node.arguments.setdefault("dropout", rate)
    graph.nodes = _with_constants_in_place(graph.nodes)
    nodes = list(with_inner(graph.nodes))
    lift(nodes, translation.stored, flat.model)
    graph.nodes = with_declarations(graph.nodes, translation.outputs, translation.stored)
    folding = Folding(graph, set(axis_sizes(inputs)))
    read = [key for node in with_inner(graph.nodes) for key in node.keys]
    used = {alias for key in read for alias in aliases[key]}
    counters = {key for key in state if is_counter(key)}
    learned = {key for key, parameter in flat.model.named_parameters(remove_duplicate=False) if parameter.requires_grad}
    # A buffer that a module reads as its weight would otherwise be trained.
    weights = {key for node in nodes for key in node.keys if "running_" not in key} - counters
    parameters = {key for key, _ in flat.model.named_parameters(remove_duplicate=False)} | weights
    spec = Spec(
        inputs=inputs,
        layers=folding.layers,
        outputs={name: Output(value) for name, value in zip(outputs, folding.outputs, strict=True)},
        blocks=folding.blocks,
        ignore=_patterns([key for key in state if key not in used and key not in counters], used),
        frozen=_patterns([key for key in state if key in parameters - learned and key in used], learned),
        tied={key: twin for key, twin in tied.items() if key in used},
        state=dict(flat.lifted_state.state) if flat.lifted_state else {},
    )
    return Captured(spec, _read_back(spec, graph, exported), exported, squeezes, notes)


def _check_state(
    flat: FlatModule, example: Sequence[torch.Tensor], inputs: dict[str, Input], attempt: Attempt, exported: Exported
) -> None:
    """Raises `MoreState` if some path has state that the real runs have not shown."""

    def answer(question: Callable[[Trace], Any]) -> Any:
        try:
            return answer_of(question, flat, example, inputs, attempt)
        except NeedsInterpreter:  # A later call may have conditions that the first does not have.
            return answer_of(question, flat, example, inputs, replace(attempt, mode=CaptureMode.EVERY_PATH))

    if exported.written:
        paths = answer(lambda trace: LaterCalls(flat, trace.tracer, trace.log, trace.inputs).state(trace.call))
        if paths:
            raise MoreState(StateRequest(paths=frozenset(paths)), min(paths))
    if not flat.lifted_state or not flat.lifted_state.zero_start:
        return
    if not answer(lambda trace: starts_like_zeros(flat, trace.tracer, trace.inputs, trace.call)):
        raise MoreState(StateRequest(may_start_from_zeros=False), flat.lifted_state.slots[0].path)


def _enforce(inputs: dict[str, Input], axes: Collection[str]) -> None:
    """Makes every file fail beyond the bounds of these axes."""
    bounds = axis_bounds(inputs)
    for described in inputs.values():
        described.axes |= {axis: replace(bounds[axis], enforce=True) for axis in axes if axis in described.shape}


def _read_back(spec: Spec, captured: Graph, exported: Exported) -> Graph:
    """What is built and checked is what the spec says. It gets what only capture knows: shapes, modules and lines."""
    graph, named = expand(spec), by_axis_names(exported.axes)
    pairs = list(zip(graph.inputs.values(), captured.inputs.values(), strict=True))
    own = graph.nodes[len(graph.nodes) - len(captured.nodes) :]
    for node, twin in zip(with_inner(own), with_inner(captured.nodes), strict=True):
        for body, twin_body in zip(node.bodies, twin.bodies, strict=True):
            pairs += zip(body.inputs.values(), twin_body.inputs.values(), strict=True)
        node.scopes, node.where = twin.scopes, twin.where or node.where
        pairs += zip(node.outputs, twin.outputs, strict=False)
    for value, twin_value in pairs:
        value.shape = list(map(named, twin_value.shape))
    return graph


def _translate(exported: Exported, axes: dict[sympy.Expr, str], aliases: dict[str, tuple[str, ...]]) -> Translation:
    program = exported.program
    decomposition.inline_no_grad(program)
    decomposition.refuse_own_control_flow(program)
    has_subgraphs = any(node.op == "get_attr" for node in program.graph.nodes)
    if has_subgraphs or (decomposition.tangled_writes(program.graph) and not functionalize_writes(program)):
        program = decomposition.decompose(program, None)
    first = translation = Translation(program, axes, aliases)
    rejected: set[Any] = set()
    for _ in range(_MAX_DECOMPOSITIONS):
        if not (new := {use.target for use in translation.unmapped} - rejected):
            break
        rejected |= new
        try:
            program = decomposition.decompose(program, rejected)
        except UnsupportedError:
            break
        translation = Translation(program, axes, aliases)
    if translation.unmapped:
        # Name the operators that the model calls, not the pieces that they decompose into.
        stuck = {(use.module, use.place) for use in translation.unmapped}
        still = {use.name for use in translation.unmapped}
        called = [use for use in first.unmapped if (use.module, use.place) in stuck]
        exact = {(use.module, use.place) for use in called if use.name in still}
        raise _refusal(
            [use for use in called if use.name in still or (use.module, use.place) not in exact] or translation.unmapped
        )
    return translation


def _refusal(unmapped: list[Unmapped]) -> UnsupportedError:
    by_name = defaultdict(list)
    for site in unmapped:
        by_name[site.name].append(site)
    lines = [f"{len(by_name)} operator{'s have' if len(by_name) > 1 else ' has'} no mapping:"]
    for name, uses in by_name.items():
        lines.append(f"  {name}, {len(uses)} time{'s' * (len(uses) > 1)}{uses[0].reason and f': {uses[0].reason}'}")
        sites = dict.fromkeys(
            f"    in {use.module or 'the top module'}{use.place and f' at {use.place}'}" for use in uses
        )
        lines += list(sites)[:3]
    lines.append("Add each with @transplant.mappings.mapping in a file given to --plugin: see docs/mappings.md.")
    is_about_sizes = any(use.reason or use.name in ("aten.equal", "aten.allclose") for use in unmapped)
    return (UnsupportedError if is_about_sizes else NoMapping)("\n".join(lines))


def _with_constants_in_place(nodes: list[Node]) -> list[Node]:
    """Each constant goes just before its first reader, into that one's module."""
    constants = {node.outputs[0]: node for node in nodes if node.type == "tensor"}
    ordered = []
    for node in (node for node in nodes if node.type != "tensor"):
        for value in node.reads():
            if constant := constants.pop(value, None):
                constant.scopes = node.scopes
                ordered.append(constant)
        ordered.append(node)
    return ordered + list(constants.values())


def _patterns(keys: list[str], others: Collection[str]) -> list[str]:
    """The fewest `prefix.*` patterns that cover these keys and none of the others."""

    def prefixes(key: str) -> list[str]:
        return ["", *(key[: index + 1] for index, letter in enumerate(key) if letter == ".")]

    blocked = {prefix for key in others for prefix in prefixes(key)}
    widest = (
        next((glob.escape(prefix) + "*" for prefix in prefixes(key) if prefix not in blocked), glob.escape(key))
        for key in keys
    )
    return list(dict.fromkeys(widest))
