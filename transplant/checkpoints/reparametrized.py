"""Weights that a file holds in parts: weight_norm, spectral_norm and pruning, in their old and new spellings."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from transplant._support import torch_private
from transplant.errors import CheckpointError

Shape = tuple[int, ...]
_ALIGNED = 0.99  # The cosine between W v and u, where u and v have converged to the singular vectors of W.

# Each method's spellings. The first part has the weight's shape.
_SPELLINGS = {
    "weight_norm": (
        ("{owner}{name}_v", "{owner}{name}_g"),
        ("{owner}parametrizations.{name}.original1", "{owner}parametrizations.{name}.original0"),
    ),
    "spectral_norm": (
        ("{owner}{name}_orig", "{owner}{name}_u", "{owner}{name}_v"),
        (
            "{owner}parametrizations.{name}.original",
            "{owner}parametrizations.{name}.0._u",
            "{owner}parametrizations.{name}.0._v",
        ),
    ),
    "pruning": (("{owner}{name}_orig", "{owner}{name}_mask"),),
}
_PART = re.compile(r"(?<![^.])parametrizations\.([^.]+)\.(?:original[01]?|0\._[uv])\Z|(?<=[^.])_(?:g|v|u|orig|mask)\Z")


@dataclass(frozen=True)
class Fold:
    """`key` is `compute(*parts)`, and each of `respelled` is another name of one part."""

    key: str
    method: str
    axis: int
    parts: tuple[str, ...]
    respelled: dict[str, str]
    compute: Callable[..., torch.Tensor]


def whole_key(key: str) -> str:
    """The key of the weight that `key` would be a part of, or else `key`."""
    return _PART.sub(lambda part: part[1] or "", key)


def find_folds(shapes: Mapping[str, Shape], transposed: Collection[str]) -> Iterator[Fold]:
    for key in dict.fromkeys(map(whole_key, shapes)):
        if key in shapes:
            continue
        owner, dot, name = key.rpartition(".")
        for method, templates in _SPELLINGS.items():
            spellings = [tuple(part.format(owner=owner + dot, name=name) for part in row) for row in templates]
            parts = next((row for row in spellings if all(part in shapes for part in row)), ())
            axis = _axis(method, [shapes[part] for part in parts], key in transposed) if parts else None
            if axis is not None:
                respelled = {new: old for row in spellings if row != parts for new, old in zip(row, parts, strict=True)}
                yield Fold(key, method, axis, parts, respelled, partial(_COMPUTE[method], axis=axis))
                break


def _axis(method: str, shapes: list[Shape], transposed: bool) -> int | None:
    """The `dim` that the method was applied with (-1: the whole tensor), or None where these are not its parts."""
    weight, *others = shapes
    axes = range(len(weight))
    if 0 in weight:
        return None
    if method == "pruning":
        return -1 if others == [weight] else None
    if method == "weight_norm":
        kept = (axis for axis in axes if others[0] == tuple(weight[i] if i == axis else 1 for i in axes))
        return next(kept, None) if others[0] else -1
    size = torch.Size(weight).numel()
    fitting = [axis for axis in axes if others == [(weight[axis],), (size // weight[axis],)]]
    if int(transposed) in fitting:
        return int(transposed)
    return fitting[0] if len(fitting) == 1 else None


def _weight_norm(direction: torch.Tensor, length: torch.Tensor, axis: int) -> torch.Tensor:
    return torch_private.weight_norm(direction, length, axis)


def _spectral_norm(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor, axis: int) -> torch.Tensor:
    """In eval mode the stored vectors are used as they are, with no power iteration."""

    def image(along: int) -> torch.Tensor:
        return torch.mv(weight.movedim(along, 0).reshape(len(left), -1), right)

    # Where axes are equally long, the shapes do not tell `dim`. The singular vectors of a trained weight do.
    for other in range(weight.ndim):
        if other != axis and weight.shape[other] == len(left):
            own, rival = (torch.cosine_similarity(left, image(along), dim=0) for along in (axis, other))
            if rival > _ALIGNED > own:
                raise CheckpointError(
                    f"Its spectral norm seems to have dim={other}, not the default of {axis}. A checkpoint does not "
                    "record that: name the model's class as 'source' in the config."
                )
    return weight / torch.dot(left, image(axis))


def _pruning(weight: torch.Tensor, mask: torch.Tensor, axis: int) -> torch.Tensor:
    return weight * mask


_COMPUTE: dict[str, Callable[..., torch.Tensor]] = {
    "weight_norm": _weight_norm,
    "spectral_norm": _spectral_norm,
    "pruning": _pruning,
}
