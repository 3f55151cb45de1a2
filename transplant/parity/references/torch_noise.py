"""Measures rounding noise by running the graph again in PyTorch.

Most reruns perturb each layer's result in its last bits. One rerun is in float64 instead, which shows the rounding
inside the layers. `measure_outputs` asks for the reruns one by one, and only while some number misses the tolerance.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from transplant._support.trees import leaves
from transplant.errors import TransplantError
from transplant.ir import GraphValue, Node
from transplant.parity.metrics import measure
from transplant.parity.metrics.noise import PERTURBATION, RoundingNoise, finite_magnitudes, perturb
from transplant.reference.binding import BARE_TENSORS
from transplant.reference.program import Program, RunMode, TensorsByValue
from transplant.reference.samples import InputTensors
from transplant.reference.torch_forms import to_numpy

# The second rerun is the one in float64. It is the slowest, and the first rerun is often enough.
_FLOAT64_RERUN = 2
# With this larger size, a few reruns meet nearly every flip that another runtime's rounding can cause.
_FLIPPING_PERTURBATION = 4 * PERTURBATION
# A result that moves this many times as far as its operands has jumped, which means that a choice has flipped.
_JUMP_FACTOR = 100
# Nodes of these types compute nothing, so both sides hold the very same numbers.
_EXACT_TYPES = (*BARE_TENSORS, "tensor", "require")
# Every runtime computes these functions of one tensor to a small relative error, also where the result is near zero.
_ACCURATE_NEAR_ZERO = (
    *("abs", "neg", "relu", "relu6", "leakyrelu", "hardtanh", "square", "sqrt", "rsqrt", "reciprocal", "exp", "exp2"),
    *("softmax", "to", "clone", "contiguous", "flip", "roll", "tril", "triu", "dropout", "identity", "nantonum"),
)


class _RecordedChoice(NamedTuple):
    """One call, in the unperturbed run, of an operator that makes a choice, such as argmax or a comparison."""

    operands: InputTensors
    results: InputTensors


class TorchNoise(RoundingNoise):
    """The rounding noise of a graph's outputs on one set of inputs.

    Args:
        adopted: Results of choices that replace PyTorch's own. They come from a replay of near-ties.
        includes_flips: Lets the reruns make their own choices. Otherwise they repeat those of the unperturbed run, so
            that the noise is that of the arithmetic alone.
    """

    def __init__(
        self,
        program: Program,
        inputs: InputTensors,
        adopted: Mapping[GraphValue, torch.Tensor] | None = None,
        includes_flips: bool = False,
    ) -> None:
        super().__init__()
        self.includes_flips = includes_flips
        self._program = program
        self._inputs = inputs
        self._adopted = adopted or {}
        self._choices: dict[Node, list[_RecordedChoice]] = defaultdict(list)  # A node in a loop has several calls.
        self._operand_noise: dict[Node, float] = defaultdict(float)
        self._seeds = itertools.count()

    @functools.cached_property
    def unperturbed_outputs(self) -> list[np.ndarray]:
        """The graph's own outputs. Computing them also records each choice, for the reruns to repeat.

        The reruns are compared with these outputs, and not with the original model's. How the graph differs from the
        original is no rounding noise.
        """

        def record_choice(node: Node, tensors: TensorsByValue) -> None:
            if self.includes_flips or not node.is_discrete:
                return
            tensors.update({value: self._adopted[value] for value in node.outputs if value in self._adopted})
            operands = [tensors[value] for value in node.operands()]
            results = [tensors[value] for value in node.outputs]
            self._choices[node].append(_RecordedChoice(operands, results))

        with torch.no_grad():
            return [to_numpy(output) for output in self._program.run_observed(self._inputs, record_choice)]

    def operand_noise(self, node: Node) -> float:
        """Returns the noise in the operands of a node that makes a choice, relative to their largest magnitude."""
        while self.reruns < _FLOAT64_RERUN:
            self.add_rerun()
        return self._operand_noise[node]

    @torch.no_grad()
    def rerun(self) -> list[tuple[np.ndarray, np.ndarray]]:
        try:
            unperturbed = self.unperturbed_outputs
            outputs = self._run_again(in_float64=self.reruns == _FLOAT64_RERUN)
        except TransplantError:  # Some operators have no float64 kernel, and a perturbed input may be invalid.
            return []
        return list(zip(unperturbed, map(to_numpy, outputs), strict=True))

    def _run_again(self, in_float64: bool) -> InputTensors:
        """Runs the graph in float64 or with perturbed results, and repeats the recorded choices in their order."""
        remaining_choices = {node: iter(calls) for node, calls in self._choices.items()}

        def after_node(node: Node, tensors: TensorsByValue) -> None:
            choice = next(remaining_choices[node], None) if node in remaining_choices else None
            if choice is not None:
                self._repeat_choice(node, tensors, choice)
            if not in_float64:
                self._perturb_results(node, tensors)

        if in_float64:
            return self._program.run_observed(self._inputs, after_node, RunMode.DOUBLE)
        return self._program.run_observed([self._perturb(x) for x in self._inputs], after_node)

    def _repeat_choice(self, node: Node, tensors: TensorsByValue, choice: _RecordedChoice) -> None:
        """Puts the unperturbed run's result back wherever this run chose otherwise, and records the operands' noise."""
        errors = [
            measure.relative_error(to_numpy(recorded), to_numpy(tensors[value]))
            for recorded, value in zip(choice.operands, node.operands(), strict=True)
        ]
        noise = max(filter(np.isfinite, errors), default=0.0)
        self._operand_noise[node] = max(self._operand_noise[node], noise)
        if node.bodies and not any(value in self._adopted for value in node.outputs):
            return  # The choices inside this branch or loop have been repeated one by one.
        for value, recorded in zip(node.outputs, choice.results, strict=True):
            result = tensors[value]
            if result.shape != recorded.shape:
                tensors[value] = recorded.to(result.dtype)
            else:
                has_jumped = find_jumps(recorded, result, max(measure.TOLERANCE, _JUMP_FACTOR * noise))
                tensors[value] = torch.where(has_jumped, recorded.to(result.dtype), result)

    def _perturb_results(self, node: Node, tensors: TensorsByValue) -> None:
        """Perturbs the results of a node that computes. The nodes inside a branch or a loop are visited separately."""
        if node.bodies or node.alias.mapping.view or node.type in _EXACT_TYPES:
            return
        operands = [tensors[value] for value in leaves(node.arguments, GraphValue)]
        for value in node.outputs:
            result = tensors[value]
            perturbed = self._perturb(result, self._rounding_floor(node, operands, result))
            if self.includes_flips and result.dtype == torch.float32 and not self._program.has_weights(node):
                # A number that is only copied is not rounded, so `x == x.max()` must still hold.
                for operand in operands:
                    if operand.dtype == result.dtype:
                        perturbed = torch.where(torch.isin(result, operand), result, perturbed)
            tensors[value] = perturbed

    def _rounding_floor(self, node: Node, operands: InputTensors, result: torch.Tensor) -> float:
        """Returns the magnitude at which a layer rounds even those of its results that are near zero.

        Large terms may cancel inside a layer with weights, and kernels approximate functions such as `erf` to an
        absolute error. Plain arithmetic has no such floor.
        """
        if not result.numel() or not (result.is_floating_point() or result.is_complex()):
            return 0.0
        if self._program.has_weights(node):
            return float(finite_magnitudes(to_numpy(result)).mean())
        takes_one_tensor = len(node.alias.mapping.tensor_parameters) == 1
        keeps_shape = [x.shape for x in operands] == [result.shape]
        if not (takes_one_tensor and keeps_shape) or node.type.lower().replace("_", "") in _ACCURATE_NEAR_ZERO:
            return 0.0
        largest = max(float(finite_magnitudes(to_numpy(x)).max()) for x in (result, *operands))
        return min(1.0, largest)

    def _perturb(self, tensor: torch.Tensor, floor: float = 0.0) -> torch.Tensor:
        if tensor.dtype not in (torch.float32, torch.complex64):
            return tensor
        size = _FLIPPING_PERTURBATION if self.includes_flips else PERTURBATION
        return torch.as_tensor(np.array(perturb(to_numpy(tensor), next(self._seeds), floor, size)))


def find_jumps(before: torch.Tensor, after: torch.Tensor, limit: float = measure.TOLERANCE) -> torch.Tensor:
    """Returns a mask of the integers that differ, or of the floats that differ by over `limit` of the largest one."""
    if not before.is_floating_point() or not before.numel():
        return before != after
    return (before - after).abs() > limit * before.nan_to_num(0, 0, 0).abs().max()
