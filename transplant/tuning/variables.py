"""Finds the variables of a build in a model that was saved and loaded again."""

from collections.abc import Iterator
from typing import Any

from transplant.build.builder import Build
from transplant.build.rules import Transfer
from transplant.errors import TransplantError

Pairs = list[tuple[Transfer, Any]]  # each variable, with what filled it


def layers_of(model: Any) -> Iterator[Any]:
    """Also those of sub-models."""
    for layer in model.layers:
        yield from layers_of(layer) if hasattr(layer, "layers") else [layer]


def paired(build: Build, model: Any) -> Pairs:
    """Refuses a model whose variables are not exactly those of the build."""
    ours, theirs = _variables(build.model), _variables(model)
    for place in {**ours, **theirs}:
        shapes = [list(it[place].shape) if place in it else "no such weight" for it in (theirs, ours)]
        if shapes[0] != shapes[1]:
            name = (ours[place] if place in ours else theirs[place]).name
            raise TransplantError(f"For '{name}' of the layer '{place[0]}' it has {shapes[0]}, the config {shapes[1]}.")
    places = {id(variable): place for place, variable in ours.items()}
    return [(it.transfer, theirs[places[id(it.variable)]]) for it in build.tape.bindings if id(it.variable) in places]


def _variables(model: Any) -> dict[tuple[str, int], Any]:
    return {(layer.name, index): it for layer in layers_of(model) for index, it in enumerate(layer.weights)}
