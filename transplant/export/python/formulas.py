"""Turns Formula layers into small classes of real Python. Formulas that differ only in their numbers share a class.

    Formula("x * 3", name="a.scale"), Formula("x * 5", name="b.scale")

become `Scale(number=3)` and `Scale(number=5)`, whose `call` returns `x * self.number`.
"""

import ast
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import keras

from transplant.export.python.library import REGISTER, Library
from transplant.export.python.text import NameAllocator, call_lines, literal, statement_lines
from transplant.layers.formula import FORMULA_CONSTANTS
from transplant.layers.kernels.table import KERNELS


class _FormulaInstance(NamedTuple):
    """A Formula layer, with the source of each number (or list of numbers) in its expression, in order."""

    layer: keras.Layer
    numbers: list[str]


def _is_numeric_literal(node: ast.AST) -> bool:
    """Returns whether the node is a number, a negated number, or a list of such literals."""
    match node:
        case ast.Constant(value=int() | float()):
            return True
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
            return True
        case ast.List(elts=items):
            return all(map(_is_numeric_literal, items))
    return False


class _NumberReplacer(ast.NodeTransformer):
    """Replaces each numeric literal by `replace(literal, hint)`.

    The hint is the name of the kernel's parameter that receives the literal, or else "number".
    """

    def __init__(self, replace: Callable[[ast.AST, str], ast.AST]) -> None:
        self.replace = replace
        self.hints: dict[ast.AST, str] = {}

    def visit(self, node: ast.AST) -> ast.AST:
        if _is_numeric_literal(node):
            return self.replace(node, self.hints.get(node, "number"))
        if isinstance(node, ast.Call) and _callee(node) in KERNELS:
            self.hints.update(zip(node.args, inspect.signature(KERNELS[_callee(node)]).parameters, strict=False))
            self.hints.update({keyword.value: str(keyword.arg) for keyword in node.keywords})
        return self.generic_visit(node)


def _callee(node: ast.Call) -> str:
    return ast.unparse(node.func)


class _KernelInliner(ast.NodeTransformer):
    """Replaces a kernel's call by plain TensorFlow or Keras where that does the same, so the kernel needs no copy.

    For example, `dim(x, 1)` becomes `keras.ops.shape(x)[1]`, and `select_axis(x, 1, i)` becomes `x[:, i]`.
    """

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match _callee(node), node.args:
            case "dim", [x, axis]:
                return ast.Subscript(ast.Call(ast.Name("keras.ops.shape"), [x], []), axis)
            case "select_axis", [x, ast.Constant(int(axis)), index]:
                return ast.Subscript(x, ast.Tuple([*[ast.Slice()] * axis, index]) if axis else index)
            case "arange", _:
                node.func = ast.Name("tf.range")
            case "reshape", [_, ast.List([_, *_] as shape)] if sum(not _is_numeric_literal(size) for size in shape) < 2:
                node.func = ast.Name("tf.reshape")
            case "cast", [ast.Name() | ast.Call(), ast.Constant("bool" | "int32" | "int64" | "float32")]:
                node.func = ast.Name("tf.cast")
        return node


def _parse(layer: keras.Layer) -> ast.Module:
    """Returns a new syntax tree of the layer's formula: any number of assignments, and then the result."""
    tree = _KernelInliner().visit(ast.parse(layer.expression))
    result_index = [type(statement) for statement in tree.body].index(ast.Expr)
    del tree.body[result_index + 1 :]  # A Formula returns its first bare expression, and never reaches these.
    return cast(ast.Module, tree)


def _extract_numbers(layer: keras.Layer) -> tuple[str, list[str]]:
    """Returns the formula's arguments and text with `?` for each numeric literal, and the source of those literals."""
    numbers = []

    def blank(node: ast.AST, hint: str) -> ast.AST:
        numbers.append(literal(ast.literal_eval(ast.unparse(node))))
        return ast.Name("?")

    skeleton = ast.unparse(_NumberReplacer(blank).visit(_parse(layer)))
    return f"{layer.arguments} {skeleton}", numbers


