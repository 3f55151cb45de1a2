"""Tracks which Keras layer holds which stored tensor, so that a tied parameter stays one variable.

A stock layer such as `Dense` owns its variables. If two different layers read one PyTorch parameter, each would get a
copy, and the copies would drift apart in training. The builder cannot know that in advance, so it builds once and asks
for `duplicated_parameters`. If there are any, it builds again with them marked as tied. Each tied parameter then lives
in a single layer, whose output the other readers take as an input.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from transplant._support.types import Layer
from transplant.build.tape import VariableBinding
from transplant.registry.values import StoredTensor, Value


class WeightSource(NamedTuple):
    """The layer that supplies a stored tensor to other layers, and the view of the tensor that its variable holds."""

    view: Value
    layer: Layer


@dataclass
class SharedWeights:
    """The weights of one build attempt. All entry points of a model share them.

    Attributes:
        tied: The parameters that an earlier attempt found in several variables.
        layers: The layers with weights, by their class, config and weights. An equal call reuses the layer.
        owner_ids: For each stored tensor, the ids of the layers that have a variable with its numbers.
        sources: For each stored tensor that is read as a tensor, the `Weight` or `Embedding` layer that supplies it.
        bindings: The variables to fill from the checkpoint.
    """

    tied: Collection[StoredTensor]
    layers: dict[object, Layer] = field(default_factory=dict)
    owner_ids: dict[StoredTensor, set[int]] = field(default_factory=lambda: defaultdict(set))
    sources: dict[StoredTensor, WeightSource] = field(default_factory=dict)
    bindings: list[VariableBinding] = field(default_factory=list)

    def duplicated_parameters(self) -> set[StoredTensor]:
        """Returns the parameters that ended up in more than one layer. Copies of a buffer do no harm."""
        return {stored for stored, owners in self.owner_ids.items() if len(owners) > 1 and stored.kind.is_learned}
