"""What each layer loses to rounding, and which must keep more bits for a file to meet its `max_error`."""

import bisect
import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from transplant._support.parts import loss
from transplant.export.ir.graph import InferenceGraph, OpValue
from transplant.export.isolation import isolated
from transplant.export.lite.quantization.calibration import Grid, Sample, outputs_on, tensor_errors
from transplant.export.lite.serialize.flatbuffer import content_of, tensor_indices

WORST_SHOWN = 5
_MAX_RETRIED = 16
_MARGIN = 0.9  # of a budget, for the inputs that were not tried


class Rounded(NamedTuple):
    graph: InferenceGraph
    twins: dict[OpValue, OpValue]  # what stands in it for each value of the float graph


Rounding = Callable[[Collection[str], Collection[str]], Rounded]  # of all but the layers in float, and in int16


def grid_of(value: OpValue) -> Grid | None:
    return None if value.scales is None else Grid(value.scales.item(), value.zero_point, value.dtype)


def added_errors(exact: InferenceGraph, rounded: Rounded, sample: Sample) -> dict[str, float]:
    """By layer, largest first: the relative rms error of its result, less that of its inputs."""
    old, new = tensor_indices(exact), tensor_indices(rounded.graph)
    pairs = [(x, twin) for x, twin in rounded.twins.items() if x.dtype == "float32" and x in old and twin in new]
    twins = {old[x]: (new[twin], grid_of(twin)) for x, twin in pairs}
    errors = isolated(tensor_errors, content_of(exact), content_of(rounded.graph), sample, twins)
    added = [
        (node.layer, errors.get(old[node.output], 0) - max((errors.get(old[x], 0) for x in node.inputs), default=0))
        for node in exact.nodes()
    ]
    return largest_first(added)


def largest_first(losses: list[tuple[str, float]]) -> dict[str, float]:
    by_layer = dict(sorted(losses, key=lambda pair: pair[1]))  # a layer's largest loss comes last, and stays
    return dict(sorted(by_layer.items(), key=lambda pair: -pair[1]))


def worst_of(losses: dict[str, float]) -> str:
    worst = [f"{layer} {lost:.2%}" for layer, lost in losses.items() if lost > 0]
    return ", ".join(worst[:WORST_SHOWN]) or "none was quantized"


def within_budget(
    exact: InferenceGraph,
    rounding: Rounding,
    kept: list[str],
    budget: float,
    samples: Sequence[Sample],
    has_int16: bool,
) -> tuple[list[str], list[str]]:
    """The layers that must stay float, and those that need int16. They are taken in the order of what they add."""
    expected = isolated(outputs_on, content_of(exact), samples)

    @functools.cache
    def is_met(floats: tuple[str, ...], wide: tuple[str, ...] = ()) -> bool:
        got = isolated(outputs_on, content_of(rounding([*kept, *floats], wide).graph), samples)
        return worst_loss(expected, got) <= _MARGIN * budget

    def fewest(layers: tuple[str, ...], is_enough: Callable[[tuple[str, ...]], bool]) -> tuple[str, ...]:
        """The shortest start of them that is enough, without those in it that turn out to be needless."""
        top = next(
            (2**power for power in range(len(layers).bit_length()) if is_enough(layers[: 2**power])), len(layers)
        )
        chosen = layers[: bisect.bisect(range(top), False, top // 2, key=lambda count: is_enough(layers[:count]))]
        for layer in chosen[-2::-1][:_MAX_RETRIED]:
            if is_enough(others := tuple(other for other in chosen if other != layer)):
                chosen = others
        return chosen

    def by_loss(floats: tuple[str, ...], wide: tuple[str, ...]) -> tuple[str, ...]:
        added = added_errors(exact, rounding([*kept, *floats], wide), samples[0])
        return tuple(layer for layer in added if layer not in (*kept, *floats))

    if is_met(()):
        return [], []
    # A layer in int16 keeps its small weights, so only those that it does not help go to float.
    every = tuple(dict.fromkeys(node.layer for node in exact.nodes())) * has_int16
    floats = () if is_met((), every) else fewest(by_loss((), every), lambda some: is_met(some, every))
    wide = () if is_met(floats) else fewest(by_loss(floats, ()), lambda some: is_met(floats, some))
    return list(floats), list(wide) * has_int16


def worst_loss(expected: list[list[np.ndarray]], got: list[list[np.ndarray]]) -> float:
    """Results of one shape are judged together, as the check does."""
    groups: dict[object, list[tuple[np.ndarray, np.ndarray]]] = {}
    for wanted, given in zip(expected, got, strict=True):
        for place, pair in enumerate(zip(wanted, given, strict=True)):
            groups.setdefault((place, pair[0].shape, pair[1].shape), []).append(pair)
    return max(loss(*map(np.stack, zip(*pairs, strict=True))) for pairs in groups.values())
