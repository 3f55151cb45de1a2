"""What a build function builds with."""

import contextlib
import inspect
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from transplant import registry
from transplant._support.backend import load_keras
from transplant._support.trees import as_list, leaves, map_leaves
from transplant._support.types import KerasTensor, Layer
from transplant.build.formulas import fill
from transplant.build.tape import Binding, Names, Region, Tape, one_or_list, policy_for
from transplant.errors import UnsupportedError
from transplant.registry.dtypes import floating, kind_of, result_type
from transplant.registry.layout import Arguments, any_order, axes_to_spread
from transplant.registry.rules import COPY, Transfer
from transplant.registry.sizes import Size, is_static
from transplant.registry.values import Kind, Stored, Value, item_of

Results: TypeAlias = Value | Any  # a list of them, where the layer gives several
Operand: TypeAlias = Value | Size | complex | None
Weights: TypeAlias = Mapping[str, Value | Transfer | None]


@dataclass
class Sharing:
    """The layers with weights, which all entry points of a model share."""

    tied: Collection[Stored]  # parameters that several layers read
    layers: dict[object, Layer] = field(default_factory=dict)  # by their class, arguments and weights
    holders: dict[Stored, set[int]] = field(default_factory=lambda: defaultdict(set))
    variables: dict[Stored, tuple[Value, Layer]] = field(default_factory=dict)  # with the order that each is held in
    bindings: list[Binding] = field(default_factory=list)

    def duplicated(self) -> set[Stored]:
        """Parameters that ended up in two variables. A second build, told that they are tied, holds each once."""
        learned = (Kind.PARAMETER, Kind.FROZEN)
        return {source for source, holders in self.holders.items() if len(holders) > 1 and source.kind in learned}


