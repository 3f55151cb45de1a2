"""Runs the model for real, and refuses one that keeps state: a single call's parity could not see that."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from transplant.capture import places
from transplant.capture.flat import Flat, Path
from transplant.errors import TransplantError, UnsupportedError, first_line
from transplant.nested import leaves


def written_error(name: str, place: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"forward writes '{name}'{place and f' at {place}'}. A Keras model would lose that state. "
        "Make it an input and an output of the model, or write it only while training."
    )


class _WriteGuard(TorchDispatchMode):
    """Stops a write before it happens, since the parameters are still the caller's."""

    supports_higher_order_operators = True

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        named = (*model.named_parameters(), *model.named_buffers())
        self.names = {_memory(tensor): name for name, tensor in named if tensor.numel()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema: Any = getattr(func, "_schema", None)
        # An observer declares writes even when it is off. Its buffers are our own copies, compared after the run.
        writes = schema and schema.is_mutable and schema.name != "aten::_fused_moving_avg_obs_fq_helper"
        for index, argument in enumerate(schema.arguments if writes else ()):
            if argument.alias_info and argument.alias_info.is_write:
                for tensor in leaves(args[index] if index < len(args) else kwargs.get(argument.name), torch.Tensor):
                    if name := self.names.get(_memory(tensor)):
                        raise written_error(name, places.describe(places.model_frames()))
        return func(*args, **kwargs)


def _memory(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())


@torch.no_grad()
def run_watched(flat: Flat, example: Sequence[torch.Tensor]) -> list[tuple[Path, Any]]:
    buffers = {name: buffer.clone() for name, buffer in flat.model.named_buffers()}
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]), _WriteGuard(flat.model):
            runs = [flat.results([x.clone() for x in example]) for _ in range(2)]
    except TransplantError:
        raise
    except Exception as problem:
        place = places.of_error(problem)
        raise TransplantError(
            f"The PyTorch model fails on the example inputs{place and f' at {place}'}: {first_line(problem)}"
        ) from None
    for name, buffer in flat.model.named_buffers():
        if name not in buffers or not _same(buffer, buffers[name]):
            raise written_error(name)
    tensors = [list(leaves(run, torch.Tensor)) for run in runs]
    if len(tensors[0]) != len(tensors[1]) or not all(map(_same, *tensors)):
        raise UnsupportedError(
            "In eval mode the model gives other results on a second call with the same inputs: it draws random "
            "numbers, or keeps state in an attribute. Make the noise or the state an input of the model."
        )
    return runs[0]
