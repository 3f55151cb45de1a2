"""Measures what each layer loses to quantization, and finds the layers that need more bits to meet `--max-error`.

The search works for both schemes of quantization. It sees a scheme only as a `Quantizer`, and tests each choice of
layers by running the resulting file.
"""

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from transplant._support.error_measures import lossy_error
from transplant.export.ir.graph import InferenceGraph, OpValue
from transplant.export.isolation import isolated
from transplant.export.lite.quantization.calibration import InputArrays, run_samples, tensor_errors
from transplant.export.lite.quantization.params import params_of
from transplant.export.lite.serialize.flatbuffer import content_of, tensor_indices

_MAX_LAYERS_REPORTED = 5
_MAX_LAYERS_RETRIED = 16
_USABLE_BUDGET = 0.9  # The rest of the budget is a margin for the inputs that were not tried.


class LayerPrecisions(NamedTuple):
    """The names of the layers that keep more bits than the rest of the file. A layer in both stays float32."""

    float32: tuple[str, ...] = ()
    int16: tuple[str, ...] = ()


class QuantizedGraph(NamedTuple):
    """A new, quantized graph, and the value that stands in it for each value of the float graph."""

    graph: InferenceGraph
    counterparts: dict[OpValue, OpValue]


Quantizer = Callable[[LayerPrecisions], QuantizedGraph]  # It leaves the float graph as it is, so it can be repeated.


def errors_added_by_layer(exact: InferenceGraph, quantized: QuantizedGraph, sample: InputArrays) -> dict[str, float]:
    """Return the error that each layer adds on one sample, largest first.

    A node adds the relative rms error of its output, less the largest such error among its inputs. A layer counts with
    its worst node.
    """
    exact_indices = tensor_indices(exact)
    quantized_indices = tensor_indices(quantized.graph)
    counterparts = {
        exact_indices[value]: (quantized_indices[counterpart], params_of(counterpart))
        for value, counterpart in quantized.counterparts.items()
        if value.dtype == "float32" and value in exact_indices and counterpart in quantized_indices
    }
    errors = isolated(tensor_errors, content_of(exact), content_of(quantized.graph), sample, counterparts)

    def error_of(value: OpValue) -> float:
        return errors.get(exact_indices[value], 0)

    added = [(node.layer, error_of(node.output) - max(map(error_of, node.inputs), default=0)) for node in exact.nodes()]
    return rank_layers(added)


def rank_layers(errors: list[tuple[str, float]]) -> dict[str, float]:
    """Return the largest error of each layer, with the worst layer first. A layer may occur in several pairs."""
    largest = dict(sorted(errors, key=lambda pair: pair[1]))  # a layer's largest error comes last, so the dict keeps it
    return dict(sorted(largest.items(), key=lambda pair: -pair[1]))


def describe_worst(ranked: dict[str, float]) -> str:
    """Return the first few layers of `rank_layers` as text for the report, such as "head 1.20%, conv 0.35%"."""
    worst = [f"{layer} {error:.2%}" for layer, error in ranked.items() if error > 0]
    return ", ".join(worst[:_MAX_LAYERS_REPORTED]) or "none was quantized"


def choose_precisions(
    exact: InferenceGraph,
    quantizer: Quantizer,
    kept_float: Sequence[str],
    max_error: float,
    samples: Sequence[InputArrays],
    may_use_int16: bool,
) -> LayerPrecisions:
    """Find a small set of layers that must keep more bits, so that the file's error stays within `max_error`.

    A layer in int16 keeps its small int8 weights, so int16 is the cheaper remedy. The search therefore first assumes
    that all layers compute in int16, and finds those that must be float even then. With those in float, it finds the
    layers that really need int16. Both times, the layers are tried in the order of the error that they add.

    Args:
        exact: The float graph.
        quantizer: Quantizes that graph.
        kept_float: The layers that stay float in any case. The result does not list them as float32 again.
        max_error: The limit for `worst_output_error`.
        samples: The inputs on which the error is measured.
        may_use_int16: Whether the scheme and the target have int16 kernels.
    """
    expected = isolated(run_samples, content_of(exact), samples)

    def quantize(float32: tuple[str, ...], int16: tuple[str, ...]) -> QuantizedGraph:
        return quantizer(LayerPrecisions((*kept_float, *float32), int16))

    @functools.cache
    def meets_budget(float32: tuple[str, ...], int16: tuple[str, ...]) -> bool:
        got = isolated(run_samples, content_of(quantize(float32, int16).graph), samples)
        return worst_output_error(expected, got) <= _USABLE_BUDGET * max_error

    def worst_layers_first(float32: tuple[str, ...], int16: tuple[str, ...]) -> tuple[str, ...]:
        ranked = errors_added_by_layer(exact, quantize(float32, int16), samples[0])
        return tuple(layer for layer in ranked if layer not in (*kept_float, *float32))

    if meets_budget((), ()):
        return LayerPrecisions()
    all_in_int16 = tuple(dict.fromkeys(node.layer for node in exact.nodes())) if may_use_int16 else ()
    float32: tuple[str, ...] = ()
    if not meets_budget((), all_in_int16):
        float32 = fewest_sufficient(worst_layers_first((), all_in_int16), lambda some: meets_budget(some, all_in_int16))
    if not may_use_int16 or meets_budget(float32, ()):
        return LayerPrecisions(float32)
    int16 = fewest_sufficient(worst_layers_first(float32, ()), lambda some: meets_budget(float32, some))
    return LayerPrecisions(float32, int16)


def fewest_sufficient(layers: tuple[str, ...], is_enough: Callable[[tuple[str, ...]], bool]) -> tuple[str, ...]:
    """Return a small subset of `layers` that is enough, with few calls of the slow `is_enough`.

    The shortest prefix that is enough is found by doubling and then bisecting. If none is enough, all layers are
    taken. The prefix's last layer is then known to be needed, and some of those before it are dropped if they are not.
    """
    lengths = (2**power for power in range(len(layers).bit_length()))
    upper = next((length for length in lengths if is_enough(layers[:length])), len(layers))
    shortest = bisect.bisect(range(upper), False, lo=upper // 2, key=lambda length: is_enough(layers[:length]))
    chosen = layers[:shortest]
    for layer in list(reversed(chosen[:-1]))[:_MAX_LAYERS_RETRIED]:
        without_layer = tuple(other for other in chosen if other != layer)
        if is_enough(without_layer):
            chosen = without_layer
    return chosen


def worst_output_error(expected: list[list[np.ndarray]], got: list[list[np.ndarray]]) -> float:
    """Return the relative error of the worst output. Both arguments hold a list of outputs for each sample.

    The samples in which an output has the same shape are stacked and measured together, as the validation does.
    """
    groups: dict[Hashable, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    for expected_outputs, got_outputs in zip(expected, got, strict=True):
        for index, (wanted, given) in enumerate(zip(expected_outputs, got_outputs, strict=True)):
            groups[index, wanted.shape, given.shape].append((wanted, given))
    return max(
        lossy_error(np.stack([wanted for wanted, _ in pairs]), np.stack([given for _, given in pairs]))
        for pairs in groups.values()
    )
