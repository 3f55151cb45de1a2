"""Gathers runs of layer calls into sub-models. `assemble.py` calls this last.

There are two reasons to nest. With `nested=True`, each PyTorch module becomes a model that can be run or frozen alone:

    before:   stem.conv -> stem.bn -> stem.relu -> head
    after:    Model "stem" (stem.conv -> stem.bn -> stem.relu) -> head

And a chain of layers that is too deep for Keras to load is cut into parts.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from transplant._support.backend import load_keras
from transplant._support.trees import map_leaves
from transplant._support.types import KerasTensor, Model
from transplant.build.tape import LayerNames, StepOrigin, TapeStep, one_or_list, sanitize_name
from transplant.build.templates import ANCHOR_NAME

# Keras walks a model by recursion, also on loading, and Python's default limit is 1,000 frames.
_MAX_FLAT_DEPTH = 850
_STEPS_PER_PART = 400


def _tensors_read_by(step: TapeStep) -> list[KerasTensor]:
    """Returns the step's inputs, or none if its only input is an anchor, which just ties it into the model."""
    is_anchored = step.is_weight or (step.is_formula and step.layer.arguments == [ANCHOR_NAME])
    return [] if is_anchored else step.inputs


class _UseCounts:
    """How often some steps read each tensor, and call each layer. Both are counted by id.

    Args:
        outputs: Tensors that count as read once more, because the model returns them.
    """

    def __init__(self, steps: Sequence[TapeStep], outputs: Iterable[KerasTensor] = ()) -> None:
        self.reads = Counter(id(x) for step in steps for x in _tensors_read_by(step)) + Counter(map(id, outputs))
        self.calls = Counter(id(step.layer) for step in steps)


class _Segment:
    """Consecutive steps that are to become one call of a sub-model.

    Attributes:
        inputs: The tensors that they read from earlier steps. If there are none, it holds an anchor.
        outputs: Their results that later steps read, or that the model returns.
        uses: The counts within the segment.
    """

    def __init__(self, steps: list[TapeStep], model_uses: _UseCounts) -> None:
        self.steps = steps
        self.uses = _UseCounts(steps)
        produced = [y for step in steps for y in step.outputs]
        produced_ids = set(map(id, produced))
        from_outside = {id(x): x for step in steps for x in _tensors_read_by(step) if id(x) not in produced_ids}
        self.inputs = list(from_outside.values()) or steps[0].inputs[:1]
        self.outputs = [y for y in produced if model_uses.reads[id(y)] > self.uses.reads[id(y)]]
        self._tensor_numbers = {id(x): number for number, x in enumerate([*self.inputs, *produced])}

    def fingerprint(self) -> str:
        """Returns a key that is equal for segments that one sub-model can compute.

        They must call the very same layers with weights, and equally configured layers without, wired in the same way.
        Their inputs may differ in all lengths but the last.
        """
        calls = []
        for step in self.steps:
            layer = step.layer
            layer_key = id(layer) if layer.weights else [type(layer), {**layer.get_config(), "name": ""}]
            calls.append([layer_key, [self._tensor_numbers[id(x)] for x in _tensors_read_by(step)]])
        inputs = [[x.dtype, x.ndim, x.shape[-1:]] for x in self.inputs]
        outputs = [self._tensor_numbers[id(y)] for y in self.outputs]
        return repr([calls, inputs, outputs])


def _count_calls(segments: Iterable[_Segment]) -> Counter[int]:
    return sum((segment.uses.calls for segment in segments), Counter[int]())


def _call_submodel(model: Model, segment: _Segment, origin: StepOrigin) -> TapeStep:
    """Returns the step that replaces the segment. It takes over the segment's output tensors."""
    from transplant._support.keras_private import connect

    args = [one_or_list(segment.inputs)]
    connect(model, args, {}, segment.outputs)
    return TapeStep(model, args, {}, segment.inputs, segment.outputs, origin)


def _make_submodel(
    segments: Sequence[_Segment], steps: list[TapeStep], model_uses: _UseCounts, name: str, names: LayerNames
) -> Model:
    """Makes a model by calling the steps' layers again, on new inputs.

    Args:
        segments: The calls that the model replaces. Its inputs are dynamic along the axes where theirs differ.
        steps: The steps that compute the first segment. They may already hold sub-models of their own.
        model_uses: The counts in the whole model.
    """
    from transplant._support.keras_private import call_without_casts, connect, forget_calls

    keras = load_keras()
    inner: dict[int, KerasTensor] = {}  # The sub-model's tensor for each tensor of the first segment, by id.
    for alike in zip(*(segment.inputs for segment in segments), strict=True):
        lengths_by_axis = zip(*(x.shape for x in alike), strict=True)
        shape = [lengths[0] if len(set(lengths)) == 1 else None for lengths in lengths_by_axis]
        inner[id(alike[0])] = keras.Input(batch_shape=shape, dtype=alike[0].dtype, name=names.take(f"{name}_input"))
    inputs = list(inner.values())
    call_counts = _count_calls(segments)
    for step in steps:
        is_called_only_here = call_counts[id(step.layer)] == model_uses.calls[id(step.layer)]
        if is_called_only_here:
            forget_calls(step.layer)
    for step in steps:
        # A tensor without a counterpart is an anchor, and any input can serve as that.
        args, kwargs = map_leaves([step.args, step.kwargs], keras.KerasTensor, lambda x: inner.get(id(x), inputs[0]))
        if len(segments) > 1:  # The input shapes may have changed, so Keras must infer the output shapes again.
            results = keras.tree.flatten(call_without_casts(step.layer, args, kwargs))
        else:
            results = [keras.KerasTensor(y.shape, y.dtype) for y in step.outputs]
            connect(step.layer, args, kwargs, results)
        inner.update(zip(map(id, step.outputs), results, strict=True))
    outputs = [inner[id(y)] for y in segments[0].outputs]
    return keras.Model(one_or_list(inputs), one_or_list(outputs), name=name)


