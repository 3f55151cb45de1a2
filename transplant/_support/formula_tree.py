"""The expression tree of a `Formula` layer, and the functions that make, rewrite and inspect it.

A formula is text in two places only: a mapping's template, and a layer's config. The code in between works on trees:
dynamic sizes (`registry/sizes.py`), the filling and fusion of formulas (`build/`), and the layer's own evaluation.
Trees are immutable and compare by structure, and Python's `match` statement can take them apart.

    tree = parse("t = exp(x); t / 2")
    tree.assignments                              # (("t", KernelCall("exp", (Var("x"),))),)
    tree.result                                   # Op("/", (Var("t"), Const(2)))
    text_of(substitute(tree.result, {"t": parse("a + b").result}))     # "(a + b) / 2"
"""

import ast
import functools
import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from transplant._support.types import KerasTensor


@dataclass(frozen=True, slots=True)
class Const:
    """A number, a string, a bool, None or `...`. As in Python's syntax, -2 is the negation of the constant 2."""

    value: object


@dataclass(frozen=True, slots=True)
class Var:
    """The name of an input, of an earlier assignment, or of a predefined value such as `pi`."""

    name: str


@dataclass(frozen=True, slots=True)
class Op:
    """An operator, a list, a tuple, a slice or an indexing. `symbol` is a key of `OPERATIONS`."""

    symbol: str
    operands: tuple["Term", ...]


@dataclass(frozen=True, slots=True)
class KernelCall:
    """A call of a function of `layers/kernels/`. A kernel and a variable can have the same name."""

    kernel: str
    arguments: tuple["Term", ...]
    keywords: tuple[tuple[str, "Term"], ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class TensorRef:
    """A tensor that has no name yet. It must be replaced by a `Var` before the tree is written as text.

    Two references are equal if they hold the same object.
    """

    tensor: KerasTensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorRef) and other.tensor is self.tensor

    def __hash__(self) -> int:
        return id(self.tensor)


Term: TypeAlias = Const | Var | Op | KernelCall | TensorRef

FORMULA_CONSTANTS = {"inf": math.inf, "nan": math.nan, "pi": math.pi}  # Every formula can read these variables.
# What each symbol of an `Op` computes.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "~": operator.invert,
    "negate": operator.neg,
    "index": operator.getitem,
    "slice": slice,
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
}
# The class of Python's syntax tree for each symbol that is written as an operator.
_SYNTAX: dict[str, type[ast.AST]] = {
    "+": ast.Add,
    "-": ast.Sub,
    "*": ast.Mult,
    "/": ast.Div,
    "//": ast.FloorDiv,
    "%": ast.Mod,
    "&": ast.BitAnd,
    "|": ast.BitOr,
    "<": ast.Lt,
    "<=": ast.LtE,
    ">": ast.Gt,
    ">=": ast.GtE,
    "~": ast.Invert,
    "negate": ast.USub,
}
_SYMBOLS = {syntax: symbol for symbol, syntax in _SYNTAX.items()}


@dataclass(frozen=True, slots=True)
class FormulaTree:
    """A whole formula.

    Attributes:
        assignments: The name and the value of each intermediate result, in order.
        result: The final expression. A list gives several outputs.
    """

    assignments: tuple[tuple[str, Term], ...]
    result: Term

    def to_text(self) -> str:
        """Returns the text that a `Formula` layer stores."""
        statements = [f"{name} = {text_of(value)}" for name, value in self.assignments]
        return "; ".join([*statements, text_of(self.result)])

    def terms(self) -> Iterator[Term]:
        """Yields every term of the assigned values and of the result."""
        for _, value in self.assignments:
            yield from walk(value)
        yield from walk(self.result)

    def calls(self, kernel: str) -> bool:
        """Returns whether the formula calls this kernel anywhere."""
        return any(isinstance(term, KernelCall) and term.kernel == kernel for term in self.terms())

    def variable_reads(self) -> list[str]:
        """Returns each variable's name, once for each time that it is read."""
        return [term.name for term in self.terms() if isinstance(term, Var)]

    def variables_read_by_value(self) -> set[str]:
        """Returns the variables whose numbers matter. `dim(x, 1)` and `dims(x)` read only the shape of `x`."""
        reads = self.variable_reads()
        for term in self.terms():
            match term:
                case KernelCall("dim" | "dims", (Var(name), *_)):
                    reads.remove(name)
        return set(reads)


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> FormulaTree:
    """Parses a formula's text. Statements after the first bare expression are never run, so they are dropped.

    Raises:
        ValueError: If the text is not a sequence of assignments and then an expression, or if it uses syntax that
            formulas lack. Whether its kernels and variables exist is not checked here.
    """
    try:
        statements = ast.parse(text).body
    except SyntaxError as problem:
        raise ValueError(f"A formula has Python's syntax ({problem.msg}). Received: {text!r}") from problem
    assignments = []
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(name)], value=value):
                assignments.append((name, _from_syntax(value)))
            case ast.Expr(value=result):
                return FormulaTree(tuple(assignments), _from_syntax(result))
            case _:
                break
    raise ValueError(f"A formula is some assignments and then one expression. Received: {text!r}")


def unsupported_term_error(text: str) -> ValueError:
    """Returns the error for a piece of a formula that this version cannot evaluate."""
    return ValueError(f"A formula cannot hold {text!r}. If a newer transplant wrote it, upgrade.")


