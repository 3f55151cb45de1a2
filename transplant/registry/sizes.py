"""Numbers that are known only when the model runs: dynamic axes, and arithmetic on them."""

import math
import operator
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeAlias, cast

from transplant._support.types import KerasTensor
from transplant.errors import UnsupportedError

# Stands for the precision of a fractional size, which its use decides: Python rounds in double precision.
FLOAT = "<float>"


@dataclass(frozen=True)
class Size:
    """A piece of a `Formula`. It mixes with Python numbers, and cannot be branched on."""

    text: str
    tensors: dict[str, Any] = field(default_factory=dict, compare=False)  # by their names in the text
    is_float: bool = False
    made_of: tuple[str, Any, Any] | None = field(default=None, compare=False)  # the last operator and its operands
    is_measured: bool = False  # it comes from a tensor's floats, and not from lengths alone
    is_length: bool = field(default=False, compare=False)  # so it is not negative
    is_double: bool = False  # it comes from a float64 tensor, so it is compared in double precision

    @staticmethod
    def of(tensor: KerasTensor, template: str, is_float: bool = False) -> "Size":
        name = f"_tensor{id(tensor)}"
        return Size(template.format(name), {name: tensor}, is_float, is_measured=is_float)

    def __add__(self, other: "Number") -> "Size":
        return self if other == 0 else _operate(self, "+", other)

    def __mul__(self, other: "Number") -> "Size":
        return self if type(other) is int and other == 1 else _operate(self, "*", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Number") -> "Size":
        return self if other == 0 else _operate(self, "-", other)

    def __rsub__(self, other: "Number") -> "Size":
        return _operate(other, "-", self)

    def __floordiv__(self, other: "Number") -> "Size":
        return self if other == 1 and not self.is_float else _operate(self, "//", other)

    def __rfloordiv__(self, other: "Number") -> "Size":
        return _operate(other, "//", self)

    def __mod__(self, other: "Number") -> "Size":
        return _operate(self, "%", other)

    def __rmod__(self, other: "Number") -> "Size":
        return _operate(other, "%", self)

    def __truediv__(self, other: "Number") -> "Size":
        return _operate(self, "/", other)

    def __rtruediv__(self, other: "Number") -> "Size":
        return _operate(other, "/", self)

    def __pow__(self, other: "Number") -> "Number":
        if type(other) is int and 0 <= other <= 8:
            return math.prod([self] * other)
        return _combine("power({}, {})", [self, other], is_float=True)

    def __rpow__(self, other: "Number") -> "Size":
        return _combine("power({}, {})", [other, self], is_float=not (type(other) is int and self.is_length))

    def __neg__(self) -> "Size":
        return _operate(0, "-", self)

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError("This needs a fixed size where the model has a dynamic one. Give that axis a number.")

    __bool__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def as_dtype(self, dtype: str) -> "Size":
        precision = "float64" if dtype == "float64" or self.is_double else "float32"
        text = f"cast({self.text.replace(FLOAT, precision)}, {dtype!r})"
        return Size(text, self.tensors, dtype.startswith(("float", "bfloat")))


Number: TypeAlias = int | float | Size


def _is_float(number: Number) -> bool:
    return number.is_float if isinstance(number, Size) else isinstance(number, float)


def _combine(
    template: str, operands: list[Number], is_float: bool = False, made_of: tuple[str, Number, Number] | None = None
) -> Size:
    is_float = is_float or any(map(_is_float, operands))
    texts, tensors = [], {}
    for operand in operands:
        if isinstance(operand, Size):
            tensors.update(operand.tensors)
            texts.append(f"cast({operand.text}, {FLOAT!r})" if is_float and not operand.is_float else operand.text)
        else:
            texts.append(f"({float(operand) if is_float else operand})")
    is_measured = any(isinstance(operand, Size) and operand.is_measured for operand in operands)
    is_double = any(isinstance(operand, Size) and operand.is_double for operand in operands)
    return Size(template.format(*texts), tensors, is_float, made_of, is_measured, is_double=is_double)


def _operate(left: Number, sign: str, right: Number) -> Size:
    if not all(isinstance(side, Size | int | float) for side in (left, right)):
        return cast(Size, NotImplemented)
    return _combine(f"({{}} {sign} {{}})", [left, right], sign == "/", (sign, left, right))


def _rounding(name: str, on_number: Callable[[float], int]) -> Callable[[Number], Number]:
    def rounded(number: Number) -> Number:
        if not isinstance(number, Size):
            return on_number(number)
        if not number.is_float:
            return number
        # The usual cases stay in integers, because TFLite has no double precision.
        match name, number.made_of:
            case "floor" | "trunc", ("*", Size(is_float=False) as length, float(factor)) if factor > 0:
                if name == "floor" or length.is_length:
                    return _combine(f"scaled_length({{}}, {factor})", [length])
                above, below = (_combine(f"scaled_length({{}}, {factor})", [largest(n, 0)]) for n in (length, -length))
                return above - below
            case "floor" | "ceil", ("/", top, bottom) if not _is_float(top) and not _is_float(bottom):
                return cast(Number, top // bottom if name == "floor" else -(-top // bottom))
            case "trunc", ("/", top, bottom) if not _is_float(top) and not _is_float(bottom):
                return _combine("truncate_divide({}, {})", [top, bottom])
        return Size(f"cast({name}({number.text.replace(FLOAT, 'float64')}), 'int32')", number.tensors)

    return rounded


def smallest(*numbers: Number) -> Number:
    result = _extreme("minimum", min, numbers)
    return replace(result, is_length=all(map(is_length, numbers))) if isinstance(result, Size) else result


def is_length(number: Number) -> bool:
    return number.is_length if isinstance(number, Size) else number >= 0


def largest(*numbers: Number) -> Number:
    return _extreme("maximum", max, numbers)


def _extreme(kernel: str, on_numbers: Callable[..., Number], numbers: tuple[Number, ...]) -> Number:
    result = numbers[0]
    for number in numbers[1:]:
        dynamic = isinstance(result, Size) or isinstance(number, Size)
        pair = sorted([result, number], key=is_static)  # TensorFlow takes the dtype from the first operand.
        result = _combine(kernel + "({}, {})", pair) if dynamic else on_numbers(result, number)
    return result


_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def compared(sign: str, left: Number, right: Number) -> Number:
    """A truth. A dynamic one is the whole number 0 or 1."""
    if is_static(left, right):
        return _COMPARISONS[sign](left, right)
    if sign in (">", ">="):
        return compared(sign.replace(">", "<"), right, left)
    both = _combine("{}{}", [left, right])
    if both.is_float and sign in ("==", "!="):
        is_equal = smallest(compared("<=", left, right), compared("<=", right, left))
        return is_equal if sign == "==" else 1 - is_equal
    if both.is_float and (both.is_double or not both.is_measured):  # in double precision, as Python compares
        if sign == "<=" and not both.is_measured:  # neither is NaN
            return 1 - compared("<", right, left)
        template = f"where({{}} {sign} {{}}, cast(1, 'float64'), cast(0, 'float64'))"
        return Size(f"cast({_combine(template, [left, right]).text.replace(FLOAT, 'float64')}, 'int32')", both.tensors)
    if both.is_float:
        left, right = _in_float32(left, upwards=sign == "<="), _in_float32(right, upwards=sign == "<")
    test = _combine({"==": "equal({}, {})", "!=": "not_equal({}, {})"}.get(sign, f"{{}} {sign} {{}}"), [left, right])
    return Size(f"cast({test.text.replace(FLOAT, 'float32')}, 'int32')", test.tensors)


def _in_float32(bound: Number, upwards: bool) -> Number:
    """The float32 next to a constant, with which every other float32 compares as with the constant itself."""
    if isinstance(bound, Size) or not 1e-37 < abs(bound) < 1e38:
        return bound
    (bits,) = struct.unpack("i", struct.pack("f", bound))
    neighbours = struct.unpack("3f", struct.pack("3i", bits - 1, bits, bits + 1))
    return float(min(x for x in neighbours if x >= bound) if upwards else max(x for x in neighbours if x <= bound))


def _log2(number: Number) -> Number:
    return _combine("exact_log2({})", [number], is_float=True) if isinstance(number, Size) else math.log2(number)


def is_static(*things: object) -> bool:
    """Whether these numbers, or lists of them, hold no dynamic size."""
    return all(
        is_static(*thing) if isinstance(thing, list | tuple) else not isinstance(thing, Size) for thing in things
    )


def factors(*lengths: Any) -> tuple[int, list[str]]:
    """A product in a form that can be compared: its fixed part, and its dynamic factors in order."""
    fixed, dynamic = 1, list[str]()
    for length in lengths:
        if not isinstance(length, Size):
            fixed *= length
        elif length.made_of and length.made_of[0] == "*":
            inner_fixed, inner_dynamic = factors(*length.made_of[1:])
            fixed, dynamic = fixed * inner_fixed, dynamic + inner_dynamic
        else:
            dynamic.append(length.text)
    return fixed, sorted(dynamic)


# What a size expression in a spec may call. Each works on numbers and on dynamic sizes.
SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int": _rounding("trunc", math.trunc),
    "floor": _rounding("floor", math.floor),
    "ceil": _rounding("ceil", math.ceil),
    "round": _rounding("round", round),
    "min": smallest,
    "max": largest,
    "abs": lambda number: largest(number, -number),
    "sqrt": lambda number: operator.pow(number, 0.5),
    "log2": _log2,
}
