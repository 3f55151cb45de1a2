"""Runs PyTorch and Keras side by side, one layer at a time."""

from typing import Any

import numpy as np
import torch

from transplant._support.backend import full_precision, load_keras
from transplant.build.builder import Build
from transplant.export.fed_draws import fed_draws
from transplant.ir import GraphValue, Node
from transplant.parity import measure
from transplant.parity.rounding import Rounding, jumps
from transplant.reference.program import Program, Values
from transplant.reference.samples import Tensors
from transplant.reference.torch_forms import from_numpy, to_numpy

_FADED = 1e-30


class Lockstep:
    """After `run`, `errors` holds each layer's error and `near_ties` the choices that PyTorch took over from Keras.

    With `isolate`, every Keras layer is fed PyTorch's own inputs, so that an error is that layer's own.
    With `rounding`, a choice is also taken over where its input is beyond the tolerance, but within the noise.
    """

    def __init__(self, program: Program, build: Build, isolate: bool = False, rounding: Rounding | None = None) -> None:
        self.rounding = rounding
        self.adopted: Values = {}  # the results that hold choices of Keras
        self.program, self.build, self.isolate = program, build, isolate
        self.errors: dict[Node, float] = {}
        self.near_ties = 0
        self.faded: set[Node] = set()  # with results so small that TensorFlow rounds some to zero
        self._keras: dict[int, Any] = {}
        self._last_use = {
            id(tensor): node for node, steps in build.steps.items() for step in steps for tensor in step.inputs
        }
        self._position = {node: index for index, node in enumerate(program.nodes)}
        for node in program.nodes:
            for ref in (*node.reads(), *node.outputs):
                known = self._last_use.get(key := id(build.values[ref].source), node)
                self._last_use[key] = max(known, node, key=self._position.__getitem__)

    @torch.no_grad()
    def run(self, inputs: Tensors) -> list[np.ndarray]:
        """PyTorch's outputs, with Keras' choices at near-ties."""
        for ref, port, tensor in zip(self.program.graph.inputs.values(), self.build.model.inputs, inputs, strict=True):
            self._feed(ref, tensor)
            self._keras[id(port)] = self._keras[id(self.build.values[ref].source)]  # before the check of its bounds
        with full_precision(), fed_draws():
            return [to_numpy(output) for output in self.program.run(inputs, self._follow)]

    def _follow(self, node: Node, values: Values) -> None:
        steps = self.build.steps[node]
        for step in steps:
            step.replay(self._keras)
        if node.is_discrete and not self.isolate:
            self._adopt_choices(node, values)
        computed = [ref for ref in node.outputs if not self.build.values[ref].is_stored]
        if computed:
            self.errors[node] = max(measure.error(to_numpy(values[ref]), self._read(ref)) for ref in computed)
        for ref in computed if self.isolate else ():
            if values[ref].is_floating_point() and values[ref].any() and values[ref].abs().max() < _FADED:
                self.faded.add(node)
            self._feed(ref, values[ref])
        touched = [tensor for step in steps for tensor in (*step.inputs, *step.outputs)]
        for tensor in touched + [self.build.values[ref].source for ref in node.reads()]:
            if self._last_use.get(id(tensor)) is node:
                self._keras.pop(id(tensor), None)

    def _adopt_choices(self, node: Node, values: Values) -> None:
        """Lets PyTorch's operator choose on Keras' input, where that equals its own up to rounding.

        Another choice is then possible only between candidates that are equal up to rounding, and a wrong
        rule for ties in Keras still shows, because the rule remains PyTorch's.
        """
        read = [ref for ref in node.operands() if not self.build.values[ref].is_stored]
        theirs = {ref: self._read(ref) for ref in read}
        error = max((measure.error(to_numpy(values[ref]), array) for ref, array in theirs.items()), default=0.0)
        if error > measure.TOLERANCE and not self._is_noise(node, error):
            return
        results = self.program.call(node, lambda ref: from_numpy(theirs[ref]) if ref in theirs else values[ref])
        if node.form.mapping.open_ties and len(node.outputs) > 1:
            results[1] = self._equally_right(node, from_numpy(next(iter(theirs.values()))), results)
        only_floats = all(result.is_floating_point() for result in results)
        for ref, result in zip(node.outputs, results, strict=False):
            own = values[ref]
            if own.shape != result.shape:
                self.near_ties += 1
                values[ref] = self.adopted[ref] = result
            elif (only_floats or not result.is_floating_point()) and (jumped := jumps(own, result)).any():
                self.near_ties += int(jumped.sum())
                values[ref] = self.adopted[ref] = torch.where(jumped, result, own)

    def _is_noise(self, node: Node, error: float) -> bool:
        if self.rounding is None or error > measure.MAX_CLEAR_ALLOWANCE:
            return False
        return error <= measure.NOISE_FACTOR * self.rounding.operand_noise(node)

    def _equally_right(self, node: Node, candidates: torch.Tensor, results: list[torch.Tensor]) -> torch.Tensor:
        """Keras' indices where they are distinct and pick exactly the values that PyTorch picks, else PyTorch's."""
        indices, axis = from_numpy(self._read(node.outputs[1])), node.arguments.get("dim", -1)
        if indices.shape != results[1].shape or not candidates.ndim:
            return results[1]
        along = indices if indices.ndim == candidates.ndim else indices.unsqueeze(axis)
        if (
            not ((along >= 0) & (along < candidates.shape[axis])).all()
            or not along.sort(axis).values.diff(dim=axis).all()
        ):
            return results[1]
        return indices if torch.equal(candidates.gather(axis, along).reshape(indices.shape), results[0]) else results[1]

    def _feed(self, ref: GraphValue, tensor: torch.Tensor) -> None:
        value = self.build.values[ref]
        array = value.source_of(to_numpy(tensor))
        self._keras[id(value.source)] = load_keras().ops.convert_to_tensor(array, value.dtype)

    def _read(self, ref: GraphValue) -> np.ndarray:
        value = self.build.values[ref]
        return value.view_of(np.asarray(self._keras[id(value.source)].numpy()))


@torch.no_grad()
def shows_near_tie(program: Program, inputs: Tensors, rounding: Rounding) -> bool:
    """Whether some choice in PyTorch changes when its input moves by a rounding error."""
    found, generator = False, torch.Generator().manual_seed(0)

    def nudged(tensor: torch.Tensor, share: float) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        # Equal values get equal nudges, so that exact ties, which are no near-ties, stay ties.
        distinct, places = tensor.unique(return_inverse=True)
        scale = distinct.nan_to_num(0, 0, 0).abs().max() * share if len(distinct) else 0
        return (distinct + scale * (distinct != 0) * (2 * torch.rand(len(distinct), generator=generator) - 1))[places]

    def observe(node: Node, values: Values) -> None:
        nonlocal found
        if found or not node.is_discrete:
            return
        share = max(measure.TOLERANCE / 10, rounding.operand_noise(node))
        for _ in range(4):
            results = program.call(node, lambda ref: nudged(values[ref], share))
            pairs = [(values[ref], result) for ref, result in zip(node.outputs, results, strict=False)]
            found = found or any(
                own.shape != new.shape or bool(jumps(own, new, 10 * share).any()) for own, new in pairs
            )

    program.run(inputs, observe)
    return found
