"""The inputs' dynamic axes during a trace, and the conditions that their declared bounds decide."""

from collections.abc import Mapping, Sequence

import sympy
import torch

from transplant.capture.control.symbolic.enumeration import simplified
from transplant.capture.control.symbolic.path_conditions import UNBOUNDED, Facts, Span, reasoning_about, symbols_of
from transplant.spec.model import Input, axis_bounds

_ANY_SIZE: Span = (sympy.Integer(1), sympy.oo)


class TracedAxes:
    """Unlike torch.export, which takes every dynamic size to be at least 2, this counts a size of 1 as possible.

    Attributes:
        needed: The axes whose bounds have decided a condition. Every file must enforce those bounds.
    """

    def __init__(self, inputs: dict[str, Input], tensors: Sequence[torch.Tensor]) -> None:
        self.lengths: dict[str, torch.SymInt] = {}
        for described, tensor in zip(inputs.values(), tensors, strict=True):
            for axis, length in zip(described.shape, tensor.shape, strict=True):
                if isinstance(length, torch.SymInt):
                    torch._check(self.lengths.setdefault(str(axis), length) == length)
        bounds = axis_bounds(inputs)
        self.names = {length.node.expr: axis for axis, length in self.lengths.items()}
        self.example = {length.node.expr: sympy.Integer(length.node.hint) for length in self.lengths.values()}
        self.spans: dict[sympy.Symbol, Span] = {
            symbol: (bounds[axis].min, bounds[axis].max or sympy.oo) for symbol, axis in self.names.items()
        }
        self.multiples = tuple(
            sympy.Eq(sympy.Mod(symbol, bounds[axis].multiple_of), 0)
            for symbol, axis in self.names.items()
            if bounds[axis].multiple_of > 1
        )
        self._bounded = {symbol for symbol, axis in self.names.items() if str(bounds[axis])}
        self.needed: set[str] = set()

    def without_bounds(self, spans: Mapping[sympy.Symbol, Span]) -> Mapping[sympy.Symbol, Span]:
        return {**spans, **dict.fromkeys(self._bounded, _ANY_SIZE)} if self._bounded else spans

    def decide(self, condition: sympy.Basic, facts: Facts, spans: Mapping[sympy.Symbol, Span]) -> bool | None:
        """The condition's value, if it is the same for all inputs that are allowed and that take this path."""
        answer = _decided(condition, facts, self.without_bounds(spans))
        if answer is None and (bounded := self._bounded & symbols_of(condition)):
            answer = _decided(condition, facts + self.multiples, spans)
            if answer is not None:
                self.needed.update(self.names[symbol] for symbol in bounded)
        return answer

    def named(self, condition: sympy.Basic) -> sympy.Basic | None:
        """The condition as it holds for the example, in the axes' names. None if it also reads a tensor's values."""
        if not symbols_of(condition) <= self.names.keys():
            return None
        holding = condition if condition.xreplace(self.example) is sympy.true else sympy.Not(condition)
        return holding.xreplace({symbol: axis_symbol(axis) for symbol, axis in self.names.items()})


def axis_symbol(axis: str) -> sympy.Symbol:
    return sympy.Symbol(axis, integer=True, positive=True)


def _decided(condition: sympy.Basic, facts: Facts, spans: Mapping[sympy.Symbol, Span]) -> bool | None:
    answer = reasoning_about(condition, facts, spans).truth(condition)
    if answer is None and all(spans.get(symbol, UNBOUNDED) != UNBOUNDED for symbol in symbols_of(condition)):
        return {sympy.true: True, sympy.false: False}.get(simplified(condition, facts, spans))
    return answer
