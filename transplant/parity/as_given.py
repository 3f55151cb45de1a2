"""Holds the float32 conversion against a module that computes in another float type."""

import operator

import numpy as np
import torch

from transplant._support.parts import local_scales, loss
from transplant._support.patches import warnings_ignored
from transplant.capture.module.flatten import FlatModule
from transplant.errors import UnsupportedError, first_line
from transplant.parity import measure
from transplant.parity.oracle import Oracle
from transplant.parity.rounding import rounded_to
from transplant.reference import samples
from transplant.reference.sample import Origin, Sample
from transplant.reference.samples import Tensors
from transplant.reference.torch_forms import to_numpy

_MAX_FLIPPED = 0.1


@torch.no_grad()
def run_as_given(flat: FlatModule, inputs: Tensors) -> list[np.ndarray] | str:
    """The outputs, or why there are none. The inputs are tried as they are, then in the weights' type."""
    failure = ""
    for dtype in (None, *flat.prepared.precision.weight_dtypes):
        given = [x.to(dtype, copy=True) if dtype and x.is_floating_point() else x.clone() for x in inputs]
        try:
            with warnings_ignored(), flat.prepared.applied(as_given=True):
                return [to_numpy(y) for y in flat(*given)]
        except Exception as problem:
            failure = first_line(problem)
    return failure


def check_as_given(oracle: Oracle, example: Tensors | None) -> list[str]:
    """Returns notes. `example` is the caller's, where that is of another type than the oracle's."""
    assert oracle.original
    precision, worst = oracle.original.prepared.precision, 0.0
    if not precision.dtypes:
        return []
    coarsest = max(precision.dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    for number, sample in enumerate(oracle.samples[:2]):
        if sample.origin is Origin.RECORDED:
            continue
        own = (
            example if example and not number else list(map(samples.preprocess, oracle.inputs.values(), sample.inputs))
        )
        if number and example:  # both sides get what both types can hold
            own = [x.to(like.dtype) for x, like in zip(own, example, strict=True)]
            inputs = [x.to(like.dtype) for x, like in zip(own, sample.inputs, strict=True)]
            sample = Sample(sample.label, inputs, oracle.run(inputs))
        if isinstance(given := run_as_given(oracle.original, own), str):
            return [
                f"The model {precision}. It is converted and checked in float32 only: as given, it fails ({given})."
            ]
        for name, error, limit in zip(
            oracle.program.graph.outputs, *_errors(oracle, sample, given, coarsest), strict=True
        ):
            worst = max(worst, error)
            if error > limit:
                raise UnsupportedError(
                    f"The model {precision}. In float32, which is what it would be converted to, '{name}' differs on "
                    f"{sample.label} by {error:.1e}, where rounding explains {limit:.1e}. Bring large offsets, such as "
                    "timestamps, near zero before the model, and let no code depend on the dtype. If float32's "
                    "results will do, convert `model.float()`, without autocast."
                )
    return [f"The model {precision}. It is converted in float32, which differs from the model as given by {worst:.1e}."]


@torch.no_grad()
def _errors(
    oracle: Oracle, sample: Sample, given: list[np.ndarray], dtype: torch.dtype
) -> tuple[list[float], list[float]]:
    """Each output's error, and its limit."""
    if dtype == torch.float64:
        errors = [verdict.error for verdict in oracle.judge(sample, given, sample.expected)]
        limits = oracle.tolerances(sample) if max(errors) > measure.TOLERANCE else [measure.TOLERANCE] * len(errors)
    else:
        coarse = map(to_numpy, oracle.program.run_observed(sample.inputs, rounded_to(dtype)))
        noise = [loss(*pair) for pair in zip(sample.expected, coarse, strict=True)]
        errors = [loss(*pair) for pair in zip(sample.expected, given, strict=True)]
        limits = [measure.NOISE_FACTOR * max(loss, torch.finfo(dtype).eps) for loss in noise]
    if any(map(operator.gt, errors, limits)) and oracle.program.has_choices:
        # A flipped choice changes a few numbers much, and lost precision changes most of them.
        pairs = zip(errors, limits, sample.expected, given, strict=True)
        errors = [0.0 if _share_beyond(limit, *pair) < _MAX_FLIPPED else error for error, limit, *pair in pairs]
    return errors, limits


def _share_beyond(limit: float, expected: np.ndarray, got: np.ndarray) -> float:
    if expected.shape != got.shape or not expected.size:
        return float(expected.shape != got.shape)
    if expected.dtype.kind not in "fc":
        return float(np.mean(expected != got))
    return float(np.mean(~np.isclose(got, expected, rtol=0, atol=limit * local_scales(expected), equal_nan=True)))
