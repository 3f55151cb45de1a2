"""PyTorch's own samples for each operator, in float32, with every tensor as an input of fixed shape."""

import copy
import fnmatch
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.testing._internal import common_methods_invocations as invocations
from torch.utils import _pytree as pytree

import transplant
from transplant.export.noise_injection import injected_noise
from transplant.reference.draws import NoiseInjection

SAMPLES_PER_OPERATOR = 3
TOLERANCE = 1e-4  # of the largest finite value of an output
# What is left out: the reason, and patterns for the names. Matrix factorizations and special functions stay in
# where PyTorch lists them outside `linalg` and `special`.
EXCLUDED = {
    "a loss": "*_loss nn.functional.*cross_entropy* nn.functional.kl_div",
    "random sampling": (
        "bernoulli cauchy exponential geometric log_normal multinomial normal normal.* rand_like randint randint_like "
        "randn randn_like uniform pca_lowrank svd_lowrank"
    ),
    "sparse": "sparse.* to_sparse",
    "linalg": "linalg.*",
    "special": "special.*",
    "a backward pass": "*_backward *_backward_data",
    "uninitialised memory": "empty empty_* new_empty new_empty_strided",
    "runs only on CUDA": "jiterator_*",
}


def exclusion(name: str) -> str | None:
    """Why the operator is left out."""
    pairs = ((reason, pattern) for reason, patterns in EXCLUDED.items() for pattern in patterns.split())
    return next((reason for reason, pattern in pairs if fnmatch.fnmatchcase(name, pattern)), None)


OPERATORS = {
    op.full_name: op
    for op in invocations.op_db
    if torch.float32 in op.supported_dtypes("cpu") and not exclusion(op.full_name)
}


def names() -> list[str]:
    return list(OPERATORS)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the memory around a view, which a sparse tensor does not have."""
    return copy.deepcopy(tensor) if tensor.layout == torch.strided else tensor.clone()


class Calls(nn.Module):
    """Calls an operator once for each sample. A Python result, such as that of `equal`, becomes a tensor."""

    def __init__(self, op: Any, samples: list[Any]) -> None:
        super().__init__()
        leaves, structure = pytree.tree_flatten([(it.input, it.args, it.kwargs) for it in samples])
        places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
        self.example = lambda: [_copy(leaves[place].detach()) for place in places] or [torch.zeros(1)]

        def results(tensors: tuple[torch.Tensor, ...]) -> list[Any]:
            given = dict(zip(places, tensors, strict=False))
            calls = pytree.tree_unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)], structure)
            return [op(first, *args, **kwargs) for first, args, kwargs in calls]

        self.results = results

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        leaves = (it for it in pytree.tree_leaves(self.results(tensors)) if it is not None)
        return [it if torch.is_tensor(it) else torch.tensor(it) for it in leaves]


def _is_random(op: Any, sample: Any) -> bool:
    """As dropout is while training."""
    calls, before = Calls(op, [sample]), torch.get_rng_state()
    calls(*calls.example())
    return not torch.equal(before, torch.get_rng_state())


def _has_finite_results(op: Any, sample: Any) -> bool:
    """transplant's check fails on an output that has only NaN and infinity, such as the variance of one number."""
    calls = Calls(op, [sample])
    dense = [y for y in calls(*calls.example()) if y.layout == torch.strided and y.dtype != torch.complex32]
    return all(y.isfinite().any() for y in dense if y.numel())


def _chosen_samples(op: Any, dtype: torch.dtype, keeps_random: bool) -> list[Any]:
    torch.manual_seed(0)
    samples = [it for it in list(op.sample_inputs("cpu", dtype)) if keeps_random or not _is_random(op, it)]
    middles = {(2 * part + 1) * len(samples) // (2 * SAMPLES_PER_OPERATOR) for part in range(SAMPLES_PER_OPERATOR)}
    chosen = [samples[index] for index in sorted(middles)]
    return [it for it in chosen if _has_finite_results(op, it)] or chosen


def _compare(got: np.ndarray, expected: torch.Tensor) -> None:
    assert (got.shape, f"torch.{got.dtype}") == (expected.shape, str(expected.dtype)), "the shape or dtype differs"
    if not (expected.is_floating_point() or expected.is_complex()):
        return np.testing.assert_array_equal(got, expected.numpy())
    wanted = expected.to(torch.complex128 if expected.is_complex() else torch.float64).resolve_conj().numpy()
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return np.testing.assert_allclose(got.astype(wanted.dtype), wanted, rtol=0, atol=TOLERANCE * scale)


def _check_samples(op: Any, samples: list[Any]) -> None:
    calls = Calls(op, samples).eval()
    example = calls.example()
    result = transplant.convert(calls, tuple(example), shapes=[None] * len(example))
    arrays = [x.numpy().transpose(axes) for x, axes in zip(calls.example(), result.input_axes, strict=True)]
    with injected_noise(), NoiseInjection():
        outputs = pytree.tree_leaves(result.model(arrays if len(arrays) > 1 else arrays[0]))
        wanted = calls(*calls.example())
    for got, axes, expected in zip(outputs, result.output_axes, wanted, strict=True):
        _compare(np.asarray(got.numpy()).transpose(np.argsort(axes)), expected)


def _refusal(op: Any, samples: list[Any]) -> transplant.TransplantError | None:
    try:
        _check_samples(op, samples)
    except transplant.ParityError:
        raise
    except transplant.TransplantError as problem:
        return problem
    return None


def check(name: str) -> None:
    check_operator(OPERATORS[name], torch.float32)


def check_operator(op: Any, dtype: torch.dtype, keeps_random: bool = False) -> None:
    """All samples in one model. If that is refused, each alone, so that a refusal hides no wrong result."""
    # OpInfo fixes the seed inside a call, which would hide that the call draws numbers.
    with mock.patch.object(
        invocations, "wrapper_set_seed", lambda function, *args, **kwargs: function(*args, **kwargs)
    ):
        samples = _chosen_samples(op, dtype, keeps_random)
        if refusal := _refusal(op, samples):
            alone = [_refusal(op, [sample]) for sample in samples] if len(samples) > 1 else []
            raise next(filter(None, alone), refusal)
