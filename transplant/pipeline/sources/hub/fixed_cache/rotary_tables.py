"""Makes a model look the cosines and sines of its rotary embedding up in tables, with a row for each cache position.

A GPU computes in float16 by default. There the angle `position * frequency` is off by up to a quarter of a radian at
position 1,000, whereas its cosine, computed beforehand, keeps three digits.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from transplant._support.trees import map_leaves

_POSITIONS = "position_ids"


@contextlib.contextmanager
def rotary_tables(model: nn.Module, positions: Tensor, context: int) -> Iterator[None]:
    """Inside the block, a rotary module that gets these very `positions` is run on all positions, and then indexed.

    That run reads only constants, so the converted model holds its results.
    """
    rows = positions[0]

    def look_up(forward: Callable[..., object], *args: object, **kwargs: object) -> object:
        call = inspect.signature(forward).bind(*args, **kwargs)
        if call.arguments.get(_POSITIONS) is not positions:
            return forward(*args, **kwargs)
        call.arguments[_POSITIONS] = torch.arange(context)[None]
        # Quantization rounds only the tables that are indexed along axis 0, so these stay exact.
        return map_leaves(forward(*call.args, **call.kwargs), Tensor, lambda table: table.index_select(1, rows))

    with contextlib.ExitStack() as patches:
        for module in model.modules():
            if type(module).__name__.endswith("RotaryEmbedding") and "forward" not in vars(module):
                vars(module)["forward"] = functools.partial(look_up, module.forward)
                patches.callback(vars(module).pop, "forward")
        yield
