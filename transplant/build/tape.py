"""The tape: the record of every Keras layer call in a build, and of what fills each variable.

`Context` records on it while the mappings run. `assemble.py` rewrites a copy of the steps and makes the model. The
tape itself stays as it was recorded, so that a failed parity check can replay it node by node.

Keras tensors are told apart by `id` throughout this package, because they overload comparison operators.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from transplant._support.backend import load_keras
from transplant._support.patches import assigned
from transplant._support.trees import as_list, leaves, map_leaves
from transplant._support.types import KerasTensor, Layer, Variable
from transplant.registry.dtypes import kind_of
from transplant.registry.rules import WeightTransfer


@dataclass(frozen=True)
class StepOrigin:
    """The part of the PyTorch model for which a layer is called.

    Attributes:
        module_path: The path of the innermost module, such as "encoder.layers.0".
        node: The graph's node that is being built.
        layer_name: If the node is that whole module, the name of the one layer that stands for it. Otherwise empty.
    """

    module_path: str = ""
    node: object = None
    layer_name: str = ""


@dataclass(frozen=True)
class TapeStep:
    """One call of a Keras layer: `outputs = layer(*args, **kwargs)`.

    Attributes:
        inputs: The tensors among `args` and `kwargs`.
        is_shared: Whether the step only supplies a weight, or a tensor in another axis order. Its result is cached,
            and goes to every later layer that needs it, so it does not belong to the module that asked first.
    """

    layer: Layer
    args: Sequence[object]
    kwargs: dict[str, object]
    inputs: list[KerasTensor]
    outputs: list[KerasTensor]
    origin: StepOrigin = StepOrigin()
    is_shared: bool = False

    @property
    def is_named(self) -> bool:
        """Whether the layer stands for a PyTorch module. Users find it by that name, so no rewrite may remove it."""
        return bool(self.layer.name == self.origin.layer_name)

    @property
    def is_formula(self) -> bool:
        from transplant.layers import Formula

        return isinstance(self.layer, Formula)

    @property
    def is_weight(self) -> bool:
        """Whether the layer just returns a variable. It does not read its input, which only ties it into the model."""
        from transplant.layers import Weight

        return isinstance(self.layer, Weight)

    def replay(self, tensors: dict[int, KerasTensor]) -> None:
        """Calls the layer on real tensors.

        Args:
            tensors: The real tensor for each recorded one, by the recorded one's id. The results are added to it.
        """
        args, kwargs = map_leaves([self.args, self.kwargs], type(self.outputs[0]), lambda tensor: tensors[id(tensor)])
        results = as_list(self.layer(*args, **kwargs))
        tensors.update(zip(map(id, self.outputs), results, strict=True))


@dataclass(frozen=True)
class VariableBinding:
    """A layer's variable, and the transfer that fills it from the checkpoint."""

    layer: Layer
    variable: Variable
    transfer: WeightTransfer


class ImportedTensor(NamedTuple):
    """A tensor from outside a body, and the `keras.Input` that stands for it inside."""

    outer: KerasTensor
    inner: KerasTensor


@dataclass
class BodyTape:
    """The record of one arm of a branch, or of a loop's body. It becomes a Keras model of its own.

    Attributes:
        local_tensors: The tensors that were made inside the body, by their ids.
        imported: The tensors that the body reads from outside, by the outer tensors' ids.
    """

    steps: list[TapeStep] = field(default_factory=list)
    local_tensors: dict[int, KerasTensor] = field(default_factory=dict)
    imported: dict[int, ImportedTensor] = field(default_factory=dict)


