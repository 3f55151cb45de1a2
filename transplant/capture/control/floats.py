"""Chooses the dtype in which a branch, a loop or the model's state carries a Python float.

A float that comes from a tensor's values is *measured*. It is only as exact as that tensor, so float32 holds it. Any
other float is exact in Python's double precision, and its last bit may decide a condition:

    t = 0.0
    while t < 1.0:          # Python runs 11 iterations, since ten steps give 0.9999999999999999.
        t += 0.1            # In float32, ten steps give 1.0000001, and the loop would run 10.

Such floats are first carried in float32, which every runtime has. If one is rounded on the way and one decides
something, `NeedsExactFloats` has the model traced again with all of them in float64.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import sympy
import torch

from transplant._support.torch_private import is_data_dependent
from transplant.capture.control.symbolic.numbers import dtype_of, expression_of
from transplant.capture.state.lifted import StateLeaf
from transplant.errors import UnsupportedError


class NeedsExactFloats(UnsupportedError):
    """Asks for another attempt in float64. `state` names the floats of the model's state that are not measured."""

    def __init__(self, state: frozenset[str]) -> None:
        super().__init__("A condition reads a Python float that float32 would round.")
        self.state = state


@dataclass
class CarriedFloats:
    """Tracks the Python floats that pass through a tensor in one trace.

    Attributes:
        in_float64: Whether this attempt carries the unmeasured floats in float64.
        unmeasured: The symbols of the carried floats that no tensor's values reach. They are listed here because to
            PyTorch each carried float looks data-dependent.
        is_any_rounded: Whether float32 may round one of them.
        is_any_decisive: Whether one of them is compared, or is rounded to an integer.
    """

    in_float64: bool
    unmeasured: set[sympy.Symbol] = field(default_factory=set)
    is_any_rounded: bool = False
    is_any_decisive: bool = False

    def are_unmeasured(self, *numbers: object) -> bool:
        """Return whether these numbers depend on no float that was read from a tensor."""
        symbols = {symbol for number in numbers for symbol in expression_of(number).free_symbols}
        return all(
            symbol.is_integer or symbol in self.unmeasured or not is_data_dependent(symbol) for symbol in symbols
        )

    def dtype_for(self, *values: object) -> torch.dtype:
        """Return the dtype in which to carry these tensors, or these numbers, through a branch or a loop."""
        dtype = dtype_of(*values)
        is_python_float = dtype == torch.float32 and not isinstance(values[0], torch.Tensor)
        if is_python_float and self.in_float64 and self.are_unmeasured(*values):
            return torch.float64
        return dtype

    def dtype_for_choice(self, *values: object) -> torch.dtype:
        """Return the dtype in which a branch, `max` or `min` chooses one of these tensors or numbers.

        This is `dtype_for`, except that one exact float among measured ones also keeps its bits, as the 0.3 in
        `min(0.3, x.item())` must if it wins.
        """
        dtype = self.dtype_for(*values)
        if dtype != torch.float32 or isinstance(values[0], torch.Tensor) or not self.in_float64:
            return dtype
        would_round = any(self.are_unmeasured(number) and not fits_float32(number) for number in values)
        return torch.float64 if would_round else dtype

    def note_carried(self, result: torch.SymFloat, *sources: object) -> None:
        """Record that a branch, a loop, `max` or `min` gives the float `result`, from one of the `sources`."""
        if self.are_unmeasured(*sources):
            self.unmeasured.add(result.node.expr)
            self.is_any_rounded |= not all(map(fits_float32, sources))

    def note_decision(self, expression: sympy.Basic) -> None:
        """Record that the model compares or rounds a float, so that its last bit can matter."""
        self.is_any_decisive |= not self.unmeasured.isdisjoint(expression.free_symbols)

    @property
    def need_float64(self) -> bool:
        """Whether the model must be traced again with the unmeasured floats in float64."""
        return self.is_any_rounded and self.is_any_decisive and not self.in_float64


class StateFloats:
    """Follows the Python floats in a model's state, such as `self.time += 0.1`, from the start of a call to its end."""

    def __init__(self, floats: CarriedFloats) -> None:
        self._floats = floats
        self._next_values: dict[str, list[object]] = defaultdict(list)  # By name, with one value for each path.

    def note_numbers(self, numbers: dict[StateLeaf, object], is_next: bool) -> None:
        """Record the state's numbers as a call receives them, or with `is_next` as it leaves them for the next call.

        A float is *unmeasured* if no tensor's values reach it, as for `self.time += 0.1`. `finish` reads that off the
        values that a call leaves, so the first attempt cannot know it yet, and takes each received float for one. In
        the attempt in float64, exactly the unmeasured ones have that dtype.
        """
        for leaf, number in numbers.items():
            if leaf.dtype.is_floating_point and is_next:
                self._next_values[leaf.name].append(number)
            elif isinstance(number, torch.SymFloat) and (leaf.dtype == torch.float64 or not self._floats.in_float64):
                self._floats.unmeasured.add(number.node.expr)

    def finish(self) -> frozenset[str]:
        """Return the names of the state's unmeasured floats, and record whether float32 may round one of them."""
        names = [name for name, values in self._next_values.items() if self._floats.are_unmeasured(*values)]
        for name in names:
            self._floats.is_any_rounded |= not all(map(fits_float32, self._next_values[name]))
        return frozenset(names)


def fits_float32(number: object) -> bool:
    """Return whether a number is a short binary fraction such as 0.25, or a carried number plus such a fraction."""
    offset, rest = expression_of(number).as_coeff_Add()
    return (rest.is_zero or rest.is_Symbol) and (not offset.is_finite or is_short_fraction(offset))


def is_short_fraction(constant: sympy.Expr) -> bool:
    """Return whether a constant is a multiple of 1/1024."""
    return float(constant * 1024) % 1 == 0
