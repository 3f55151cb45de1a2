"""An override accepts every way to call its real function."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from transplant.capture.overrides.functions import FunctionOverrides
from transplant.capture.overrides.random_numbers import draws_routed_to_torch
from transplant.errors import UnsupportedError

pytestmark = pytest.mark.unit
X = torch.arange(24.0).reshape(2, 3, 4).sin()
IDS = X.argsort(1)


def into(out, function, *args):
    function(*args, out=out)
    return out


CALLS = {
    "diff": lambda: torch.diff(x=X, axis=1, out=None),
    "diff method": lambda: X.diff(axis=0, prepend=X),
    "diff out": lambda: into(torch.empty(2, 3, 3), torch.diff, X),
    "take_along_dim": lambda: torch.take_along_dim(a=X, indices=IDS, axis=1, out=None),
    "take_along_dim out": lambda: into(torch.empty(2, 3, 4), torch.take_along_dim, X, IDS, 1),
    "one_hot": lambda: F.one_hot(input=IDS, num_classes=4),
    "cov": lambda: torch.cov(x=X[0], correction=0),
    "corrcoef": lambda: torch.corrcoef(input=X[0]),
    "where": lambda: (torch.where(condition=X > 0), torch.where(X > 0, x=X, other=0.0)),
    "linspace": lambda: torch.linspace(start=0, end=1, steps=3, out=None),
    "meshgrid": lambda: torch.meshgrid([X[0, 0], X[0, :, 0]], indexing="xy"),
    "avg_pool": lambda: F.avg_pool1d(x=X, kernel_size=2, stride=[]),
    "adaptive_avg_pool": lambda: F.adaptive_avg_pool1d(x=X, output_size=2),
    "as_strided": lambda: torch.as_strided(x=X, size=(2,), stride=(5,)),
    "as_strided_copy out": lambda: into(torch.empty(2), torch.as_strided_copy, X.mT, (2,), (5,)),
    "to_dense": lambda: X.to_dense(torch.float64, masked_grad=True),
    "sparse": lambda: torch.sparse.mm(sparse=torch.sparse_coo_tensor([[0, 0], [1, 1]], [1.0, 2], (2, 3)), dense=X[0]),
    "empty sparse": lambda: torch.sparse_coo_tensor(size=(2, 3), dtype=torch.int32).to_dense(),
    "fake_quantize": lambda: torch.fake_quantize_per_channel_affine(
        x=X, scale=torch.tensor([0.1, 0.2]), zero_point=torch.zeros(2).int(), axis=0, quant_min=-4, quant_max=3
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_what_the_real_function_gives(name):
    with FunctionOverrides():
        result = CALLS[name]()
    torch.testing.assert_close(result, CALLS[name]())


DRAWS = {
    "randint with a dtype": lambda: np.random.randint(2, 5, size=(2, 3), dtype=np.uint8),
    "one integer with a dtype": lambda: np.random.randint(5, dtype=np.int32),
    "one integer": lambda: np.random.randint(low=2, high=5, dtype=int),
    "uniform between lists": lambda: np.random.uniform([0, 1], (2, 3)),
    "normal around a tuple": lambda: np.random.normal(loc=(0, 1, 2), scale=[[1], [2]]),
    "gauss": lambda: random.gauss(sigma=2),
    "randrange": lambda: random.randrange(3, stop=9, step=2),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_comes_from_pytorch_and_has_the_real_type_and_shape(name):
    results = []
    for _ in range(2):
        with torch.random.fork_rng([]), draws_routed_to_torch([]):
            torch.manual_seed(0)
            before = torch.get_rng_state()
            results.append(DRAWS[name]())
            assert not torch.equal(before, torch.get_rng_state())
    real = DRAWS[name]()
    assert type(results[0]) is type(real)
    assert (np.shape(results[0]), np.result_type(results[0])) == (np.shape(real), np.result_type(real))
    np.testing.assert_array_equal(*results)


def test_randint_between_arrays_is_refused():
    with draws_routed_to_torch([]), pytest.raises(UnsupportedError, match="arrays as bounds"):
        np.random.randint([1, 2], 9)
