"""Models that PyTorch has quantized already, as fake quantization on the same scales."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from transplant.errors import UnsupportedError

FakeQuantize = Callable[[Tensor, float, int, int, int], Tensor]
_DYNAMIC_LINEAR = "torch.ao.nn.quantized.dynamic.modules.linear.Linear"
_PACKED = ("torch.ao.nn.quantized.modules.", "torch.ao.nn.quantized.dynamic.", "torch.ao.nn.intrinsic.quantized.")
_PACKED_WEIGHTS = ("_packed_params", "_all_weight_values")
_SMALLEST_SCALE = 6.1e-5  # that PyTorch chooses


class DynamicLinear(nn.Linear):
    """What `quantize_dynamic` makes of a Linear: it rounds each input to 7 bits, over the range of the whole batch."""

    def __init__(self, packed: nn.Module) -> None:
        weight, bias = packed.weight(), packed.bias()
        super().__init__(packed.in_features, packed.out_features, bias is not None, device="meta")
        self.rounds_inputs, self.weight = weight.is_quantized, nn.Parameter(weight.dequantize())
        self.bias = None if bias is None else nn.Parameter(bias.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        if self.rounds_inputs:
            low, high = x.amin().clamp(max=0).detach(), x.amax().clamp(min=0).detach()
            scale = ((high - low) / 127).clamp(min=_SMALLEST_SCALE)
            x = torch.fake_quantize_per_tensor_affine(x, scale, (-low / scale).round().int(), 0, 255)
        return super().forward(x)


def float_twin(module: nn.Module) -> nn.Module:
    """The module itself, unless it holds packed integer weights."""
    path = f"{type(module).__module__}.{type(module).__name__}"
    if not path.startswith(_PACKED) or not any(hasattr(module, name) for name in _PACKED_WEIGHTS):
        return module
    if path == _DYNAMIC_LINEAR:
        twin = DynamicLinear(module)
        probe = torch.randn(3, twin.in_features, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            expected = module(probe)
            if (twin(probe) - expected).abs().median() <= 1e-5 * expected.abs().max():  # a tie may round either way
                return twin
    raise UnsupportedError(
        f"{path} computes in PyTorch's own integer kernels, which are not reproduced. Convert the model as it was "
        "before PyTorch's `convert` or `quantize_dynamic`, with any observers off, and quantize the .tflite file."
    )


def pt2e_override(func: object, fake_quantize: FakeQuantize) -> Callable[..., Tensor] | None:
    """For the operators of a model that went through `convert_pt2e`."""

    def quantize(x: Tensor, scale: float, zero: int, low: int, high: int, dtype: torch.dtype) -> Tensor:
        rounded = fake_quantize(x, scale, zero, low, high)
        steps = ((rounded / scale).round() + zero).to(dtype)
        steps.stands_for = (scale, zero), rounded
        return steps

    def dequantize(steps: Tensor, scale: float, zero: int, *_: object, out_dtype: torch.dtype | None = None) -> Tensor:
        grid, rounded = getattr(steps, "stands_for", (None, steps))
        return (rounded if grid == (scale, zero) else (steps.float() - zero) * scale).to(out_dtype or torch.float32)

    def dequantize_channels(
        steps: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *_: object, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        along = [-1 if own == axis % steps.ndim else 1 for own in range(steps.ndim)]
        centred = steps.float() if zeros is None else steps.float() - zeros.float().reshape(along)
        return (centred * scales.float().reshape(along)).to(out_dtype or torch.float32)

    known: dict[str, Callable[..., Tensor]] = {
        "quantize_per_tensor": quantize,
        "dequantize_per_tensor": dequantize,
        "dequantize_per_channel": dequantize_channels,
    }
    return known.get(str(func).removeprefix("quantized_decomposed.").removesuffix(".default"))
