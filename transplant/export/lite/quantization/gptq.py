"""Rounds a dense layer's kernel to int4 so that the rounding errors cancel on the inputs that the layer really gets.

This is GPTQ (Frantar et al., 2022). With the errors E = kernel - rounded, and the Hessian H = Σ x xᵀ of the inputs, the
layer's output is off by trace(E H Eᵀ). Write H = R Rᵀ with an upper triangular R. Column i of E R then depends only on
the errors of the columns up to i. So the columns are rounded in order, each towards the value that makes its column of
E R zero. That is GPTQ's update, in a form that needs one Cholesky factorization and no inverse.
"""

import numpy as np

from transplant.export.lite.quantization import int4
from transplant.export.lite.quantization.shared import RoundedWeight

# A few thousand tokens give only a rough Hessian, and errors must not be pushed into directions that they have missed.
# So each entry of the diagonal grows by a share of itself. The usual share of the diagonal's mean would be ruled by a
# few outliers. A share of the median is added too, for the channels that were zero on all tokens.
_RELATIVE_DAMPING = 0.1
_MEDIAN_DAMPING = 0.01
_COLUMNS_AT_A_TIME = 64  # The errors of all earlier columns reach this many columns in one matrix product.


def round_with_compensation(kernel: np.ndarray, hessian: np.ndarray) -> RoundedWeight:
    """Round a kernel [out, in] to blocks of int4, given the Hessian [in, in] of its inputs."""
    damped = _damped(hessian)
    importance = np.diag(damped)
    scales = int4.block_scales(kernel, importance)
    order = np.argsort(-importance, kind="stable")  # The columns that come first have the most others to correct them.
    backwards = order[::-1]
    upper = np.linalg.cholesky(damped[np.ix_(backwards, backwards)])[::-1, ::-1]
    corrections = np.ascontiguousarray((upper / np.diag(upper)).T, "float32")  # [column, earlier column]

    columns = np.ascontiguousarray(kernel.T[order])
    scales_by_block = np.ascontiguousarray(scales.T)
    errors = np.zeros_like(columns)
    levels = np.zeros(columns.shape, "int8")  # in the kernel's own order of columns
    for start in range(0, len(order), _COLUMNS_AT_A_TIME):
        group = slice(start, start + _COLUMNS_AT_A_TIME)
        targets = columns[group] + corrections[group, :start] @ errors[:start]
        for step, target in enumerate(targets, start):
            scale = scales_by_block[order[step] // int4.BLOCK_SIZE]
            nearest = int4.nearest_levels((target + corrections[step, start:step] @ errors[start:step]) / scale)
            levels[order[step]] = nearest
            errors[step] = columns[step] - nearest * scale
    relative_error = float(np.linalg.norm(errors)) / max(float(np.linalg.norm(columns)), 1e-30)
    return int4.packed(levels.T, scales, relative_error)


def _damped(hessian: np.ndarray) -> np.ndarray:
    """Return the Hessian in float64, with a mean diagonal of about 1, and positive definite."""
    damped = hessian.astype("float64")
    damped /= max(np.diag(damped).mean(), np.finfo("float64").tiny)
    diagonal = np.diag(damped)
    damped[np.diag_indices_from(damped)] += _RELATIVE_DAMPING * diagonal + _MEDIAN_DAMPING * (np.median(diagonal) or 1)
    return damped
