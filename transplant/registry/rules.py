"""Weight rules, which say how a checkpoint's tensors become a Keras variable.

A build function attaches a rule to each weight that it gives to a layer, and the builder applies it once the model is
complete. A rule is data and not code, so `tuning/inverse.py` can also run it in reverse, to write fine-tuned
variables back into a PyTorch checkpoint.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from transplant._support.types import Array
from transplant.registry.values import Value

_IDENTITY_PATTERN = "... -> ..."


@dataclass(frozen=True)
class Rule:
    """`Rule("outputs inputs ... -> ... inputs outputs")(weight)` says how to fill a variable from `weight`.

    Args:
        pattern: The rearrangement, in einops' notation. If it splits an axis, pass the lengths when calling the rule.
        blocks: A count and an order. Before the pattern is applied, axis 0 is cut into that many equal blocks, and
            the listed ones are kept in that order. `(3, (1, 0, 2))` swaps the first two gates of a GRU.
        merge: How several tensors become one, as the last step: stacked on a new first axis, or summed.
    """

    pattern: str = _IDENTITY_PATTERN
    blocks: tuple[int, tuple[int, ...]] | None = None
    merge: Literal["stack", "sum"] | None = None

    def __call__(self, *values: Value, **lengths: int) -> "WeightTransfer":
        """Binds the rule to stored tensors, and to the lengths of the axes that the pattern cannot infer."""
        return WeightTransfer(self, values, tuple(sorted(lengths.items())))

    def __str__(self) -> str:
        steps = []
        if self.blocks:
            count, kept = self.blocks
            steps.append(f"blocks {kept} of {count}")
        if self.pattern != _IDENTITY_PATTERN:
            steps.append(self.pattern)
        if self.merge:
            steps.append(self.merge)
        return ", ".join(steps) or "as it is"


@dataclass(frozen=True)
class WeightTransfer:
    """A rule together with the stored tensors that it applies to. It gives the contents of one Keras variable."""

    rule: Rule
    values: tuple[Value, ...]
    lengths: tuple[tuple[str, int], ...]

    @property
    def identity(self) -> tuple[object, ...]:
        """A hashable key that is equal for transfers that apply the same rule to the same views of the same tensors."""
        return self.rule, self.lengths, tuple((id(value.source), value.source_axes) for value in self.values)

    def rearrange(self, arrays: Sequence[Array]) -> list[Array]:
        """Applies the layout tags, the blocks and the pattern, but not the merge. These steps only move numbers.

        Args:
            arrays: One array for each of `values`, in the shape that the checkpoint has.
        """
        import einops
        import numpy as np

        parts = []
        for value, array in zip(self.values, arrays, strict=True):
            part = value.apply_tag(array)
            if self.rule.blocks:
                count, kept = self.rule.blocks
                blocks = np.split(part, count)
                part = np.concatenate([blocks[index] for index in kept])
            if self.rule.pattern != _IDENTITY_PATTERN:
                part = einops.rearrange(part, self.rule.pattern, **dict(self.lengths))
            parts.append(part)
        return parts

    def apply(self, arrays: Sequence[Array]) -> Array:
        """Applies the whole rule to one array for each of `values`."""
        import numpy as np

        parts = self.rearrange(arrays)
        return np.stack(parts) if self.rule.merge == "stack" else sum(parts[1:], parts[0])

    def read(self) -> Array:
        """Reads the stored tensors, and returns the variable's contents."""
        return self.apply([value.source.read() for value in self.values])


COPY = Rule()