def nest_if_too_deep(steps: list[TapeStep], outputs: list[KerasTensor], names: LayerNames) -> list[TapeStep]:
    """Cuts the steps into sub-models of a fixed size, if their longest chain is too deep for Keras' recursion."""
    depths: dict[int, int] = {}
    for step in steps:
        depth = 1 + max(depths.get(id(x), 0) for x in step.inputs)
        depths.update(dict.fromkeys(map(id, step.outputs), depth))
    if max(depths.values(), default=0) <= _MAX_FLAT_DEPTH:
        return steps
    model_uses = _UseCounts(steps, outputs)
    calls = []
    for start in range(0, len(steps), _STEPS_PER_PART):
        segment = _Segment(steps[start : start + _STEPS_PER_PART], model_uses)
        model = _make_submodel([segment], segment.steps, model_uses, names.take("part"), names)
        calls.append(_call_submodel(model, segment, StepOrigin()))
    return calls


def nest_by_module(
    steps: list[TapeStep], outputs: list[KerasTensor], names: LayerNames, port_names: Collection[str]
) -> list[TapeStep]:
    """Makes a sub-model of each PyTorch module, at every depth. A module that is called twice becomes one model.

    A module stays flat if it is too simple (`_deserves_a_model`), or if Keras could not hold it as one model
    (`_can_share_one_model`). The modules inside it may still be nested.

    Args:
        port_names: The names of the model's inputs and outputs, which no sub-model can have.
    """
    model_uses = _UseCounts(steps, outputs)

    def nest(steps: list[TapeStep], depth: int) -> list[TapeStep]:
        """Nests the modules whose paths have `depth + 1` parts, and then those inside them."""
        groups = list(_group_by_module(steps, depth, model_uses))
        segments: dict[str, list[_Segment]] = {path: [] for path, _ in groups}  # One for each call of the module.
        for path, members in groups:
            if path and _deserves_a_model(members):
                segments[path].append(_Segment(members, model_uses))
        models = {}
        for path, calls in segments.items():
            if calls and _can_share_one_model(calls, model_uses):
                name = sanitize_name(path)
                if name in port_names:
                    name = names.take(name)
                models[path] = _make_submodel(calls, nest(calls[0].steps, depth + 1), model_uses, name, names)
        nested = []
        for path, members in groups:
            if path in models and _deserves_a_model(members):
                nested.append(_call_submodel(models[path], segments[path].pop(0), StepOrigin(path)))
            elif path:
                nested += nest(members, depth + 1)
            else:
                nested += members
        return nested

    return nest(steps, 0)


def _group_by_module(steps: list[TapeStep], depth: int, model_uses: _UseCounts) -> Iterator[tuple[str, list[TapeStep]]]:
    """Yields each run of consecutive steps of one module at this depth, with that module's path.

    The path is empty for steps that lie in no such module. A shared step whose result is also read elsewhere is moved
    in front of the module that happened to ask for it first, so that this module takes it as an input.
    """

    def module_of(step: TapeStep) -> str:
        parts = step.origin.module_path.split(".")
        return ".".join(parts[: depth + 1]) if len(parts) > depth else ""

    for path, run in itertools.groupby(steps, module_of):
        members = list(run)
        module_uses = _UseCounts(members)
        produced: set[int] = set()
        hoisted, kept = [], []
        for step in members:
            is_read_elsewhere = any(model_uses.reads[id(y)] > module_uses.reads[id(y)] for y in step.outputs)
            if path and step.is_shared and is_read_elsewhere and produced.isdisjoint(map(id, _tensors_read_by(step))):
                hoisted.append(replace(step, origin=StepOrigin()))
            else:
                produced.update(map(id, step.outputs))
                kept.append(step)
        if hoisted:
            yield "", hoisted
        if kept:
            yield path, kept


def _deserves_a_model(steps: list[TapeStep]) -> bool:
    """Returns whether the steps come from more than one operator or submodule, or are a max pooling.

    So a convolution with its padding stays flat. A max pooling is the exception, because it takes several layers.
    """
    layers = load_keras().layers
    is_pooling = any(isinstance(step.layer, layers.MaxPooling1D | layers.MaxPooling2D) for step in steps)
    return is_pooling or len({(step.origin.node, step.origin.module_path) for step in steps}) > 1


def _can_share_one_model(segments: list[_Segment], model_uses: _UseCounts) -> bool:
    """Returns whether one sub-model can replace all these calls of a module.

    They must compute the same, and none of their layers may be called outside them: Keras would load a layer that lies
    in two models twice.
    """
    if any(model_uses.calls[layer] != count for layer, count in _count_calls(segments).items()):
        return False
    return len(segments) == 1 or len({segment.fingerprint() for segment in segments}) == 1
