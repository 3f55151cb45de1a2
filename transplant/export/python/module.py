"""Assembles the text of a generated module.

In order, it holds the imports, the copied layers and kernels, the formulas' classes, the blocks' functions, one
function that builds each inner model, `build_model` and `load_model`.
"""

import hashlib
from collections import Counter
from typing import Any, NamedTuple

import keras

from transplant._support.keras_private import functional_of
from transplant.export.python import FIRST_LINE, WEIGHTS_SUFFIX
from transplant.export.python.blocks import Statement, Variable, group_into_blocks, substitute
from transplant.export.python.calls import LayerCall, layer_calls
from transplant.export.python.constructors import Constructor, ConstructorFactory, is_stock
from transplant.export.python.formulas import FormulaClasses
from transplant.export.python.function_body import TEMPORARY_NAMES, FunctionBody
from transplant.export.python.functions import block_functions
from transplant.export.python.library import Library
from transplant.export.python.text import Code, NameAllocator, call_lines, literal, snake_case
from transplant.layers import Attention, Formula, RotaryEmbedding
from transplant.layers.control import ControlFlowLayer
from transplant.layers.precision import exact_layers

_RESERVED_NAMES = (*TEMPORARY_NAMES, "build_model", "load_model", "name", "index", "self")
# The tensors at these positions among a layer's inputs are named after their role there.
_INPUT_ROLES = {Attention: {3: "mask"}, RotaryEmbedding: {1: "cos", 2: "sin"}}
_DOCSTRING = f'{FIRST_LINE} `load_model()` returns it with its weights, and `build_model()` without."""'
_LOAD_MODEL = f'''def load_model(weights=None):
    """`weights` is a {WEIGHTS_SUFFIX} file: by default, the one beside this module."""
    model = build_model()
    model.load_weights(weights or Path(__file__).with_suffix("{WEIGHTS_SUFFIX}"))
    return model'''


def module_text(model: keras.Model) -> str:
    """Returns the source of a module that builds this model."""
    return _ModuleWriter(model).text()


class _ModelCode(NamedTuple):
    """The statements that build one model, and its inputs and outputs as nested structures of variables."""

    statements: list[Statement]
    inputs: object
    outputs: object


