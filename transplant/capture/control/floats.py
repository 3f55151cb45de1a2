"""Chooses the dtype in which a branch, a loop or the state carries a Python float.

A float that comes from a tensor's values is *measured*. It is only as exact as that tensor, so float32 holds it. Any
other float, such as `t` in `while t < end: t += 0.1`, is exact in Python's double precision, and its last bit may
decide a condition. Such floats are first carried in float32, which every runtime has. If one is rounded on the way and
one decides something, the model is traced again with all of them in float64.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import sympy
import torch

from transplant._support.torch_private import is_from_values
from transplant.capture.control.symbolic.guards import expression_of
from transplant.capture.control.symbolic.numbers import dtype_of
from transplant.capture.state.lifted import StateLeaf
from transplant.errors import UnsupportedError


class NeedsExactFloats(UnsupportedError):
    """`state` names the floats of the model's state that are not measured."""

    def __init__(self, state: frozenset[str]) -> None:
        super().__init__("A condition reads a Python float that float32 would round.")
        self.state = state


@dataclass
class CarriedFloats:
    in_float64: bool
    unmeasured: set[sympy.Symbol] = field(default_factory=set)  # the carried floats that no tensor's values reach
    is_one_rounded: bool = False
    is_one_decisive: bool = False

    def are_unmeasured(self, *numbers: object) -> bool:
        symbols = {symbol for number in numbers for symbol in expression_of(number).free_symbols}
        return all(symbol.is_integer or symbol in self.unmeasured or not is_from_values(symbol) for symbol in symbols)

    def dtype_for(self, *things: object) -> torch.dtype:
        """The dtype that carries these tensors, or these numbers."""
        dtype = dtype_of(*things)
        is_float = dtype == torch.float32 and not isinstance(things[0], torch.Tensor)
        return torch.float64 if is_float and self.in_float64 and self.are_unmeasured(*things) else dtype

    def note_carried(self, result: torch.SymFloat, *sources: object) -> None:
        """`result` is what a branch or a loop gives, from one of the `sources`."""
        if self.are_unmeasured(*sources):
            self.unmeasured.add(result.node.expr)
            self.is_one_rounded |= not all(map(fits_float32, sources))

    def note_decision(self, expression: sympy.Basic) -> None:
        self.is_one_decisive |= not self.unmeasured.isdisjoint(expression.free_symbols)

    @property
    def need_float64(self) -> bool:
        return self.is_one_rounded and self.is_one_decisive and not self.in_float64


class StateFloats:
    """Follows the Python floats in a model's state from the start of a call to its end."""

    def __init__(self, floats: CarriedFloats) -> None:
        self.floats = floats
        self.next_values: dict[str, list[object]] = defaultdict(list)

    def see(self, numbers: dict[StateLeaf, object], is_next: bool) -> None:
        for leaf, number in numbers.items():
            if leaf.dtype.is_floating_point and is_next:
                self.next_values[leaf.name].append(number)
            elif isinstance(number, torch.SymFloat) and (leaf.dtype == torch.float64 or not self.floats.in_float64):
                self.floats.unmeasured.add(number.node.expr)

    def finish(self) -> frozenset[str]:
        """The names of the floats that no tensor's values reach."""
        unmeasured = {name: own for name, own in self.next_values.items() if self.floats.are_unmeasured(*own)}
        self.floats.is_one_rounded |= not all(fits_float32(number) for own in unmeasured.values() for number in own)
        return frozenset(unmeasured)


def fits_float32(number: object) -> bool:
    """Whether it is a short binary fraction, such as 0.25, or a carried number plus one."""
    offset, rest = expression_of(number).as_coeff_Add()
    return (rest.is_zero or rest.is_Symbol) and (not offset.is_finite or float(offset * 1024) % 1 == 0)
