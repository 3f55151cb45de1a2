"""Gathers runs of layer calls into sub-models: one for each PyTorch module, or parts of a chain that is too deep."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from transplant._support.backend import load_keras
from transplant._support.trees import map_leaves
from transplant._support.types import KerasTensor, Model
from transplant.build.tape import Names, Place, Step, accepted_name, one_or_list

# Keras walks a model by recursion, also on loading, and Python's default limit is 1,000 frames.
_DEEPEST_FLAT_MODEL = 850
_STEPS_IN_A_PART = 400


class _Uses:
    """How often each tensor is read, and each layer is called, in the whole model."""

    def __init__(self, steps: Iterable[Step], outputs: Iterable[KerasTensor] = ()) -> None:
        self.reads = Counter(id(x) for step in steps for x in _read_by(step)) + Counter(map(id, outputs))
        self.calls = Counter(id(step.layer) for step in steps)


def _read_by(step: Step) -> list[KerasTensor]:
    """A layer that makes something from nothing is only tied into the graph by its input."""
    is_anchored = hasattr(step.layer, "learned") or getattr(step.layer, "arguments", None) == ["anchor"]
    return [] if is_anchored else step.inputs


class _Run:
    """Steps in a row, with what they take from before them and what they give to those after them."""

    def __init__(self, steps: list[Step], uses: _Uses) -> None:
        self.steps, self.own = steps, _Uses(steps)
        made = [y for step in steps for y in step.outputs]
        inside = set(map(id, made))
        taken = {id(x): x for step in steps for x in _read_by(step) if id(x) not in inside}
        self.inputs = list(taken.values()) or steps[0].inputs[:1]
        self.outputs = [y for y in made if uses.reads[id(y)] > self.own.reads[id(y)]]
        self.numbers = {id(x): number for number, x in enumerate([*self.inputs, *made])}

    def structure(self) -> str:
        """Equal for two calls of a module that one sub-model can stand for."""
        rows = [
            [
                id(step.layer) if step.layer.weights else [type(step.layer), {**step.layer.get_config(), "name": ""}],
                [self.numbers[id(x)] for x in _read_by(step)],
            ]
            for step in self.steps
        ]
        ends = [[x.dtype, x.ndim, x.shape[-1:]] for x in self.inputs], [self.numbers[id(y)] for y in self.outputs]
        return repr([rows, ends])


def _called(model: Model, run: _Run, place: Place) -> Step:
    from transplant._support.keras_private import connect

    args = [one_or_list(run.inputs)]
    connect(model, args, {}, run.outputs)
    return Step(model, args, {}, run.inputs, run.outputs, place)


def _model_of(runs: Sequence[_Run], steps: list[Step], uses: _Uses, name: str, names: Names) -> Model:
    """`steps` compute the first run. The model takes the inputs of any."""
    from transplant._support.keras_private import connect, forget_calls

    keras, first = load_keras(), runs[0]
    inner = {}
    for alike in zip(*(run.inputs for run in runs), strict=True):
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(x.shape for x in alike), strict=True)]
        inner[id(alike[0])] = keras.Input(batch_shape=shape, dtype=alike[0].dtype, name=names.take(f"{name}_input"))
    entries, calls = list(inner.values()), sum((run.own.calls for run in runs), Counter[int]())
    for step in steps:
        if calls[id(step.layer)] == uses.calls[id(step.layer)]:
            forget_calls(step.layer)
    for step in steps:
        args, kwargs = map_leaves([step.args, step.kwargs], keras.KerasTensor, lambda x: inner.get(id(x), entries[0]))
        if len(runs) > 1:  # their sizes may differ
            results = keras.tree.flatten(step.layer(*args, **kwargs))
        else:
            connect(step.layer, args, kwargs, results := [keras.KerasTensor(y.shape, y.dtype) for y in step.outputs])
        inner.update(zip(map(id, step.outputs), results, strict=True))
    return keras.Model(one_or_list(entries), one_or_list([inner[id(y)] for y in first.outputs]), name=name)


def in_parts(steps: list[Step], outputs: list[KerasTensor], names: Names) -> list[Step]:
    depths: dict[int, int] = {}
    for step in steps:
        depths.update(dict.fromkeys(map(id, step.outputs), 1 + max(depths.get(id(x), 0) for x in step.inputs)))
    if max(depths.values(), default=0) <= _DEEPEST_FLAT_MODEL:
        return steps
    uses = _Uses(steps, outputs)
    runs = [_Run(steps[start : start + _STEPS_IN_A_PART], uses) for start in range(0, len(steps), _STEPS_IN_A_PART)]
    return [_called(_model_of([run], run.steps, uses, names.take("part"), names), run, Place()) for run in runs]


def in_blocks(steps: list[Step], outputs: list[KerasTensor], names: Names, ports: Collection[str]) -> list[Step]:
    """`ports` are the names of the model's inputs and outputs, which no block can have."""
    uses = _Uses(steps, outputs)

    def nested(steps: list[Step], depth: int) -> list[Step]:
        groups = list(_grouped(steps, depth, uses))
        calls: dict[str, list[_Run]] = defaultdict(list)
        for path, members in groups:
            calls[path] += [_Run(members, uses)] if path and _is_a_block(members) else []
        models, result = {}, []
        for path, runs in calls.items():
            if runs and _can_be_one_model(runs, uses):
                name = accepted_name(path)
                name = names.take(name) if name in ports else name
                models[path] = _model_of(runs, nested(runs[0].steps, depth + 1), uses, name, names)
        for path, members in groups:
            if path in models and _is_a_block(members):
                result.append(_called(models[path], calls[path].pop(0), Place(path)))
            else:
                result += nested(members, depth + 1) if path else members
        return result

    return nested(steps, 0)


def _grouped(steps: list[Step], depth: int, uses: _Uses) -> Iterable[tuple[str, list[Step]]]:
    """By the module at this depth. What a block only happened to ask for first goes before it, and is passed in."""

    def owner(step: Step) -> str:
        parts = step.place.path.split(".")
        return ".".join(parts[: depth + 1]) if len(parts) > depth else ""

    for path, members in itertools.groupby(steps, owner):
        run = list(members)
        own, inside, before, kept = _Uses(run), set[int](), [], []
        for step in run:
            is_common = step.is_shared and any(uses.reads[id(y)] > own.reads[id(y)] for y in step.outputs)
            if path and is_common and inside.isdisjoint(map(id, _read_by(step))):
                before.append(replace(step, place=Place()))
            else:
                inside.update(map(id, step.outputs))
                kept.append(step)
        yield from (group for group in (("", before), (path, kept)) if group[1])


def _is_a_block(steps: list[Step]) -> bool:
    """A convolution with its padding is none. Nor is any single operator, but for a max pooling's several layers."""
    keras = load_keras()
    is_pooling = any(isinstance(step.layer, keras.layers.MaxPooling1D | keras.layers.MaxPooling2D) for step in steps)
    return is_pooling or len({(step.place.node, step.place.path) for step in steps}) > 1


def _can_be_one_model(runs: list[_Run], uses: _Uses) -> bool:
    """Keras would load a layer twice that lies in two models."""
    calls = sum((run.own.calls for run in runs), Counter[int]())
    is_closed = all(uses.calls[layer] == count for layer, count in calls.items())
    return is_closed and (len(runs) == 1 or len({run.structure() for run in runs}) == 1)
