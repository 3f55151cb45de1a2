"""Measures rounding noise by running a graph again in PyTorch: with each layer's result shaken, and once in float64."""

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
from transplant.parity import measure
from transplant.parity.noise import SHAKE, Arrays, Noise, magnitudes, shaken
from transplant.reference.binding import BARE_TENSORS
from transplant.reference.program import Mode, Observer, Program, Values
from transplant.reference.samples import Tensors
from transplant.reference.torch_forms import to_numpy

_IN_FLOAT64 = 2  # the number of that rerun; it is the slowest, and the first is often enough
_FLIPPING_SHAKE = 4 * SHAKE  # so that a few reruns meet nearly every flip that another runtime's rounding can cause
_JUMP_FACTOR = 100  # a result that moves this many times as far as its operands has jumped
_CONSTANTS = (*BARE_TENSORS, "tensor", "require")  # both sides hold the very same numbers
# Functions of one tensor that every runtime computes to a small relative error, also where the result is near zero.
_ACCURATE_NEAR_ZERO = (
    *("abs", "neg", "relu", "relu6", "leakyrelu", "hardtanh", "square", "sqrt", "rsqrt", "reciprocal", "exp", "exp2"),
    *("softmax", "to", "clone", "contiguous", "flip", "roll", "tril", "triu", "dropout", "identity", "nantonum"),
)


class _Choice(NamedTuple):
    """One call of an operator that makes a choice."""

    operands: Tensors
    results: Tensors


class Rounding(Noise):
    """The noise of a graph's outputs on one set of inputs.

    Args:
        adopted: Results of choices that replace PyTorch's own, from a replay of near-ties.
        includes_flips: Lets the reruns make their own choices. Otherwise they repeat those of the usual run, so that
            the noise is that of the arithmetic alone.
    """

    def __init__(
        self,
        program: Program,
        inputs: Tensors,
        adopted: Mapping[GraphValue, torch.Tensor] | None = None,
        includes_flips: bool = False,
    ) -> None:
        super().__init__()
        self.program, self.inputs, self.adopted, self.includes_flips = program, inputs, adopted or {}, includes_flips
        self._choices: dict[Node, list[_Choice]] = defaultdict(list)  # a node in a loop has several
        self._operand_noise: dict[Node, float] = defaultdict(float)
        self._seeds = itertools.count()

    @functools.cached_property
    def usual(self) -> Arrays:
        """The graph's own outputs. How they differ from the original model's is not rounding noise."""

        def record(node: Node, values: Values) -> None:
            if node.is_discrete and not self.includes_flips:
                values.update({ref: self.adopted[ref] for ref in node.outputs if ref in self.adopted})
                operands, results = [values[ref] for ref in node.operands()], [values[ref] for ref in node.outputs]
                self._choices[node].append(_Choice(operands, results))

        with torch.no_grad():
            return [to_numpy(output) for output in self.program.run_observed(self.inputs, record)]

    def operand_noise(self, node: Node) -> float:
        """Returns the noise in the operands of a choice, relative to their largest magnitude."""
        while self.reruns < _IN_FLOAT64:
            self.add_rerun()
        return self._operand_noise[node]

    @torch.no_grad()
    def usual_and_rerun(self) -> list[tuple[np.ndarray, np.ndarray]]:
        in_float64 = self.reruns == _IN_FLOAT64

        def observe(node: Node, values: Values) -> None:
            if node in choices and (choice := next(choices[node], None)):
                self._repeat_choice(node, values, choice)
            if not in_float64:
                self._shake_results(node, values)

        try:
            usual = self.usual
            choices = {node: iter(calls) for node, calls in self._choices.items()}
            if in_float64:
                outputs = self.program.run_observed(self.inputs, observe, Mode.DOUBLE)
            else:
                outputs = self.program.run_observed([self._shaken(x) for x in self.inputs], observe)
        except TransplantError:  # some operators have no float64 kernel, and a shaken input may be invalid
            return []
        return list(zip(usual, map(to_numpy, outputs), strict=True))

    def _repeat_choice(self, node: Node, values: Values, choice: _Choice) -> None:
        """Puts the usual run's result back wherever this run chose otherwise."""
        pairs = zip(choice.operands, (values[ref] for ref in node.operands()), strict=True)
        errors = [measure.error(to_numpy(usual), to_numpy(moved)) for usual, moved in pairs]
        noise = max(filter(np.isfinite, errors), default=0.0)
        self._operand_noise[node] = max(self._operand_noise[node], noise)
        if node.bodies and not any(ref in self.adopted for ref in node.outputs):
            return  # the choices inside it have been repeated one by one
        for ref, usual in zip(node.outputs, choice.results, strict=True):
            own = values[ref]
            if own.shape != usual.shape:
                values[ref] = usual.to(own.dtype)
            else:
                limit = max(measure.TOLERANCE, _JUMP_FACTOR * noise)
                values[ref] = torch.where(jumps(usual, own, limit), usual.to(own.dtype), own)

    def _shake_results(self, node: Node, values: Values) -> None:
        if node.bodies or node.form.mapping.view or node.type in _CONSTANTS:
            return
        operands = [values[value] for value in leaves(node.arguments, GraphValue)]
        for value in node.outputs:
            result = values[value]
            values[value] = self._shaken(result, self._floor(node, operands, result))
            if self.includes_flips and result.dtype == torch.float32 and not self.program.has_weights(node):
                for operand in operands:  # a copied number is not rounded, so `x == x.max()` must still hold
                    if operand.dtype == result.dtype:
                        values[value] = torch.where(torch.isin(result, operand), result, values[value])

    def _floor(self, node: Node, operands: Tensors, result: torch.Tensor) -> float:
        """Returns the magnitude at which a layer rounds even its results near zero.

        Large terms may cancel inside a layer with weights, and kernels approximate functions such as `erf` to an
        absolute error. Plain arithmetic has no such floor.
        """
        if not result.numel() or not (result.is_floating_point() or result.is_complex()):
            return 0.0
        if self.program.has_weights(node):
            return float(magnitudes(to_numpy(result)).mean())
        is_function = len(node.form.mapping.tensor_parameters) == 1 and [x.shape for x in operands] == [result.shape]
        if not is_function or node.type.lower().replace("_", "") in _ACCURATE_NEAR_ZERO:
            return 0.0
        return min(1.0, max(float(magnitudes(to_numpy(x)).max()) for x in (result, *operands)))

    def _shaken(self, tensor: torch.Tensor, floor: float = 0.0) -> torch.Tensor:
        if tensor.dtype not in (torch.float32, torch.complex64):
            return tensor
        size = _FLIPPING_SHAKE if self.includes_flips else SHAKE
        return torch.as_tensor(np.array(shaken(to_numpy(tensor), next(self._seeds), floor, size)))


def jumps(before: torch.Tensor, after: torch.Tensor, limit: float = measure.TOLERANCE) -> torch.Tensor:
    """Returns a mask of the integers that differ, or the floats that differ by over `limit` of the largest one."""
    if not before.is_floating_point() or not before.numel():
        return before != after
    return (before - after).abs() > limit * before.nan_to_num(0, 0, 0).abs().max()


def rounded_to(dtype: torch.dtype) -> Observer:
    """Makes a run in float32 lose what one in a narrower type loses."""

    def observe(node: Node, values: Values) -> None:
        values.update(
            {ref: values[ref].to(dtype).float() for ref in node.outputs if values[ref].dtype == torch.float32}
        )

    return observe
