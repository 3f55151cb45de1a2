"""Says export's symbolic sizes in terms of the tensors nearest to hand."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import sympy

from transplant.errors import UnsupportedError
from transplant.ir import Expression, GraphValue, sizes

_OPERATIONS = {
    "Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%",
    "IntTrueDiv": "/", "FloatTrueDiv": "/", "Pow": "**", "FloatPow": "**", "PowByNatural": "**",
    "Max": "max", "Min": "min", "Abs": "abs", "TruncToInt": "int", "TruncToFloat": "int", "RoundToInt": "round",
    "FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil", "OpaqueUnaryFn_sqrt": "sqrt",
    "OpaqueUnaryFn_log2": "log2", "Equality": "==", "Unequality": "!=", "StrictLessThan": "<", "LessThan": "<=",
    "StrictGreaterThan": ">", "GreaterThan": ">=", "And": "and", "Or": "or",
}  # fmt: skip


class SizeNames:
    def __init__(self) -> None:
        self.named: dict[sympy.Expr, sympy.Expr] = {}
        self.seen: dict[sympy.Expr, tuple[GraphValue, int]] = {}
        self.items: dict[sympy.Basic, GraphValue] = {}
        self.symbol_of = functools.cache(sizes.symbol_of)

    @contextlib.contextmanager
    def within(self) -> Iterator[None]:
        """What a body shows is not there outside it."""
        outer = dict(self.named), dict(self.seen), dict(self.items)
        yield
        self.named, self.seen, self.items = outer

    def see(self, value: GraphValue) -> None:
        self.seen |= {
            length: (value, axis) for axis, length in enumerate(value.shape) if isinstance(length, sympy.Basic)
        }

    def see_item(self, number: sympy.Basic, value: GraphValue) -> None:
        """A bool comes as the equation `symbol == 1`."""
        self.items[number] = value
        symbol = number.lhs if number.is_Relational else number
        self.named[symbol] = sizes.apply("item", self.symbol_of(value))

    def scalar_of(self, number: object, wanted: GraphValue) -> GraphValue | None:
        """The tensor that a whole number or a bool was taken from, where it is just like the wanted one."""
        value = self.items.get(number)
        return value if value and not value.shape and value.dtype == wanted.dtype in ("bool", "int64") else None

    def expression(self, size: sympy.Expr, own: GraphValue | None) -> Expression:
        """Prefers the sizes of the layer's own input: they keep a block closed and let a reshape keep its layout."""
        return sizes.expression(self._local(size, own or GraphValue()))

    def _length(self, value: GraphValue, axis: int) -> sympy.Expr:
        return sizes.apply("size", self.symbol_of(value), axis)

    def _local(self, size: sympy.Expr, own: GraphValue) -> sympy.Expr:
        if size.is_Integer or size.is_Float or size.is_Rational:
            return size if size.is_Integer else sympy.Float(float(size))
        dynamic = [axis for axis, length in enumerate(own.shape) if isinstance(length, sympy.Basic)]
        for count in range(1, min(len(dynamic), 4) + 1) if isinstance(size, sympy.Expr) else ():
            for axes in itertools.combinations(dynamic, count):
                if (ratio := size / math.prod(own.shape[axis] for axis in axes)).is_Rational and ratio > 0:
                    return _scaled(math.prod(self._length(own, axis) for axis in axes), ratio)
        if size in self.named or size in self.seen:
            return self.named[size] if size in self.named else self._length(*self.seen[size])
        kind = type(size).__name__
        if kind in ("ToFloat", "Identity"):
            return self._local(size.args[0], own)
        if kind == "Not":
            return sizes.apply("==", self._local(size.args[0], own), 0)
        if kind == "Piecewise" and len(size.args) == 2:
            (one, test), (other, _) = size.args
            one, other, test = (self._local(part, own) for part in (one, other, test))
            return sizes.apply("+", sizes.apply("*", test, one), sizes.apply("*", 1 - test, other))
        if kind == "PowByNatural" and not size.args[1].is_number:
            return sizes.apply("int", sizes.apply("**", *(self._local(part, own) for part in size.args)))
        if name := _OPERATIONS.get(kind):
            parts = [self._local(part, own) for part in size.args]
            return (
                functools.reduce(functools.partial(sizes.apply, name), parts)
                if name in sizes.SIGNS
                else sizes.apply(name, *parts)
            )
        for length, place in self.seen.items():
            if size.is_Symbol and (ratio := size / length).is_Rational:
                return _scaled(self._length(*place), ratio)
        raise UnsupportedError(f"it takes the size {size}, which a spec cannot express")


def _scaled(size: sympy.Expr, ratio: sympy.Rational) -> sympy.Expr:
    return size * ratio.p if ratio.q == 1 else sizes.apply("//", size * ratio.p, ratio.q)


def by_axis_names(axes: Mapping[sympy.Expr, str]) -> Callable[[sympy.Expr], sympy.Expr]:
    """Says a length in the names of the inputs' axes."""
    names = {symbol: sympy.Symbol(axis, integer=True) for symbol, axis in axes.items()}
    return functools.cache(lambda length: length if isinstance(length, int) else length.xreplace(names))