def _from_syntax(node: ast.expr | None) -> Term:
    """Converts a node of Python's syntax tree. None is a part that a slice leaves out."""
    match node:
        case None:
            return Const(None)
        case ast.Constant(value):
            return Const(value)
        case ast.Name(name):
            return Var(name)
        case ast.List(items):
            return Op("list", tuple(map(_from_syntax, items)))
        case ast.Tuple(items):
            return Op("tuple", tuple(map(_from_syntax, items)))
        case ast.Slice(start, stop, step):
            return Op("slice", (_from_syntax(start), _from_syntax(stop), _from_syntax(step)))
        case ast.Subscript(indexed, index):
            return Op("index", (_from_syntax(indexed), _from_syntax(index)))
        case ast.UnaryOp(sign, operand) if type(sign) in _SYMBOLS:
            return Op(_SYMBOLS[type(sign)], (_from_syntax(operand),))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _SYMBOLS:
            return Op(_SYMBOLS[type(sign)], (_from_syntax(left), _from_syntax(right)))
        case ast.Call(ast.Name(kernel), arguments, keywords) if all(keyword.arg for keyword in keywords):
            named = tuple((str(keyword.arg), _from_syntax(keyword.value)) for keyword in keywords)
            return KernelCall(kernel, tuple(map(_from_syntax, arguments)), named)
    raise unsupported_term_error(ast.unparse(node))


def text_of(term: Term) -> str:
    """Writes a term in Python's syntax, with just the brackets that precedence needs."""
    return ast.unparse(_to_syntax(term))


def _to_syntax(term: Term) -> ast.expr:
    """Converts a term to a node of Python's syntax tree."""
    match term:
        case Const(value):
            return ast.Constant(value)  # type: ignore[arg-type]
        case Var(name):
            return ast.Name(name)
        case KernelCall(kernel, arguments, keywords):
            named = [ast.keyword(name, _to_syntax(value)) for name, value in keywords]
            return ast.Call(ast.Name(kernel), list(map(_to_syntax, arguments)), named)
        case Op("list", items):
            return ast.List(list(map(_to_syntax, items)))
        case Op("tuple", items):
            return ast.Tuple(list(map(_to_syntax, items)))
        case Op("slice", parts):
            start, stop, step = (None if part == Const(None) else _to_syntax(part) for part in parts)
            return ast.Slice(start, stop, step)
        case Op("index", (indexed, index)):
            return ast.Subscript(_to_syntax(indexed), _to_syntax(index))
        case Op(symbol, operands):
            sign = _SYNTAX[symbol]()
            if isinstance(sign, ast.unaryop):
                return ast.UnaryOp(sign, _to_syntax(operands[0]))
            left, right = map(_to_syntax, operands)
            if isinstance(sign, ast.cmpop):
                return ast.Compare(left, [sign], [right])
            assert isinstance(sign, ast.operator)
            return ast.BinOp(left, sign, right)
    raise TypeError("A tensor must get a name before its formula is written as text.")


def literal(value: object) -> Term:
    """Returns the tree of a Python constant, or of a list of them, as the parser would make it.

    So -2 is a negation of 2, and infinity is the variable `inf`, which every formula knows.
    """
    is_positive_number = (type(value) is int or type(value) is float) and 0 < value < math.inf
    if is_positive_number or value is None or type(value) in (bool, str):
        return Const(value)
    return parse(repr(value)).result


def constant_value(term: Term) -> object:
    """Undoes `literal` for a finite real number, a string, a bool, None, or a list of these.

    Raises:
        ValueError: If the term is anything else.
    """
    match term:
        case Const(value):
            return value
        case Op("negate", (Const(int() | float() as number),)):
            return -number
        case Op("list", items):
            return [constant_value(item) for item in items]
    raise ValueError("The term is computed when the model runs.")


def call_with_constants(tree: FormulaTree) -> tuple[str, list[object]] | None:
    """Matches a formula that is one call, on a variable and then on constants by position.

    Returns:
        The kernel's name and the constants, or None for any other formula. For example,
        `slice_axis(x, 1, None, -2)` gives `("slice_axis", [1, None, -2])`.
    """
    match tree:
        case FormulaTree((), KernelCall(kernel, (Var(), *others), ())):
            try:
                return kernel, [constant_value(argument) for argument in others]
            except ValueError:
                return None
    return None


def kernel_call(kernel: str, *arguments: Term) -> KernelCall:
    return KernelCall(kernel, arguments)


def list_of(items: Iterable[Term]) -> Op:
    return Op("list", tuple(items))


def walk(term: Term) -> Iterator[Term]:
    """Yields the term and all terms inside it: each before its operands, and those from left to right."""
    pending = [term]
    while pending:
        term = pending.pop()
        yield term
        if isinstance(term, Op):
            pending += reversed(term.operands)
        elif isinstance(term, KernelCall):
            pending += [value for _, value in reversed(term.keywords)]
            pending += reversed(term.arguments)


def rewrite(term: Term, rule: Callable[[Term], Term]) -> Term:
    """Returns a copy in which `rule` has replaced each term, from the leaves up and from left to right.

    The rule returns its argument to keep it. It is not applied to its own results.
    """
    if isinstance(term, Op):
        term = Op(term.symbol, tuple([rewrite(operand, rule) for operand in term.operands]))
    elif isinstance(term, KernelCall):
        arguments = tuple([rewrite(argument, rule) for argument in term.arguments])
        keywords = tuple([(name, rewrite(value, rule)) for name, value in term.keywords])
        term = KernelCall(term.kernel, arguments, keywords)
    return rule(term)


def substitute(term: Term, replacements: Mapping[str, Term]) -> Term:
    """Returns a copy in which the named variables are replaced, all at once."""
    return rewrite(term, lambda part: replacements.get(part.name, part) if isinstance(part, Var) else part)


def unused_identifier(stem: str, taken: Container[str], separator: str = "") -> str:
    """Return `stem` if it is not taken, and otherwise `stem` with the lowest free number from 2 on: `x2`, `x3`, ..."""
    numbered = (f"{stem}{separator}{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered) if name not in taken)