class Context:
    """Emits Keras layers. `layers` is `keras.layers`, and `custom` is `transplant.layers`.

    Every tensor that goes into a layer is first brought into the order that its tag shows.
    """

    def __init__(self, names: Names, anchor: KerasTensor, sharing: Sharing) -> None:
        self.layers = load_keras().layers
        import transplant.layers

        self.custom = transplant.layers
        self.tape, self.label, self.spatial_rank = Tape(names, sharing.bindings), "", 0
        self.feeds_a_choice = False
        self.feeds_a_nan_test = False  # so that the result must be NaN exactly where PyTorch's is
        self.follows_a_selection = False  # so that a dynamic size may be 0
        self._names, self._anchor, self._shared = names, anchor, sharing.tied
        self._order: tuple[int, ...] = ()
        self._arranged: dict[tuple[int, tuple[int | None, ...]], Any] = {}
        self._variables, self._weighted_layers, self._holders = sharing.variables, sharing.layers, sharing.holders
        self._read_out: dict[Stored, KerasTensor] = {}
        self._unsplit: dict[int, KerasTensor] = {}  # what a tensor was before its last axis became two
        self.training_notes: dict[str, list[str]] = defaultdict(list)  # each with the layers that it is true of

    def call(self, type: str, /, *args: object, **kwargs: object) -> Results:
        """Builds another mapping, by its name in a spec. Axes mean what the tensors' tags show."""
        form = registry.find(type)
        bound = form.mapping.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        outer = self._order, self.spatial_rank
        view = form.mapping.layout.present(dict(bound.arguments), form.spatial_rank)
        self._order, self.spatial_rank = view.order, form.spatial_rank or 0
        arguments = self._spread(view.arguments) if form.mapping.layout is any_order else view.arguments
        result = form.mapping.build(self, **arguments)
        self._order, self.spatial_rank = outer
        return map_leaves(result, Value, lambda output: form.mapping.layout.mark(view.restore(output), bound.arguments))

    def _spread(self, arguments: Arguments) -> Arguments:
        """Broadcasts element-wise operands along their first axes, where TensorFlow's kernels could not do it all."""
        operands = [value for value in leaves(arguments, Value) if value.rank]
        rank = max((value.rank for value in operands), default=0)
        shapes = [value.with_rank(rank).shape for value in operands]
        leading = list(zip(*shapes, strict=True))[: axes_to_spread(shapes)]

        def spread(value: Value) -> Value:
            whole = value.with_rank(rank)
            lengths = [
                [length for length in others if length not in (1, own)] if own == 1 or not is_static(own) else []
                for own, others in zip(whole.shape, leading, strict=False)
            ]
            if not any(map(len, lengths)) or all(length == 1 for length in value.shape):
                return value
            return self.formula("broadcast_leading(x, lengths)", role="spread", x=whole, lengths=lengths)

        return map_leaves(arguments, Value, spread) if leading else arguments

    @contextlib.contextmanager
    def _within(self, region: Region) -> Iterator[None]:
        """No layer is shared with a body, since Keras would load it twice. `duplicated` finds those weights."""
        outer = self._arranged, self._weighted_layers
        self._arranged, self._weighted_layers = dict(self._arranged), {}
        try:
            with self.tape.within(region):
                yield
        finally:
            self._arranged, self._weighted_layers = outer

    def differs_in_training(self, how: str) -> None:
        """For the report. `how` ends the sentence "In training, ..."."""
        self.training_notes[how].append(self.label)

    def axis(self, torch_axis: int) -> int:
        """Where the layout policy has put one of PyTorch's axes."""
        return self._order.index(torch_axis % len(self._order))

    def formula(self, template: str, /, role: Any = "", **bindings: object) -> Results:
        """One `Formula` layer. Each name in the template stands for the tensor, size or number bound to it."""
        expression, tensors = fill(template, bindings, self.tensor, self.feeds_a_choice)
        tensors = tensors or {"anchor": self._anchor}
        inputs = list(tensors.values())
        config: Arguments = {"expression": expression, "arguments": list(tensors)}
        layer = self._new(self.custom.Formula, role, inputs, config)
        return self._wrap(self.tape.call(layer, [one_or_list(inputs)], {}))

    def layer(
        self,
        kind: type[Layer],
        /,
        *args: object,
        weights: Weights | None = None,
        call: Arguments | None = None,
        role: str = "",
        **config: object,
    ) -> Results:
        """Applies `kind(**config)` to `args` and the keywords in `call`.

        `weights` maps its variables' attribute paths to tensors that `owns` has accepted, bare or under a `Rule`.
        `role` names a helping layer; the one without a role carries the PyTorch module's name.
        """
        if not is_static(list(config.values())):
            raise UnsupportedError("Its arguments must be fixed numbers, but one depends on a dynamic size.")
        inputs, keywords = map_leaves([args, call or {}], Value, self.tensor)
        transfers = {
            path: COPY(filling) if isinstance(filling, Value) else filling
            for path, filling in (weights or {}).items()
            if filling is not None
        }
        stored = [value.source for transfer in transfers.values() for value in transfer.values]
        # Keras' layer norm counts its axis from the front once it is built, so it then takes one rank only.
        rank = len(inputs[0].shape) if kind is self.layers.LayerNormalization else None
        identity = (kind, repr(config), rank, tuple((path, transfer.identity) for path, transfer in transfers.items()))
        if layer := self._weighted_layers.get(identity):
            again = self._wrap(self.tape.call(layer, inputs, keywords))
            is_a_twin = self.label == self.tape.place.name and self.label not in self._names and not role
            # A second module over the same weights has a layer under its path too.
            return self.layer(self.layers.Identity, again) if is_a_twin and isinstance(again, Value) else again
        if stored and not any(source.kind is Kind.PARAMETER for source in stored):
            config["trainable"] = not self._learns(kind, stored)
        layer = self._new(kind, role, inputs, config)
        result = self.tape.call(layer, inputs, keywords)
        for path, transfer in transfers.items():
            self.tape.bindings.append(Binding(layer, operator.attrgetter(path)(layer), transfer))
        for source in stored:
            self._weighted_layers[identity] = layer
            self._holders[source].add(id(layer))
        return self._wrap(result)

    def _learns(self, kind: type[Layer], stored: list[Stored]) -> bool:
        """Whether Keras would train what PyTorch does not. A batch norm's statistics are buffers on both sides."""
        return kind is not self.layers.BatchNormalization or len(stored) > 2

    def owns(self, *weights: Value | None) -> bool:
        """Whether a stock layer can hold these: float32 tensors that are stored, not shared, and frozen alike."""
        sources = [weight.source for weight in weights if weight is not None]
        if not all(
            isinstance(source, Stored) and source.dtype == "float32" and source not in self._shared
            for source in sources
        ):
            return False
        return len({source.kind is Kind.PARAMETER for source in sources}) <= 1

    def is_tied(self, weight: Value) -> bool:
        """Whether it is a float32 parameter that several layers read."""
        return weight.is_stored and weight.source in self._shared and weight.dtype == "float32"

    def tied_embedding(self, ids: Value, table: Value) -> Value | None:
        """A stock Embedding of a tied table, whose rows the other readers then take. None if one came first."""
        rows, width = table.shape
        holder = self._variables.get(table.source, (table, None))[1]
        if not isinstance(holder, self.layers.Embedding | None) or table.places != (0, 1) or self.tape.region:
            return None
        result = self.layer(self.layers.Embedding, ids, input_dim=rows, output_dim=width, weights={"embeddings": table})
        self._variables.setdefault(table.source, (table, self.tape.bindings[-1].layer))
        return result

    def cast(self, operand: Operand, dtype: str) -> Results:
        """A tensor, size or number in another dtype."""
        if isinstance(operand, Size):
            return operand.as_dtype(dtype)
        if not isinstance(operand, Value):
            return operand if operand is None else _NUMBER_TYPES[kind_of(dtype)](operand)
        if operand.dtype == dtype:
            return operand
        if operand.is_constant and dtype != "bfloat16":
            return Value.constant(operand.view_of(operand.source.read()).astype(dtype))
        order = operand.order
        cast = self.formula("cast(x, dtype)", role="cast", x=operand.permute(order), dtype=dtype)
        return replace(cast.unpermute(order), image=operand.image)

    def promote(self, *operands: Operand, to_float: bool = False) -> list[Results]:
        """The operands in their common dtype, by PyTorch's rules. At least one comes back as a tensor."""
        dtype = result_type(*operands)
        dtype = floating(dtype) if to_float else dtype
        promoted = [self.cast(_inlined(operand), dtype) for operand in operands]
        if not any(isinstance(operand, Value) for operand in promoted):
            first = next(index for index, operand in enumerate(promoted) if operand is not None)
            promoted[first] = self.formula("cast(x, dtype)", role="number", x=promoted[first], dtype=dtype)
        return promoted

    def with_length(self, value: Value, axis: int, length: int) -> Value:
        """Tells Keras the length of an axis that it could not infer. It is checked when the model runs."""
        if is_static(value.shape[axis]):
            return value
        return self.formula("with_length(x, axis, length)", role="shape", x=value, axis=axis, length=length)

    def tensor(self, value: Value) -> KerasTensor:
        """The KerasTensor that holds a value in the order of its tag."""
        if value.is_stored:
            value = self._from_variable(value)
        key = id(value.source), value.places
        if value.places == tuple(range(len(value.source.shape))):
            return value.source
        if key not in self._arranged:
            with self.tape.sharing():
                self._arranged[key] = self._arrange(value).source
        return self._arranged[key]

    def reshape(self, value: Value, shape: Sequence[int | Size], role: str = "") -> Value:
        """Reshapes in the order of the tag. The shape may hold one -1."""
        if not value.is_stored and not _needs_transpose(value):
            value = Value.of(value.source)
        whole = self.unsplit(value)
        if whole is not value and tuple(shape) == (*value.shape[:-2], whole.shape[-1]):
            return whole
        result = self._reshaped(value, shape, role)
        if (
            value.rank
            and tuple(shape[:-2]) == value.shape[:-1]
            and len(shape) > 2
            and is_static(value.shape[-1], shape[-2:])
        ):
            self._unsplit[id(result.source)] = self.tensor(value)
        return result

    def unsplit(self, value: Value) -> Value:
        """With its last two axes as one, where it was made from such a tensor. Otherwise the value itself."""
        is_plain = not value.is_stored and value.places == tuple(range(len(value.source.shape)))
        return Value.of(self._unsplit[id(value.source)]) if is_plain and id(value.source) in self._unsplit else value

    def _reshaped(self, value: Value, shape: Sequence[int | Size], role: str) -> Value:
        dynamic = [axis for axis, length in enumerate(shape) if not is_static(length)]
        open_axes = [axis for axis, length in enumerate(shape) if axis and (axis in dynamic or length == -1)]
        batch_stays = len(shape) > 1 and value.rank > 0 and shape[0] == value.shape[0] and 0 not in shape
        may_be_inferred = len(open_axes) == 1 and not self.follows_a_selection and not is_static(value.shape[1:])
        if batch_stays and (is_static(shape[1:]) or may_be_inferred):
            target = tuple(-1 if axis in open_axes else length for axis, length in enumerate(shape))[1:]
            return self.layer(self.layers.Reshape, value, role=role, target_shape=target)
        if len(dynamic) == 1 and -1 not in shape and 0 not in shape:
            shape = [-1 if axis in dynamic else length for axis, length in enumerate(shape)]
        return self.formula("reshape(x, shape)", role=role, x=value, shape=shape)

    def _arrange(self, value: Value) -> Value:
        source = Value.of(value.source)
        if _needs_transpose(value):
            order = [place for place in value.places if place is not None]
            for place in sorted(set(range(source.rank)) - set(order)):
                order.insert(place, place)
            if order[0] == 0:
                source = self.layer(self.layers.Permute, source, role="transpose", dims=tuple(order[1:]))
            else:
                source = self.formula("transpose(x, order)", role="transpose", x=source, order=order)
            value = Value(source.source, tuple(None if place is None else order.index(place) for place in value.places))
        return source if source.shape == value.shape else self.reshape(source, value.shape, role="reshape")

    def _from_variable(self, value: Value) -> Value:
        stored = value.source
        if stored not in self._variables:
            config = {"shape": value.shape, "value_dtype": stored.dtype, "trainable": stored.kind is not Kind.FROZEN}
            name = self._names.take(stored.key or f"{self.label}_constant")
            learned = stored.kind in (Kind.PARAMETER, Kind.FROZEN)
            layer = self.custom.Weight(**config, learned=learned, name=name, dtype=policy_for([stored]))
            self._variables[stored] = value, layer
            self.tape.bindings.append(Binding(layer, layer.value, COPY(value)))
            self._holders[stored].add(id(layer))
        first, layer = self._variables[stored]
        if stored not in self._read_out:
            with self.tape.within(None), self.tape.sharing():
                is_a_table = isinstance(layer, self.layers.Embedding)  # which gives all its rows for all ids
                given = self.formula("arange(n)", role="rows", n=first.shape[0]).source if is_a_table else self._anchor
                self._read_out[stored] = self.tape.call(layer, [given], {})
        tensor = self._read_out[stored]
        if value.places == first.places:
            return Value.of(tensor)
        kept = {place: axis for axis, place in enumerate(first.places) if place is not None}
        return Value(tensor, tuple(None if place is None else kept.get(place) for place in value.places))

    def _new(self, kind: type[Layer], role: str, inputs: list[KerasTensor], config: dict[str, object]) -> Layer:
        name = self._names.take(f"{self.label}_{role}" if role else self.label)
        if "data_format" in inspect.signature(kind).parameters:  # the default is the user's keras.json
            config = {"data_format": "channels_last", **config}
        return kind(**{"dtype": policy_for(list(leaves(inputs, type(self._anchor)))), **config}, name=name)

    def _wrap(self, result: KerasTensor | list[KerasTensor]) -> Results:
        values = [Value.of(tensor) for tensor in as_list(result)]
        return values if isinstance(result, list | tuple) else values[0]


_NUMBER_TYPES: dict[str, Any] = {"bool": bool, "int": int, "float": float, "complex": complex}


def _needs_transpose(value: Value) -> bool:
    return not value.is_stored_as([axis for axis, length in enumerate(value.shape) if length != 1])


def _inlined(operand: Operand) -> Operand:
    if isinstance(operand, Value) and operand.is_constant and operand.rank == 0:
        return item_of(operand)
    return operand
