"""Runs the graph in PyTorch and the built layers in Keras side by side, one node at a time.

This serves two purposes. The diagnosis uses it to find each layer's error. Validation uses it to replay near-ties.

A near-tie is a choice between candidates that are equal up to rounding, such as an argmax over [5.0, 5.000002]. The
two frameworks may choose differently there, and both are right. In a replay PyTorch takes over such a choice, so that
all that follows can still be compared at the full tolerance.
"""

import functools

import numpy as np
import torch

from transplant._support.backend import full_precision, load_keras
from transplant._support.types import KerasTensor
from transplant.build.builder import BuiltModel
from transplant.export.noise_injection import injected_noise
from transplant.ir import GraphValue, Node
from transplant.parity.metrics import measure
from transplant.parity.references.torch_noise import TorchNoise, find_jumps
from transplant.reference.program import Program, TensorsByValue
from transplant.reference.samples import InputTensors
from transplant.reference.torch_forms import from_numpy, to_numpy

_FADED_MAGNITUDE = 1e-30  # A tensor below this is close to 1e-38, under which TensorFlow rounds to zero.
_NUDGES_PER_CHOICE = 4


class Lockstep:
    """One side-by-side run. Call `run` once, and then read the attributes.

    Args:
        isolate: Feeds every Keras layer PyTorch's own inputs, so that an error is that layer's alone. No choices are
            taken over then.
        noise: With it, a choice is also taken over where its operands differ by more than the tolerance, but by no
            more than their rounding noise explains.

    Attributes:
        errors: The relative error of each node that has run and computes something.
        near_ties: How many choices PyTorch took over from Keras.
        adopted: PyTorch's results that hold such choices.
        faded: With `isolate`, the nodes whose results are so small that TensorFlow rounds some of them to zero.
    """

    def __init__(
        self, program: Program, build: BuiltModel, isolate: bool = False, noise: TorchNoise | None = None
    ) -> None:
        self.errors: dict[Node, float] = {}
        self.near_ties = 0
        self.adopted: TensorsByValue = {}
        self.faded: set[Node] = set()
        self._program = program
        self._build = build
        self._isolate = isolate
        self._noise = noise
        self._keras_tensors: dict[int, KerasTensor] = {}  # The eager tensors, by the `id` of their symbolic ones.
        self._last_user = self._find_last_users()

    @torch.no_grad()
    def run(self, inputs: InputTensors) -> list[np.ndarray]:
        """Runs both sides, and returns PyTorch's outputs, with Keras' choices at near-ties."""
        graph_inputs = self._program.graph.inputs.values()
        for value, model_input, tensor in zip(graph_inputs, self._build.model.inputs, inputs, strict=True):
            self._feed_keras(value, tensor)
            # If an axis has enforced bounds, the graph's input is the result of that check, and not the model's input.
            self._keras_tensors[id(model_input)] = self._keras_tensors[id(self._build.values[value].source)]
        with full_precision(), injected_noise():
            return [to_numpy(output) for output in self._program.run(inputs, self._after_torch_node)]

    def _find_last_users(self) -> dict[int, Node]:
        """Maps the `id` of each symbolic Keras tensor to the last node that needs it, after which it can be freed."""
        last_user = {}
        for node, steps in self._build.steps.items():
            for step in steps:
                last_user.update({id(tensor): node for tensor in step.inputs})
        # A node such as `permute` has no Keras layer, but its operand is still read for the comparison.
        position = {node: index for index, node in enumerate(self._program.nodes)}
        for node in self._program.nodes:
            for value in (*node.reads(), *node.outputs):
                key = id(self._build.values[value].source)
                last_user[key] = max(last_user.get(key, node), node, key=position.__getitem__)
        return last_user

    def _after_torch_node(self, node: Node, tensors: TensorsByValue) -> None:
        """Runs the Keras layers of the node that PyTorch has just run, and compares the results."""
        for step in self._build.steps[node]:
            step.replay(self._keras_tensors)
        if node.is_discrete and not self._isolate:
            self._adopt_choices(node, tensors)
        computed = [value for value in node.outputs if not self._build.values[value].is_stored]
        if computed:
            self.errors[node] = max(
                measure.relative_error(to_numpy(tensors[value]), self._read_keras(value)) for value in computed
            )
        if self._isolate:
            for value in computed:
                if _has_faded(tensors[value]):
                    self.faded.add(node)
                self._feed_keras(value, tensors[value])
        self._free_tensors(node)

    def _free_tensors(self, node: Node) -> None:
        """Drops the Keras tensors that no later node needs."""
        touched = [self._build.values[value].source for value in node.reads()]
        for step in self._build.steps[node]:
            touched += [*step.inputs, *step.outputs]
        for tensor in touched:
            if self._last_user.get(id(tensor)) is node:
                self._keras_tensors.pop(id(tensor), None)

    def _adopt_choices(self, node: Node, tensors: TensorsByValue) -> None:
        """Lets PyTorch's operator choose again on Keras' operands, if those equal its own up to rounding.

        Another choice is then possible only between candidates that are equal up to rounding. A wrong rule for exact
        ties in Keras still shows, because the rule that is applied remains PyTorch's.
        """
        keras_operands = {
            value: self._read_keras(value) for value in node.operands() if not self._build.values[value].is_stored
        }
        errors = [measure.relative_error(to_numpy(tensors[value]), array) for value, array in keras_operands.items()]
        error = max(errors, default=0.0)
        if error > measure.TOLERANCE and not self._is_explained_by_noise(node, error):
            return

        def look_up(value: GraphValue) -> torch.Tensor:
            return from_numpy(keras_operands[value]) if value in keras_operands else tensors[value]

        results = self._program.call(node, look_up)
        if node.alias.mapping.open_ties and len(node.outputs) > 1:
            candidates = from_numpy(next(iter(keras_operands.values())))
            results[1] = self._choose_indices(node, candidates, values=results[0], torch_indices=results[1])

        # A max pool gives values and indices, and only the indices hold the choice. `floor` gives floats that hold it.
        gives_only_floats = all(result.is_floating_point() for result in results)
        for value, result in zip(node.outputs, results, strict=False):
            before = tensors[value]
            if before.shape != result.shape:
                self.near_ties += 1
                tensors[value] = self.adopted[value] = result
            elif gives_only_floats or not result.is_floating_point():
                has_flipped = find_jumps(before, result)
                if has_flipped.any():
                    self.near_ties += int(has_flipped.sum())
                    tensors[value] = self.adopted[value] = torch.where(has_flipped, result, before)

    def _is_explained_by_noise(self, node: Node, error: float) -> bool:
        """Returns whether rounding noise can move the node's operands this far."""
        if self._noise is None or error > measure.MAX_CLEAR_ALLOWANCE:
            return False
        return error <= measure.NOISE_FACTOR * self._noise.operand_noise(node)

    def _choose_indices(
        self, node: Node, candidates: torch.Tensor, values: torch.Tensor, torch_indices: torch.Tensor
    ) -> torch.Tensor:
        """Returns Keras' indices if they are as right as PyTorch's, and else PyTorch's.

        In `topk` and similar operators, PyTorch leaves the order of equal values open. So any indices are right that
        are in range, are distinct, and pick exactly these `values` from the `candidates`.
        """
        keras_indices = from_numpy(self._read_keras(node.outputs[1]))
        axis = node.arguments.get("dim", -1)
        if keras_indices.shape != torch_indices.shape or not candidates.ndim:
            return torch_indices
        indices = keras_indices if keras_indices.ndim == candidates.ndim else keras_indices.unsqueeze(axis)
        are_in_range = ((indices >= 0) & (indices < candidates.shape[axis])).all()
        are_distinct = indices.sort(axis).values.diff(dim=axis).all()
        if not (are_in_range and are_distinct):
            return torch_indices
        picked = candidates.gather(axis, indices).reshape(keras_indices.shape)
        return keras_indices if torch.equal(picked, values) else torch_indices

    def _feed_keras(self, value: GraphValue, tensor: torch.Tensor) -> None:
        """Gives the Keras side PyTorch's tensor for a value of the graph, in the order in which Keras stores it."""
        built = self._build.values[value]
        array = built.undo_tag(to_numpy(tensor))
        self._keras_tensors[id(built.source)] = load_keras().ops.convert_to_tensor(array, built.dtype)

    def _read_keras(self, value: GraphValue) -> np.ndarray:
        """Returns what Keras has computed for a value of the graph, in PyTorch's axes."""
        built = self._build.values[value]
        return built.apply_tag(np.asarray(self._keras_tensors[id(built.source)].numpy()))


