"""Measures the inputs of a language model's dense layers in PyTorch, and finds the layers that int4 would hurt most.

For int4, the log-probability of tokens that the model samples is differentiated with respect to each dense layer's
output. With that gradient g, an error e in the layer's output adds about `(g · e)² / 2` to the KL divergence. So g
tells which tokens matter for the layer's Hessian, and how much the rounding of each layer costs.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from transplant._support.stages import tracked
from transplant.export.lite.quantization.dense_statistics import DenseStatistics, sample_rows
from transplant.export.lite.quantization.int4 import BLOCK_SIZE
from transplant.pipeline.language.model import LanguageModel, Passage

# This share of the weights that could have 4 bits keeps 8. On SmolLM2, that removes a third of the KL divergence.
_SENSITIVE_SHARE = 0.1
_MATRIX_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)


@dataclass(eq=False)
class _DenseSums:
    """The sums over all tokens so far, for one kernel [out, in]. The last two are None unless it may get int4."""

    kernel: Tensor
    token_count: int = 0
    squared_inputs: Tensor = field(default_factory=lambda: torch.zeros(()))
    hessian: Tensor | None = None
    squared_gradients: Tensor = field(default_factory=lambda: torch.zeros(()))

    def add_gradient(self, inputs: Tensor, gradient: Tensor) -> None:
        """Adds the inputs [token, in] of one call to the Hessian, weighted by the gradient of its output."""
        squares = gradient.reshape(len(inputs), -1).square()
        self.squared_gradients = self.squared_gradients + squares.sum(0)
        if self.hessian is None:
            self.hessian = torch.zeros(inputs.shape[1], inputs.shape[1])
        self.hessian.addmm_((inputs * squares.sum(1, keepdim=True)).T, inputs)

    def rounding_cost(self) -> float:
        """Estimates the KL divergence that int4 adds for each weight, up to a factor that all layers share.

        The squared rounding error in a block is proportional to the square of the block's largest magnitude.
        """
        assert self.hessian is not None
        squared_steps = self.kernel.abs().reshape(len(self.kernel), -1, BLOCK_SIZE).amax(2).square()
        block_importance = self.hessian.diagonal().reshape(-1, BLOCK_SIZE).sum(1)
        row_shares = self.squared_gradients / self.squared_gradients.sum().clamp(min=1e-30)
        return float(row_shares @ squared_steps @ block_importance / self.kernel.numel())


class _ProbedCall(NamedTuple):
    """One call of a dense layer. `probe` is a zero that was added to its output, so it has the output's gradient."""

    sums: _DenseSums
    inputs: Tensor
    probe: Tensor


class _DenseObserver(TorchFunctionMode):
    """Sees every product of an activation with a matrix of the model's weights, whichever module computes it.

    Args:
        weights: The memory of all the model's parameters.
        probed_weights: The memory of those whose Hessian is wanted.
    """

    def __init__(self, weights: set[int], probed_weights: set[int]) -> None:
        super().__init__()
        self._weights = weights
        self._probed_weights = probed_weights
        self.sums: dict[Hashable, _DenseSums] = {}
        self.calls: list[_ProbedCall] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is nn.functional.linear and len(args) >= 2:
            return self._observe(args[0], args[1], output)
        operands = args[1:] if func is torch.addmm else args
        if (func is torch.addmm or func in _MATRIX_PRODUCTS) and len(operands) == 2 and operands[1].ndim == 2:
            return self._observe(operands[0], operands[1].T, output)
        return output

    def _observe(self, x: Tensor, kernel: Tensor, output: Tensor) -> Tensor:
        memory = _memory_of(kernel)
        if kernel.ndim != 2 or memory not in self._weights or not x.numel():
            return output
        key = kernel.data_ptr(), kernel.shape, kernel.stride()
        sums = self.sums.setdefault(key, _DenseSums(kernel.detach()))
        inputs = x.detach().reshape(-1, x.shape[-1])
        sums.token_count += len(inputs)
        sums.squared_inputs = sums.squared_inputs + inputs.square().sum(0)
        if memory not in self._probed_weights or kernel.shape[1] % BLOCK_SIZE:
            return output
        probe = torch.zeros_like(output, requires_grad=True)
        self.calls.append(_ProbedCall(sums, inputs.clone(), probe))  # The model may later write into its input.
        return output + probe


def measure_dense_layers(
    model: LanguageModel, passages: Sequence[Passage], for_int4: bool, has_real_inputs: bool
) -> list[DenseStatistics]:
    """Runs the original on the passages, and returns the statistics of each dense layer that they reach.

    Args:
        for_int4: Whether to measure Hessians. The output head and the most sensitive layers get none.
        has_real_inputs: Whether an encoder gets real inputs. Its Hessians on made-up ones would be misleading.
    """
    module = model.source.model
    with model.running():
        weights = _memories_in(module)
        probed = weights - _memories_in(module.get_output_embeddings()) - _memories_in(module.get_input_embeddings())
        if not has_real_inputs:
            probed -= _memories_in(module.get_encoder())
        observer = _DenseObserver(weights, probed if for_int4 else set())
        for passage in tracked(passages, "passages"):
            with torch.set_grad_enabled(for_int4):
                with observer:
                    logits = model.logits(passage)
                if observer.calls:
                    _add_gradients(observer.calls, logits)
            observer.calls.clear()
        layers = [sums for sums in observer.sums.values() if sums.squared_inputs.isfinite().all()]
        _drop_hessians_of_sensitive_layers(layers)
        return list(map(_to_statistics, layers))


def _memory_of(tensor: Tensor) -> int:
    """Returns an address that a parameter shares with its slices and its transpose."""
    return int(tensor.untyped_storage().data_ptr())


def _memories_in(module: nn.Module | None) -> set[int]:
    return set() if module is None else set(map(_memory_of, module.parameters()))


def _add_gradients(calls: list[_ProbedCall], logits: Tensor) -> None:
    """Samples a token at each position, and adds the gradients of their log-probabilities to the layers' sums."""
    sampled = torch.multinomial(logits.detach().softmax(-1), 1)[:, 0]
    loss = nn.functional.cross_entropy(logits, sampled, reduction="sum")
    gradients = torch.autograd.grad(loss, [call.probe for call in calls], allow_unused=True)
    for call, gradient in zip(calls, gradients, strict=True):
        if gradient is not None and gradient.isfinite().all():
            call.sums.add_gradient(call.inputs, gradient)


def _drop_hessians_of_sensitive_layers(layers: list[_DenseSums]) -> None:
    """Takes the Hessians from the layers whose rounding costs most for each weight, so that they keep 8 bits."""
    candidates = [layer for layer in layers if layer.hessian is not None]
    remaining = _SENSITIVE_SHARE * sum(layer.kernel.numel() for layer in candidates)
    for layer in sorted(candidates, key=_DenseSums.rounding_cost, reverse=True):
        if layer.kernel.numel() <= remaining:
            remaining -= layer.kernel.numel()
            layer.hessian = None


def _to_statistics(sums: _DenseSums) -> DenseStatistics:
    return DenseStatistics(
        shape=tuple(sums.kernel.shape),
        sampled_rows=sample_rows(sums.kernel.numpy()),
        input_rms=(sums.squared_inputs / sums.token_count).sqrt().numpy(),
        hessian=None if sums.hessian is None else sums.hessian.numpy(),
    )
