"""Operators that stand in, during export, for the functions whose own shape rules pin dynamic sizes."""

from collections.abc import Callable
from typing import Any

import torch

from transplant.capture.indexing_stand_ins import INDEXING_STAND_INS

STAND_INS: dict[Any, Any] = {**INDEXING_STAND_INS}
_library = torch.library.Library("transplant", "FRAGMENT")


def _stand_in(function: Callable[..., Any], shape_rule: Callable[..., Any], **overloads: str) -> None:
    """Defines `transplant::` and the function's name, with the function's own arguments."""
    for overload, arguments in overloads.items():
        name = f"{function.__name__}.{overload}".removesuffix(".default")
        _library.define(f"{name}({arguments}) -> Tensor")
        _library.impl(name, function, "CPU")
        torch.library.register_fake(f"transplant::{name}", shape_rule, lib=_library)
    STAND_INS[function] = getattr(torch.ops.transplant, function.__name__)


def _like_input(input: Any, *_: Any) -> Any:
    return input.new_empty(input.shape)


def _grid(theta: Any, size: list[Any], *_: Any) -> Any:
    return theta.new_empty(theta.shape[0], *size[2:], len(size) - 2)


def _signal(
    input: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    if length is None:
        length = (input.shape[-1] - 1) * (hop_length or n_fft // 4) + (n_fft % 2 if center else n_fft)
    return input.new_empty(*input.shape[:-2], length, dtype=input.dtype if return_complex else input.dtype.to_real())


_stand_in(torch.nn.functional.affine_grid, _grid, default="Tensor theta, SymInt[] size, bool? align_corners=None")
_stand_in(
    torch.istft,
    _signal,
    default="Tensor input, int n_fft, int? hop_length=None, int? win_length=None, Tensor? window=None, "
    "bool center=True, bool normalized=False, bool? onesided=None, SymInt? length=None, bool return_complex=False",
)
_stand_in(
    torch.fake_quantize_per_tensor_affine,
    _like_input,
    tensors="Tensor input, Tensor scale, Tensor zero_point, int quant_min, int quant_max",
    default="Tensor input, float scale, int zero_point, int quant_min, int quant_max",
)
_stand_in(
    torch.fake_quantize_per_channel_affine,
    _like_input,
    default="Tensor input, Tensor scale, Tensor zero_point, int axis, int quant_min, int quant_max",
)