class FormulaClasses:
    """The classes for all Formula layers of a model. Making it adds the kernels that they call to the library.

    Attributes:
        classes: The source of each class.
        constructors: For the `id` of each layer, the name of its class and the source of its keyword arguments.
        names: The top-level names that are taken, including these classes'.
    """

    def __init__(self, layers: Sequence[keras.Layer], library: Library) -> None:
        self.classes: list[str] = []
        self.constructors: dict[int, tuple[str, dict[str, str]]] = {}
        groups: dict[str, list[_FormulaInstance]] = defaultdict(list)
        for layer in layers:
            skeleton, numbers = _extract_numbers(layer)
            groups[skeleton].append(_FormulaInstance(layer, numbers))

        nodes = [node for group in groups.values() for node in ast.walk(_parse(group[0].layer))]
        callees = dict.fromkeys(_callee(node) for node in nodes if isinstance(node, ast.Call))
        self._callee_sources = {name: library.kernel(name) if name in KERNELS else name for name in callees}
        if any(name.startswith("tf.") for name in callees):
            library.add_import("", ast.alias("tensorflow", "tf"))
        if any(isinstance(node, ast.Name) and node.id in FORMULA_CONSTANTS for node in nodes):
            library.add_import("", ast.alias("math"))

        self.names = NameAllocator([*library.names, "PACKAGE"])
        for group in groups.values():
            self._add_class(group)

    def _add_class(self, group: list[_FormulaInstance]) -> None:
        """Writes one class for formulas that differ only in numbers. Each number that differs becomes an attribute."""
        # A column holds one literal's source in each layer. Equal columns share an attribute.
        columns = zip(*(instance.numbers for instance in group), strict=True)
        attributes: dict[tuple[str, ...], str] = {}
        attribute_names = NameAllocator([*dir(keras.layers.Layer), "self", "kwargs"])

        def read_attribute_if_varying(node: ast.AST, hint: str) -> ast.AST:
            column = next(columns)
            if len(set(column)) == 1:
                return node
            if column not in attributes:
                attributes[column] = attribute_names.take(hint if len(hint) > 1 else "number")
            return ast.Attribute(ast.Name("self"), attributes[column])

        first = group[0].layer
        tree = _parse(first)
        _NumberReplacer(read_attribute_if_varying).visit(tree)
        name = self.names.take(_class_name([instance.layer.name for instance in group], self.names), separator="")
        lines = [REGISTER, f"class {name}(layers.Layer):"]
        if attributes:
            lines += call_lines("def __init__", ["self", *attributes.values(), "**kwargs"], ":", 1)
            lines.append("        super().__init__(**kwargs)")
            lines += [f"        self.{attribute} = {attribute}" for attribute in attributes.values()]
            lines.append("")
        lines += self._call_method(tree, first.arguments)
        self.classes.append("\n".join(lines))
        for index, instance in enumerate(group):
            options = {attribute: column[index] for column, attribute in attributes.items()}
            self.constructors[id(instance.layer)] = name, options

    def _call_method(self, tree: ast.Module, arguments: list[str]) -> list[str]:
        """Returns the lines of the class's `call` method. The tree's variables and callees are renamed in place."""
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        callees = {call.func for call in calls}
        variables = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in callees]
        assigned = [variable.id for variable in variables if isinstance(getattr(variable, "ctx", None), ast.Store)]
        local_names = dict.fromkeys([*arguments, *assigned])
        reads_training = "training" not in local_names and any(variable.id == "training" for variable in variables)

        used_globals = [self._callee_sources[_callee(call)].partition(".")[0] for call in calls]
        scope = NameAllocator([*used_globals, "self", "math", "training", "mask"])
        new_names = {name: f"math.{name}" for name in FORMULA_CONSTANTS}
        for name in local_names:
            # Keras fills an argument called `mask` or `x_mask` by itself, so no argument may have such a name.
            new_names[name] = scope.take(re.sub("(_|^)mask$", "", name) or "kept", separator="")
        for variable in variables:
            variable.id = new_names.get(variable.id, variable.id)
        for call in calls:
            call.func = ast.parse(self._callee_sources[_callee(call)], mode="eval").body

        parameters = ["self", *(new_names[name] for name in arguments)]
        if reads_training:
            parameters.append("training=False")
        return call_lines("def call", parameters, ":", 1) + _method_body(tree)


def _method_body(tree: ast.Module) -> list[str]:
    """Returns the formula's assignments and a `return` of its result.

    `y = f(x); y` is shortened to `return f(x)`, and a list of one result is returned as that result.
    """
    steps = cast(list[ast.Assign], tree.body[:-1])
    result = cast(ast.Expr, tree.body[-1]).value
    if steps and ast.unparse(result) == ast.unparse(steps[-1].targets[0]):
        result = steps.pop().value
    if isinstance(result, ast.List) and len(result.elts) == 1:
        result = result.elts[0]
    lines = []
    for step in steps:
        lines += statement_lines(f"{ast.unparse(step.targets[0])} =", _expression_source(step.value), 2)
    return lines + statement_lines("return", _expression_source(result), 2)


class _StringFormatter(ast.NodeTransformer):
    """Makes `ast.unparse` write strings as `literal` does, in double quotes."""

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Name(literal(node.value)) if isinstance(node.value, str) else node


def _expression_source(expression: ast.expr) -> str:
    return ast.unparse(_StringFormatter().visit(expression))


def _class_name(layer_names: list[str], names: NameAllocator) -> str:
    """Derives a class name from the dotted names of the layers that share the class.

    It starts from the last part that they have in common, without numbers. While that name is taken, or is also a Keras
    layer's or operation's, the common part before it is put in front: `block.0.add` gives `BlockAdd`.
    """
    paths = [_name_stems(layer_name) for layer_name in layer_names]
    common_stems = []  # from the last to the first
    for stems in zip(*map(reversed, paths), strict=False):
        if len(set(stems)) > 1:
            break
        common_stems.append(stems[0])
    if not common_stems:
        common_stems = [paths[0][-1] if paths[0] else "part"]
    name = ""
    for stem in common_stems:
        name = "".join(word[:1].upper() + word[1:] for word in re.split(r"[\W_]+", stem)) + name
        if name not in names.taken and not hasattr(keras.layers, name) and not hasattr(keras.ops, name.lower()):
            break
    return name


def _name_stems(layer_name: str) -> list[str]:
    """Returns the parts of a dotted name without their trailing numbers. A part that is only a number is dropped."""
    stems = [part.rstrip("_0123456789") for part in layer_name.split(".")]
    return [stem for stem in stems if stem]