class Tape:
    """Calls Keras layers, and records each call.

    Attributes:
        steps: The calls outside every body.
        bindings: The variables to fill. All entry points of a model share this list.
        body: The body that is being recorded, or None at the top level.
        origin: The origin that new steps get.
    """

    def __init__(self, names: "LayerNames", bindings: list[VariableBinding]) -> None:
        self.names = names
        self.steps: list[TapeStep] = []
        self.bindings = bindings
        self.body: BodyTape | None = None
        self.origin = StepOrigin()
        self._records_shared_steps = False
        self._traced_outputs: dict[str, object] = {}  # See `_tracing_once`.

    def call(self, layer: Layer, args: list[object], kwargs: dict[str, object]) -> KerasTensor:
        """Returns `layer(*args, **kwargs)`, and records the call. Inside a body, outer tensors are imported first."""
        tensor_type = load_keras().KerasTensor
        from transplant._support.keras_private import call_without_casts

        if self.body:
            args, kwargs = map_leaves([args, kwargs], tensor_type, self.import_tensor)
        with self._tracing_once(layer, args, kwargs):
            result = call_without_casts(layer, args, kwargs)
        inputs = list(leaves([args, kwargs], tensor_type))
        step = TapeStep(layer, args, kwargs, inputs, as_list(result), self.origin, self._records_shared_steps)
        if self.body:
            self.body.steps.append(step)
            self.body.local_tensors.update((id(tensor), tensor) for tensor in step.outputs)
        else:
            self.steps.append(step)
        return result

    @contextlib.contextmanager
    def _tracing_once(self, layer: Layer, args: list[object], kwargs: dict[str, object]) -> Iterator[None]:
        """Lets a layer take its outputs' shapes and dtypes from an earlier, equal call, instead of tracing itself.

        This is for our own layers without weights, whose outputs follow from their config and their inputs' shapes.
        """
        from transplant._support.tensorflow_private import quick_graph_building
        from transplant.layers import Formula
        from transplant.layers.base import KernelLayer

        keras = load_keras()
        is_ours = isinstance(layer, Formula | KernelLayer) and type(layer).__module__.startswith("transplant.")
        if not is_ours or layer.weights:
            yield
            return
        inputs = map_leaves([args, kwargs], keras.KerasTensor, lambda tensor: (tensor.shape, tensor.dtype))
        key = repr([type(layer), layer.get_config() | {"name": None}, inputs])
        trace = layer.compute_output_spec

        def compute_output_spec(*args: object, **kwargs: object) -> object:
            if key not in self._traced_outputs:
                with quick_graph_building():
                    self._traced_outputs[key] = trace(*args, **kwargs)
            return keras.tree.map_structure(lambda y: keras.KerasTensor(y.shape, y.dtype), self._traced_outputs[key])

        with assigned(layer, "compute_output_spec", compute_output_spec):
            yield

    @contextlib.contextmanager
    def recording_into(self, body: BodyTape | None) -> Iterator[None]:
        """Records the calls inside the `with` block into this body, or at the top level for None."""
        outer = self.body
        self.body = body
        try:
            yield
        finally:
            self.body = outer

    @contextlib.contextmanager
    def recording_shared_steps(self) -> Iterator[None]:
        """Marks the calls inside the `with` block as `TapeStep.is_shared`."""
        outer = self._records_shared_steps
        self._records_shared_steps = True
        try:
            yield
        finally:
            self._records_shared_steps = outer

    def new_input(self, shape: Sequence[int | None], dtype: str, name: str) -> KerasTensor:
        """Makes a `keras.Input` for the body that is being recorded."""
        assert self.body
        tensor = load_keras().Input(batch_shape=tuple(shape), dtype=dtype, name=self.names.take(name))
        self.body.local_tensors[id(tensor)] = tensor
        return tensor

    def import_tensor(self, tensor: KerasTensor) -> KerasTensor:
        """Returns what stands for the tensor in the current body: itself, or an input if it comes from outside."""
        assert self.body
        if id(tensor) in self.body.local_tensors:
            return tensor
        if id(tensor) not in self.body.imported:
            self.body.imported[id(tensor)] = ImportedTensor(tensor, self.new_input(tensor.shape, tensor.dtype, "outer"))
        return self.body.imported[id(tensor)].inner


def needed_steps(steps: list[TapeStep], outputs: list[KerasTensor]) -> list[TapeStep]:
    """Returns the steps on which the outputs depend, in their order. This is dead-code elimination."""
    needed_tensors = set(map(id, outputs))
    needed = []
    for step in reversed(steps):
        if needed_tensors.intersection(map(id, step.outputs)):
            needed_tensors.update(map(id, step.inputs))
            needed.append(step)
    return needed[::-1]


def weight_only_tensors(steps: Iterable[TapeStep]) -> set[int]:
    """Returns the ids of the tensors that are computed from weights alone, and from no input of the model."""
    found: set[int] = set()
    for step in steps:
        if step.is_weight or found.issuperset(map(id, step.inputs)):
            found.update(map(id, step.outputs))
    return found


def one_or_list(tensors: list[KerasTensor]) -> KerasTensor | list[KerasTensor]:
    """Unwraps a list of one tensor, as Keras' layers and models expect."""
    return tensors if len(tensors) > 1 else tensors[0]


def policy_for(tensors: list[KerasTensor]) -> str:
    """Returns the dtype policy for a layer with these inputs: the first float dtype among them, or float32.

    Keras casts a layer's float inputs to the layer's dtype, so any other policy would change them.
    """
    dtypes = (str(tensor.dtype) for tensor in tensors)
    return next((dtype for dtype in dtypes if kind_of(dtype) == "float"), "float32")


def sanitize_name(name: str) -> str:
    """Returns the name with the characters replaced that TensorFlow does not accept in a name scope."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name).lstrip("_-.") or "layer"


class LayerNames:
    """Hands out layer names that are unique, and that TensorFlow accepts as name scopes."""

    def __init__(self) -> None:
        self._last_suffix: dict[str, int] = {}  # For each taken name, the last number that was appended to it.

    def __contains__(self, name: str) -> bool:
        return name in self._last_suffix

    def take(self, wanted: str) -> str:
        """Returns `wanted`, sanitized, and with a suffix such as `_1` if that name is taken."""
        name = base = sanitize_name(wanted)
        while name in self._last_suffix:
            self._last_suffix[base] += 1
            name = f"{base}_{self._last_suffix[base]}"
        self._last_suffix[name] = 0
        return name

    def take_together(self, wanted: list[str]) -> list[str]:
        """Takes several names. Those that can stay as they are go first, so that no changed name takes one of them."""

        def must_change(index: int) -> bool:
            return sanitize_name(wanted[index]) != wanted[index] or wanted[index] in wanted[:index]

        taken = {index: self.take(wanted[index]) for index in sorted(range(len(wanted)), key=must_change)}
        return [taken[index] for index in range(len(wanted))]

    def reserve(self, names: Iterable[str]) -> None:
        """Marks names as taken, without changing them."""
        for name in names:
            self._last_suffix.setdefault(name, 0)
