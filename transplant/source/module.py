"""The text of the whole module."""

import hashlib
from collections import Counter
from typing import Any

import keras

from transplant.layers import Formula
from transplant.source import FIRST_LINE, WEIGHTS_SUFFIX
from transplant.source.blocks import Statement, Variable, in_blocks, substituted
from transplant.source.calls import LayerCall, calls_of
from transplant.source.constructors import Constructor, Constructors, is_stock
from transplant.source.formulas import Formulas
from transplant.source.functions import PASSING_NAMES, Body, block_functions
from transplant.source.library import Library
from transplant.source.text import Code, Namespace, bracketed, literal, snake_case

_OWN_NAMES = (*PASSING_NAMES, "build_model", "load_model", "name")
_DOCSTRING = f'''{FIRST_LINE}

`load_model()` returns it with its weights, and `build_model()` without. It needs Keras 3 on TensorFlow.
"""'''

_LOAD_MODEL = f'''def load_model(weights=None):
    """`weights` is a {WEIGHTS_SUFFIX} file: by default, the one beside this module."""
    model = build_model()
    model.load_weights(weights or Path(__file__).with_suffix("{WEIGHTS_SUFFIX}"))
    return model'''


def module_text(model: Any) -> str:
    return _Writer(model).text()


class _Writer:
    def __init__(self, model: Any) -> None:
        self.model, self.library = model, Library()
        self.calls: dict[Any, list[LayerCall]] = {}  # of each model, inner ones first
        self._collect(model)
        counts = Counter(call.layer for calls in self.calls.values() for call in calls)
        for kind in dict.fromkeys(type(it) for it in counts if it not in self.calls):
            if kind is not Formula and not is_stock(kind):
                self.library.copy(kind)  # before the formulas choose their names
        self.formulas = Formulas([it for it in counts if type(it) is Formula], self.library)
        constructors = Constructors(self.library, self.formulas)
        self.constructors = {it: constructors.of(it) for it in counts if it not in self.calls}
        self.names = Namespace([*self.library.names, *self.formulas.names.taken, *_OWN_NAMES])
        self.shared = {it: Variable(_hint(it), is_layer=True) for it, count in counts.items() if count > 1}
        self.captured: dict[Any, list[Variable]] = {}  # the shared layers that each inner model takes

    def _collect(self, model: Any) -> None:
        calls = calls_of(model)
        for call in calls:
            if isinstance(call.layer, keras.Model) and call.layer not in self.calls:
                self._collect(call.layer)
        self.calls[model] = calls

    def text(self) -> str:
        graphs = {model: self._statements(model) for model in self.calls}
        functions = block_functions([it for statements, _, _ in graphs.values() for it in statements], self.names)
        functions += [self._model_function(model, *graph) for model, graph in graphs.items()]
        custom = [*self.library.definitions, *self.formulas.classes]
        head = f"{_DOCSTRING}\n\n{self.library.import_lines()}"
        if custom:
            digest = hashlib.sha256("".join(custom).encode()).hexdigest()[:8]
            head += f'\n\nPACKAGE = "model_{digest}"  # keeps these layers apart from other models\' in saved files'
        return "\n\n\n".join([head, *custom, *functions, _LOAD_MODEL]) + "\n"

    def _statements(self, model: Any) -> tuple[list[Statement], Any, Any]:
        """The model's body, and its inputs and outputs as variables."""
        variables: dict[int, Variable] = {}

        def made(tensors: list[Any], hint: str) -> list[Variable]:
            variables.update({id(it): Variable(hint, is_integer="int" in it.dtype) for it in tensors})
            return [variables[id(it)] for it in tensors]

        def found(tree: Any) -> Any:
            return keras.tree.map_structure(lambda it: variables.get(id(it), it), tree)

        head = [Statement(it.name, made([it], it.name), _input(it)) for it in model.inputs]
        if model is self.model:
            inner_first = sorted(self.shared, key=lambda it: list(self.calls).index(it) if it in self.calls else -1)
            head += [self._construction(layer, [self.shared[layer]]) for layer in inner_first]
        body = []
        for call in self.calls[model]:
            args, kwargs, results = found(call.args), found(call.kwargs), made(call.outputs, _hint(call.layer))
            if shared := self.shared.get(call.layer):
                body.append(Statement(call.layer.name, results, shared=shared))
            else:
                body.append(self._construction(call.layer, results))
            body[-1].args, body[-1].kwargs = args[0] if _takes_each(call) else args, kwargs
        if model is not self.model:
            self.captured[model] = list(dict.fromkeys(it for step in body for it in step.reads if it.is_layer))
            self.constructors[model] = Constructor(self.names.take(f"build_{model.name}"), {}, frozenset())
        inputs, outputs = found(model.input), found(model.output)
        return head + in_blocks(body, found(model.outputs)), inputs, outputs

    def _construction(self, layer: Any, results: list[Variable]) -> Statement:
        return Statement(layer.name, results, self.constructors[layer], captured=self.captured.get(layer, []))

    def _model_function(self, model: Any, statements: list[Statement], inputs: Any, outputs: Any) -> str:
        scope, is_inner = Namespace(self.names.taken), model is not self.model
        spelled = {it: scope.take(it.hint) for it in self.captured.get(model, [])}
        name = self.constructors[model].callee if is_inner else "build_model"
        lines = bracketed(f"def {name}", [*spelled.values(), *["name"] * is_inner], ":", 0)
        lines += Body(statements, keras.tree.flatten([inputs, outputs]), spelled, scope).lines(returns=False)
        ends = substituted([inputs, outputs], {it: Code(text) for it, text in spelled.items()})
        items = [*map(literal, ends), "name=name" if is_inner else f"name={literal(model.name)}"]
        return "\n".join(lines + bracketed("return keras.Model", items, "", 1))


def _takes_each(call: LayerCall) -> bool:
    """A formula's class has one parameter for each input."""
    return type(call.layer) is Formula and isinstance(call.args[0], list | tuple)


def _input(tensor: Any) -> Constructor:
    shape = tuple(tensor.shape)
    options = {"shape": literal(shape[1:])} if shape[:1] == (None,) else {"batch_shape": literal(shape)}
    options |= {} if tensor.dtype == "float32" else {"dtype": literal(tensor.dtype)}
    return Constructor("keras.Input", options, frozenset(options))


def _hint(layer: Any) -> str:
    own = layer.name.rpartition(".")[2]
    return own.lower() if own[:1].isalpha() else snake_case(type(layer).__name__)