class _ModuleWriter:
    """Writes the module for one model.

    An *inner model* is a model that is used as a layer, or is the body of a loop or a branch. A *shared layer* is one
    that is called more than once. It is created once, in a variable, and passed to the functions that call it.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.library = Library()
        self.calls: dict[keras.Model, list[LayerCall]] = {}  # for every model, inner ones first
        # For each layer, the model whose function creates it if it is shared: the top model, or the enclosing body.
        self.roots: dict[keras.Layer, keras.Model] = {}
        self._collect_calls(model, model)
        call_counts = Counter(call.layer for calls in self.calls.values() for call in calls)
        layers = [layer for layer in call_counts if layer not in self.calls]  # without the inner models

        # Custom classes are copied first, so that the formulas' classes take other names.
        for kind in dict.fromkeys(map(type, layers)):
            if kind is not Formula and not is_stock(kind):
                self.library.copy(kind)
        self.formulas = FormulaClasses([layer for layer in layers if type(layer) is Formula], self.library)
        factory = ConstructorFactory(self.library, self.formulas, exact_layers(model))
        self.constructors = {
            layer: factory.for_layer(layer) for layer in layers if not isinstance(layer, ControlFlowLayer)
        }

        self.names = NameAllocator([*self.library.names, *self.formulas.names.taken, *_RESERVED_NAMES])
        for inner in self.calls:
            if inner is not model:
                self.constructors[inner] = Constructor(self.names.take(f"build_{inner.name}"), {}, frozenset())
        for layer in layers:
            if isinstance(layer, ControlFlowLayer):
                self.constructors[layer] = self._control_constructor(layer)

        self.shared = {
            layer: Variable(_variable_hint(layer), is_layer=True) for layer, count in call_counts.items() if count > 1
        }
        self.captured: dict[keras.Model, list[Variable]] = {}  # the shared layers that each inner model takes

    def _collect_calls(self, model: keras.Model, root: keras.Model) -> None:
        """Fills `calls` and `roots` for this model and all models inside it."""
        calls = layer_calls(functional_of(model))
        for call in calls:
            self.roots[call.layer] = root
            if isinstance(call.layer, ControlFlowLayer):
                for body in call.layer.bodies.values():
                    self._collect_calls(body, body)
            if isinstance(call.layer, keras.Model) and call.layer not in self.calls:
                self._collect_calls(call.layer, root)
        self.calls[model] = calls

    def _control_constructor(self, layer: ControlFlowLayer) -> Constructor:
        """Returns the constructor of an If or While layer, which calls the functions that build its bodies."""
        options = {key: f"{self.constructors[body].callee}({literal(body.name)})" for key, body in layer.bodies.items()}
        if getattr(layer, "appended", ()):
            options["appended"] = literal(layer.appended)
        return Constructor(type(layer).__name__, options, frozenset(options))

    def text(self) -> str:
        """Returns the module's source."""
        models = {model: self._model_code(model) for model in self.calls}
        statements = [statement for code in models.values() for statement in code.statements]
        functions = block_functions(statements, self.names)
        functions += [self._model_function(model, code) for model, code in models.items()]
        custom = [*self.library.definitions, *self.formulas.classes]
        head = f"{_DOCSTRING}\n\n{self.library.import_lines()}"
        if custom:
            digest = hashlib.sha256("".join(custom).encode()).hexdigest()[:8]
            head += f'\n\nPACKAGE = "model_{digest}"  # keeps these layers apart from other models\' in saved files'
        return "\n\n\n".join([head, *custom, *functions, _LOAD_MODEL]) + "\n"

    def _model_code(self, model: keras.Model) -> _ModelCode:
        """Turns one model into statements: its inputs, its shared layers, and its layer calls grouped into blocks.

        For a model that is used as a layer, it also records in `captured` which shared layers the model takes.
        """
        variables: dict[int, Variable] = {}  # by the id of the Keras tensor
        roles = _input_roles(self.calls[model])

        def new_variables(tensors: list[keras.KerasTensor], hint: str) -> list[Variable]:
            for tensor in tensors:
                variables[id(tensor)] = Variable(roles.get(id(tensor), hint), is_integer="int" in tensor.dtype)
            return [variables[id(tensor)] for tensor in tensors]

        def as_variables(tree: object) -> Any:
            """Replaces each Keras tensor in a nested structure by its variable."""
            return keras.tree.map_structure(lambda leaf: variables.get(id(leaf), leaf), tree)

        head = [Statement(x.name, new_variables([x], x.name), _input_constructor(x)) for x in model.inputs]
        head += [self._construction(layer, [self.shared[layer]]) for layer in self._shared_layers_of(model)]
        body = []
        for call in self.calls[model]:
            results = new_variables(call.outputs, _variable_hint(call.layer))
            if call.layer in self.shared:
                statement = Statement(call.layer.name, results, shared=self.shared[call.layer])
            else:
                statement = self._construction(call.layer, results)
            statement.args = as_variables(call.args[0] if _unpacks_inputs(call) else call.args)
            statement.kwargs = as_variables(call.kwargs)
            body.append(statement)
        if model in self.roots:
            layers_read = [variable for statement in body for variable in statement.reads if variable.is_layer]
            self.captured[model] = list(dict.fromkeys(layers_read))
        functional = functional_of(model)
        statements = head + group_into_blocks(body, as_variables(model.outputs))
        return _ModelCode(statements, as_variables(functional.input), as_variables(functional.output))

    def _shared_layers_of(self, model: keras.Model) -> list[keras.Layer]:
        """Returns the shared layers that this model's function creates, each after those that it may take itself."""
        model_order = {inner: index for index, inner in enumerate(self.calls)}
        layers = [layer for layer in self.shared if self.roots[layer] is model]
        return sorted(layers, key=lambda layer: model_order.get(layer, -1))

    def _construction(self, layer: keras.Layer, results: list[Variable]) -> Statement:
        """Returns a statement that creates the layer. The caller adds arguments if the statement also calls it."""
        return Statement(layer.name, results, self.constructors[layer], captured=self.captured.get(layer, []))

    def _model_function(self, model: keras.Model, code: _ModelCode) -> str:
        """Returns the source of `build_model`, or of an inner model's function, which also takes a name."""
        scope = NameAllocator(self.names.taken)
        variable_names = {variable: scope.take(variable.hint) for variable in self.captured.get(model, [])}
        if model is self.model:
            lines = ["def build_model():"]
            model_name = literal(model.name)
        else:
            lines = call_lines(f"def {self.constructors[model].callee}", [*variable_names.values(), "name"], ":", 0)
            model_name = "name"
        ports = [code.inputs, code.outputs]
        lines += FunctionBody(code.statements, keras.tree.flatten(ports), variable_names, scope).lines(returns=False)
        port_codes = substitute(ports, {variable: Code(name) for variable, name in variable_names.items()})
        lines += call_lines("return keras.Model", [*map(literal, port_codes), f"name={model_name}"], "", 1)
        return "\n".join(lines)


def _input_roles(calls: list[LayerCall]) -> dict[int, str]:
    """Returns, by the tensor's id, the name for each tensor that one of these calls reads in a role of _INPUT_ROLES."""
    roles = {}
    for call in calls:
        for position, role in _INPUT_ROLES.get(type(call.layer), {}).items():
            if position < len(call.args[0]):
                roles[id(call.args[0][position])] = role
    return roles


def _unpacks_inputs(call: LayerCall) -> bool:
    """Returns whether the call passes a list to a Formula. The formula's class takes each input as an argument."""
    return type(call.layer) is Formula and isinstance(call.args[0], list | tuple)


def _input_constructor(tensor: keras.KerasTensor) -> Constructor:
    """Returns the call of `keras.Input` that makes this tensor."""
    shape = tuple(tensor.shape)
    has_dynamic_batch = shape[:1] == (None,)
    options = {"shape": literal(shape[1:])} if has_dynamic_batch else {"batch_shape": literal(shape)}
    if tensor.dtype != "float32":
        options["dtype"] = literal(tensor.dtype)
    return Constructor("keras.Input", options, frozenset(options))


def _variable_hint(layer: keras.Layer) -> str:
    """Suggests a variable's name: the last part of the layer's name, or its class's if that part is no word."""
    last_part = layer.name.rpartition(".")[2]
    return last_part.lower() if last_part[:1].isalpha() else snake_case(type(layer).__name__)
