"""Fuses each chain of small operations into one `Formula` layer. `assemble.py` calls this.

Each PyTorch operator is built on its own, so one line of a `forward` becomes many layers. Fusion makes the model
readable, and does not change its arithmetic:

    before:   Formula("exp(x)") -> Subtract -> Formula("abs(x)") -> Formula("sqrt(x)")
    after:    Formula("sqrt(abs(exp(x) - x2))")

A step joins a chain only if all its readers are in that chain, so no tensor that is needed elsewhere disappears. A
layer that is named after a PyTorch module may end a chain, but never vanishes inside one, so `get_layer` finds it.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

from transplant._support.backend import load_keras
from transplant._support.formula_tree import FormulaTree, Var
from transplant._support.types import KerasTensor
from transplant.build.joining import FormulaPart, join_formulas
from transplant.build.plain_layers import plain_layer_for, stock_layer_as_term
from transplant.build.tape import LayerNames, StepOrigin, TapeStep, one_or_list, weight_only_tensors
from transplant.registry.dtypes import kind_of

_MAX_FUSED_STEPS = 32  # Someone may have to read the formula.


@dataclass(eq=False)
class _Chain:
    """Steps that become one layer.

    Attributes:
        steps: Its steps, in no fixed order. The fused layer takes the position of `steps[0]` on the tape.
        module_path: The PyTorch module that the fused layer belongs to.
    """

    steps: list[TapeStep]
    module_path: str


def fuse_formulas(steps: list[TapeStep], outputs: list[KerasTensor], names: LayerNames) -> list[TapeStep]:
    """Returns steps that compute the same `outputs`, with each chain replaced by one step."""
    fusion = _Fusion(steps, outputs, names)
    for step in reversed(steps):
        fusion.assign_to_chain(step)
    positions = {id(step): position for position, step in enumerate(steps)}
    fused = []
    for step in steps:
        chain = fusion.chains.get(id(step))
        if chain is None:
            fused.append(step)
        elif step is chain.steps[0]:
            in_order = sorted(chain.steps, key=lambda member: positions[id(member)])
            fused.append(fusion.fuse(in_order, chain.module_path))
    return fused


def _as_formula_part(step: TapeStep) -> FormulaPart | None:
    """Returns the step as a formula, or None if it cannot be fused.

    A step that touches a float dtype other than float32 cannot: Keras would cast the fused layer's inputs to float32.
    """
    if any(kind_of(x.dtype) == "float" and x.dtype != "float32" for x in (*step.inputs, *step.outputs)):
        return None
    if step.is_formula:
        tree, arguments = step.layer.tree, step.layer.arguments
    else:
        arguments = ["x", *(f"x{number}" for number in range(2, len(step.inputs) + 1))]
        term = stock_layer_as_term(step.layer, [Var(name) for name in arguments])
        if term is None:
            return None
        tree = FormulaTree((), term)
    short_name = re.sub(r"(_\d+)+$", "", step.layer.name.rpartition(".")[2])  # "block.add_3" gives "add".
    return FormulaPart(tree, dict(zip(arguments, step.inputs, strict=True)), step.outputs, short_name)


class _Fusion:
    """Finds the chains on one tape, and makes their layers.

    Attributes:
        chains: The chain of each step that is in one, by the step's id.
    """

    def __init__(self, steps: list[TapeStep], outputs: list[KerasTensor], names: LayerNames) -> None:
        self.chains: dict[int, _Chain] = {}
        self._names = names
        self._weight_only = weight_only_tensors(steps)
        self._producers = {id(y): step for step in steps for y in step.outputs}
        # The steps that read each tensor, by the tensor's id. None stands for the model's output.
        self._readers: dict[int, list[TapeStep | None]] = defaultdict(list, {id(y): [None] for y in outputs})
        self._parts: dict[int, FormulaPart] = {}  # The steps that can be fused, by their ids.
        for step in steps:
            for x in step.inputs:
                self._readers[id(x)].append(step)
            if part := _as_formula_part(step):
                self._parts[id(step)] = part

    def assign_to_chain(self, step: TapeStep) -> None:
        """Adds the step to its readers' chain, or starts a chain that ends in it, or leaves it as it is.

        This must be called from the last step to the first, so that the readers have been assigned.
        """
        if id(step) not in self._parts:
            return
        reader_chains = list(dict.fromkeys(self.chains.get(id(reader)) for reader in self._readers_of(step)))
        formulas_before = self._unnamed_formulas_before(step)
        # A transpose that is the only reader of a formula is that formula's last operation, whoever asked for it.
        finishes_a_formula = step.is_shared and any(
            all(reader is step for reader in self._readers_of(formula)) for formula in formulas_before
        )
        module_path = (formulas_before[0] if finishes_a_formula else step).origin.module_path
        # A stock layer is worth keeping. It is fused only between formulas, or where it ends them.
        if not step.is_formula and (step.is_named or not formulas_before):
            return
        chain = self._join_readers(step, reader_chains, module_path)
        if chain is None and (step.is_formula or finishes_a_formula or len(formulas_before) > 1):
            chain = _Chain([step], module_path)
        if chain is not None:
            self.chains.update(dict.fromkeys(map(id, chain.steps), chain))

    def _join_readers(self, step: TapeStep, reader_chains: list[_Chain | None], module_path: str) -> _Chain | None:
        """Puts the step in one chain with all its readers and returns that chain, or returns None if it cannot.

        A chain stays within one PyTorch module. Only steps that belong to no module in particular may cross: shared
        transposes and reshapes, and arithmetic on weights alone.

        Args:
            reader_chains: The distinct chains of the step's readers. None stands for a reader that is in no chain.
        """
        chains = [chain for chain in reader_chains if chain is not None]
        if step.is_named or len(chains) < len(reader_chains):
            return None
        may_cross_modules = step.is_shared or id(step.outputs[0]) in self._weight_only
        if not may_cross_modules and any(chain.module_path != module_path for chain in chains):
            return None
        if sum(len(chain.steps) for chain in chains) >= _MAX_FUSED_STEPS:
            return None
        if len(chains) == 1:
            chains[0].steps.append(step)
            return chains[0]
        # Several chains can merge if they read nothing but this step. They can then all run at its position.
        if all(_reads_only_from(chain, step) for chain in chains):
            return _Chain([step, *(member for chain in chains for member in chain.steps)], module_path)
        return None

    def _readers_of(self, step: TapeStep) -> list[TapeStep | None]:
        return [reader for y in step.outputs for reader in self._readers[id(y)]]

    def _unnamed_formulas_before(self, step: TapeStep) -> list[TapeStep]:
        """Returns the producer of each of the step's inputs, where that is a formula that could vanish in a chain."""
        producers = [self._producers[id(x)] for x in step.inputs if id(x) in self._producers]
        return [other for other in producers if other.is_formula and not other.is_named and id(other) in self._parts]

    def fuse(self, steps: list[TapeStep], module_path: str) -> TapeStep:
        """Returns one step that replaces these, which must be in the order of the tape.

        The new layer is connected to the old output tensors, so the steps that read those need no change.
        """
        from transplant._support.keras_private import connect
        from transplant.layers import Formula

        last = steps[-1]
        if len(steps) == 1 and not (last.is_formula and plain_layer_for(last.layer.tree, last.inputs)):
            return last
        members = set(map(id, steps))
        outputs = [y for step in steps for y in step.outputs if not members.issuperset(map(id, self._readers[id(y)]))]
        tree, named_inputs = join_formulas([self._parts[id(step)] for step in steps], outputs)
        inputs = list(named_inputs.values())
        named_step = next((step for step in steps if step.is_named), None)
        name = named_step.layer.name if named_step else (self._name_after_use(outputs, module_path) or last.layer.name)
        make_plain_layer = plain_layer_for(tree, inputs) if len(outputs) == 1 else None
        if make_plain_layer:
            layer = make_plain_layer(name=name, dtype="float32")
        else:
            layer = Formula(tree.to_text(), list(named_inputs), name=name, dtype="float32")
        args = [one_or_list(inputs)]
        connect(layer, args, {}, outputs)
        origin = StepOrigin(module_path, last.origin.node, (named_step or last).origin.layer_name)
        return TapeStep(layer, args, {}, inputs, outputs, origin)

    def _name_after_use(self, outputs: list[KerasTensor], module_path: str) -> str | None:
        """Names a formula whose results serve only as attention masks, as rotary tables, or as an embedding's ids."""
        from transplant.layers import Attention, RotaryEmbedding

        uses = set()  # The class of each reading layer, with the position among its inputs.
        for y in outputs:
            for reader in filter(None, self._readers[id(y)]):
                uses.add((type(reader.layer), list(map(id, reader.inputs)).index(id(y))))
        roles: dict[str, set[tuple[type, int]]] = {
            "mask": {(Attention, 3)},
            "rotary": {(RotaryEmbedding, 1), (RotaryEmbedding, 2)},
        }
        for role, positions in roles.items():
            if uses and uses <= positions:
                return self._names.take(f"{module_path}.{role}".lstrip("."))
        embedding = self._readers[id(outputs[0])][0]
        if embedding and uses == {(load_keras().layers.Embedding, 0)}:
            return self._names.take(f"{embedding.layer.name}_ids")
        return None


def _reads_only_from(chain: _Chain, step: TapeStep) -> bool:
    """Returns whether all that the chain reads is computed by itself or by that step."""
    available = {id(y) for member in (step, *chain.steps) for y in member.outputs}
    return all(available.issuperset(map(id, member.inputs)) for member in chain.steps)
