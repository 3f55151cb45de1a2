"""Everything that is settled before Keras is loaded: the graph, its weights, and what PyTorch makes of them."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from transplant._support.stages import dump
from transplant.build.builder import BuildInput
from transplant.capture.module.flatten import FlatModule
from transplant.checkpoints import Weights, account
from transplant.export.options import Pixels
from transplant.ir import Graph
from transplant.ir.text import to_text
from transplant.parity.measure import check_tolerance
from transplant.parity.oracle import Oracle
from transplant.parity.sides import Sides
from transplant.parity.stream import drawn_stream, starting_state
from transplant.reference import binding
from transplant.reference.program import Mode, Program
from transplant.spec.model import Spec

_log = logging.getLogger("transplant")


@dataclass(frozen=True)
class ValidationInputs:
    """What the user gives to check with, beside the model."""

    inputs: Sequence[Path] = ()
    references: Sequence[Path] = ()
    seed: int = 0
    tolerance: float | None = None  # in place of the default

    def __post_init__(self) -> None:
        check_tolerance(self.tolerance)


@dataclass
class Plan:
    spec: Spec
    weights: Weights
    program: Program
    oracle: Oracle
    notes: list[str]
    is_captured: bool = False  # so the spec is our work, not the user's
    pixels: dict[str, Pixels] = field(default_factory=dict)  # of the inputs that its own files call pictures
    files: list[Path] = field(default_factory=list)  # those read, which no output may replace

    @property
    def part(self) -> BuildInput:
        return BuildInput(self.spec, self.program, self.weights)

    @property
    def weight_bytes(self) -> int:
        keys = {
            self.weights.canonical(key): key for bound in self.program.modules.values() for key in bound.keys.values()
        }
        return 4 * sum(math.prod(self.weights.shapes[key]) for key in keys.values())

    @property
    def activation_bytes(self) -> int:
        """Of all layers together, for the example."""
        return 4 * sum(math.prod(value.example) for node in self.program.all_nodes for value in node.outputs)


def bind_program(spec: Spec, graph: Graph, weights: Weights) -> tuple[Program, Weights, list[str]]:
    """The graph with its weights, every tensor accounted for; the weights with their ties; and notes."""
    weights = weights.with_ties(spec.tied) if spec.tied else weights
    modules, expected = binding.bind(graph, weights)
    notes = account(weights, expected, spec.ignore)
    binding.check_patterns(spec, weights)
    return Program(graph, modules, weights), weights, notes


def make_plan(
    spec: Spec,
    graph: Graph,
    weights: Weights,
    example: list[torch.Tensor],
    original: FlatModule | None,
    evidence: ValidationInputs,
    vet: Callable[[Oracle, Sides], None] = lambda oracle, sides: None,
) -> Plan:
    program, weights, notes = bind_program(spec, graph, weights)
    notes *= original is None or original.method == "forward"  # the tensors that one method leaves are another's
    live = set(program.nodes)
    if unread := [node.label for node in graph.nodes if node not in live]:
        more = f" and {len(unread) - 5} more" if len(unread) > 5 else ""
        notes.append(f"No output depends on {', '.join(unread[:5])}{more}: left out.")
    _log.info("Running PyTorch")
    program.trace(example, Mode.GUARDED if original is None else Mode.PLAIN)
    dump("spec", spec.to_yaml)
    dump("graph", lambda: to_text(graph))
    oracle = Oracle(spec.inputs, program, original, evidence.seed, evidence.tolerance)
    start = starting_state(spec, weights)
    oracle.collect(example, evidence.inputs, evidence.references, dict(zip(spec.state, start, strict=True)))
    oracle.samples += drawn_stream(oracle, spec, start) if start else []
    vet(oracle, sides := Sides(oracle))
    notes += sides.search()
    checks = [node.arguments["message"] for node in program.all_nodes if node.type == "require"]
    notes += [f"Every file fails where {message}" for message in dict.fromkeys(checks) if message.startswith("PyTorch")]
    notes += [
        f"{node.label} has groups: {program.modules[node].arguments['groups']}, as its weight and its input tell."
        for node in program.all_nodes
        if node in program.modules and "groups" in program.modules[node].arguments.keys() - node.arguments.keys()
    ]
    if program.draws:
        notes.append("The model draws random numbers, anew on each call. The check fed both sides the same ones.")
    return Plan(spec, weights, program, oracle, notes)
