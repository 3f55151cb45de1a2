"""Swaps the calls in which export would pin a dynamic size for operators that keep it free."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from transplant.capture.stand_ins import STAND_INS

_library = torch.library.Library("transplant", "FRAGMENT")
_library.define("pool(Tensor input, str type, SymInt[] kernel_size, SymInt[] stride) -> Tensor")
_library.impl("pool", lambda input, type, *window: getattr(torch.nn.functional, type)(input, *window), "CPU")
_PLAIN_POOLING = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False, "divisor_override": None}


@torch.library.register_fake("transplant::pool", lib=_library)
def _pooled(input: torch.Tensor, type: str, kernel_size: list[Any], stride: list[Any]) -> torch.Tensor:
    axes = zip(input.shape[-len(stride) :], kernel_size, stride, strict=True)
    return input.new_empty(
        [*input.shape[: -len(stride)], *((length - size) // step + 1 for length, size, step in axes)]
    )


class FreeSizes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name[:-2] in ("avg_pool", "max_pool") and len(args) <= 4:
            given = dict(zip(("input", "kernel_size", "stride", "padding"), args, strict=False)) | kwargs
            window, stride = (
                list(it) if isinstance(it, list | tuple) else [it] * int(name[-2])
                for it in (
                    given["kernel_size"],
                    given["kernel_size"] if given.get("stride") is None else given["stride"],
                )
            )
            is_plain = all(given.get(option, default) == default for option, default in _PLAIN_POOLING.items())
            if is_plain and any(isinstance(it, torch.SymInt) for it in window + stride):
                return torch.ops.transplant.pool(given["input"], name, window, stride)
        return STAND_INS.get(func, func)(*args, **kwargs)
