"""Named passes, and the running of a list of them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from transplant._support.stages import dump, is_debugging, stage
from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue
from transplant.export.ir.inspection import to_text, verify, verify_replacement
from transplant.export.ir.tracing import refine, tracer

Replacement: TypeAlias = OpValue | Sequence[OpValue] | None
RewriteRule: TypeAlias = Callable[[OpNode], Replacement]
_SPARE_ROUNDS = 50  # beyond one for each node, which a rule needs that moves something through the whole graph


@dataclass(eq=False)
class Pass:
    """A set of rules. A rule returns what replaces a node's outputs, or None, and changes no existing node.

    Args:
        name: For dumps and errors.
        example: A graph before and after.
        on_graph: For a pass that needs the whole graph: it edits that, in place of rules.
    """

    name: str
    example: str
    on_graph: Callable[[InferenceGraph], None] | None = None
    rules: list[tuple[tuple[str, ...], RewriteRule]] = field(default_factory=list)

    def on(self, *ops: str) -> Callable[[RewriteRule], RewriteRule]:
        """Registers a rule for these operators, or with none named for all."""

        def register(rule: RewriteRule) -> RewriteRule:
            self.rules.append((ops, rule))
            return rule

        return register


Pipeline: TypeAlias = list[list[Pass]]  # the passes of one step take turns, until none changes anything


class Rewriting:
    """Rewrites a graph in place, at most `limit` times. `log` describes each rewrite."""

    def __init__(self, limit: float = math.inf) -> None:
        self.limit, self.log = limit, list[str]()

    def run(self, graph: InferenceGraph, pipeline: Pipeline) -> None:
        for step in pipeline:
            names = ", ".join(each.name for each in step)
            with stage(f"running the passes {names}"):
                for each in step:
                    if each.on_graph and len(self.log) < self.limit:
                        self.log.append(f"the pass '{each.name}'")
                        each.on_graph(graph)
                self.settle(graph, step)
                if is_debugging():
                    verify(graph)
            dump(step[-1].name if len(step) == 1 else f"{step[0].name}..{step[-1].name}", lambda: to_text(graph))

    def settle(self, graph: InferenceGraph, step: list[Pass]) -> None:
        @functools.cache
        def rules_for(op: str) -> list[tuple[Pass, RewriteRule]]:
            return [(each, rule) for each in step for ops, rule in each.rules if not ops or op in ops]

        most_rounds = len(graph.nodes()) + _SPARE_ROUNDS
        for rounds in itertools.count():
            graph.count_uses()
            replaced: dict[OpValue, OpValue] = {}
            for node in graph.nodes():
                node.inputs = [replaced.get(value, value) for value in node.inputs]
                for body in node.bodies:
                    self.settle(body, step)
                replaced |= self.rewritten(node, rules_for(node.op) if len(self.log) < self.limit else [])
            graph.outputs = [replaced.get(value, value) for value in graph.outputs]
            if not replaced:
                return
            if rounds == most_rounds:
                raise RuntimeError(f"They still change the graph after {rounds} rounds, last by {self.log[-1]}.")

    def rewritten(self, node: OpNode, rules: list[tuple[Pass, RewriteRule]]) -> dict[OpValue, OpValue]:
        tracer().layer = node.layer
        for owner, rule in rules:
            try:
                if (result := rule(node)) is None:
                    continue
                replaced = dict(zip(node.outputs, [result] if isinstance(result, OpValue) else result, strict=True))
                if is_debugging():
                    verify_replacement(replaced)
            except Exception:
                with stage(f"applying {_described(owner, rule, node)}"):
                    raise
            self.log.append(_described(owner, rule, node))
            for old, new in replaced.items():
                refine(new, old.shape)
                new.uses += old.uses
            return replaced
        return {}


def _described(owner: Pass, rule: RewriteRule, node: OpNode) -> str:
    return f"the pass '{owner.name}' (its rule {rule.__name__}, on {node.op} in '{node.layer}')"
