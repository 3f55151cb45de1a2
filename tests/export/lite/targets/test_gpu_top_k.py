"""The GPU's top k gives the positions of the stable sort."""

import numpy as np
import pytest
from helpers.pass_checks import cases, removes, unchanged

from transplant.export.lite.targets.gpu_top_k import TOP_K_BY_COUNTING
from transplant.layers.kernels.sorting import sorted_positions

pytestmark = pytest.mark.unit
TIES = np.array([[1, -np.inf, 1, 0, -0.0, np.inf, 1], [-2, -2, -2, -3, -1, -np.inf, -np.inf]], "float32")


@cases(
    router=removes("TopKV2", lambda x: sorted_positions(x, 2, True, 3), (2, 5, 7)),
    ties=removes("TopKV2", lambda x: sorted_positions(x, 1, True, 7), TIES),
    smallest=unchanged(lambda x: sorted_positions(x, 1, False, 2), (3, 7)),
    long_axis=unchanged(lambda x: sorted_positions(x, 1, True, 2), (1, 1001)),
)
def test_top_k(case):
    case.check(TOP_K_BY_COUNTING)
