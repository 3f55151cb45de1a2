"""Vision towers that take a picture as a list of patches, and its grid as a tensor whose values steer their code."""

import inspect
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from transplant.capture.trace.known_values import Known
from transplant.pipeline.sources.hub.inputs import Given, Inputs, noise, setting
from transplant.pipeline.sources.hub.loading import Pretrained

SIDES = {"grid_height": 16, "grid_width": 16}  # in patches
# By the ending of the argument's name.
_GRIDS: dict[str, Callable[[int, int], torch.Tensor]] = {
    "grid_thw": lambda height, width: torch.tensor([[1, height, width]]),
    "spatial_shapes": lambda *sides: torch.tensor([sides]),
    "target_sizes": lambda *sides: torch.tensor([sides]),
    "pixel_position_ids": lambda *sides: torch.cartesian_prod(*map(torch.arange, sides)).flip(1)[None],
}


def required(source: Pretrained) -> list[str]:
    parameters = inspect.signature(source.model.forward).parameters.values()
    return [one.name for one in parameters if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD]


def fix_grid(source: Pretrained, sizes: Mapping[str, int]) -> dict[str, int]:
    """Binds the model to the grid of one picture, where it needs one. Returns the other sizes."""
    taken = inspect.signature(source.model.forward).parameters.keys()
    names = taken if "input_ids" not in taken else required(source)
    name = next((name for name in names if name.endswith(tuple(_GRIDS))), None)
    if name is None:
        return dict(sizes)
    pooled = setting(source.config, "pooling_kernel_size") or 1
    height, width = (sizes.get(side, usual + -usual % pooled) for side, usual in SIDES.items())
    grid = next(make for ending, make in _GRIDS.items() if name.endswith(ending))(height, width)
    fixed = {name: grid}
    if "pixel_attention_mask" in required(source):
        fixed["pixel_attention_mask"] = torch.ones(1, height * width, dtype=torch.long)
    if "merge_sizes" in required(source):
        fixed["merge_sizes"] = torch.tensor([setting(source.config, "merge_size", "spatial_merge_size") or 1])
    known = {key: x.as_subclass(Known) for key, x in fixed.items()}
    source.model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | known), with_kwargs=True)
    source.patches = height * width
    source.notes.append(
        f"It takes the patches of one picture: {name} is fixed at a grid of {height} by {width}. "
        f"For another, use --size {' and '.join(SIDES)}."
    )
    return {axis: size for axis, size in sizes.items() if axis not in SIDES}


def patches(source: Pretrained) -> Iterator[Inputs]:
    first = next(part for part in source.model.modules() if isinstance(part, nn.Linear | nn.Conv2d | nn.Conv3d))
    patch, name = first.weight.shape[1:], next(iter(inspect.signature(source.model.forward).parameters))
    in_a_row = (1, *patch[:-1], patch[-1] * source.patches)
    for shape in ((source.patches, patch.numel()), (source.patches, *patch), (1, source.patches, *patch), in_a_row):
        yield {name: Given(noise(*shape))}