def _has_faded(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() and tensor.any() and tensor.abs().max() < _FADED_MAGNITUDE)


@torch.no_grad()
def has_near_tie(program: Program, inputs: InputTensors, noise: TorchNoise) -> bool:
    """Returns whether some choice in PyTorch flips when its operands move by a rounding error.

    This needs only PyTorch, so it serves for files whose inner choices cannot be read, such as a .tflite file.
    """
    generator = torch.Generator().manual_seed(0)
    has_flipped = False

    def nudged_operand(tensors: TensorsByValue, share: float, value: GraphValue) -> torch.Tensor:
        return _nudge(tensors[value], share, generator)

    def try_to_flip(node: Node, tensors: TensorsByValue) -> None:
        nonlocal has_flipped
        if has_flipped or not node.is_discrete:
            return
        share = max(measure.TOLERANCE / 10, noise.operand_noise(node))
        for _ in range(_NUDGES_PER_CHOICE):
            results = program.call(node, functools.partial(nudged_operand, tensors, share))
            for value, result in zip(node.outputs, results, strict=False):
                if tensors[value].shape != result.shape or find_jumps(tensors[value], result, 10 * share).any():
                    has_flipped = True

    program.run(inputs, try_to_flip)
    return has_flipped


def _nudge(tensor: torch.Tensor, share: float, generator: torch.Generator) -> torch.Tensor:
    """Moves each float but zero by up to `share` of the tensor's largest magnitude.

    Equal values move alike, so that an exact tie, which is no near-tie, stays a tie.
    """
    if not tensor.is_floating_point():
        return tensor
    distinct, positions = tensor.unique(return_inverse=True)
    reach = distinct.nan_to_num(0, 0, 0).abs().max() * share if len(distinct) else 0
    directions = 2 * torch.rand(len(distinct), generator=generator) - 1
    return (distinct + reach * (distinct != 0) * directions)[positions]
