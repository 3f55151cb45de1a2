"""A weight that is also read transposed is stored once."""

import numpy as np
import pytest
from helpers.builtin_graphs import RELU, dense, floats, graph_of, noise, ops_of, run_graph

from transplant.export.ir.weights import DistinctArrays
from transplant.export.lite.optimize.tied_weights import tied_weights

pytestmark = pytest.mark.unit
WEIGHT = noise(64, 80)


def autoencoder(shape, first, second):
    x = floats(*shape)
    return graph_of(x, dense(dense(x, first), second, RELU))


def tie(*graphs):
    graph_pass = tied_weights(DistinctArrays())
    for graph in graphs:
        graph_pass.on_graph(graph)


@pytest.mark.parametrize("rank", range(1, 7))
def test_the_numbers_stay_the_same_at_every_rank(rank):
    """Only XNNPACK runs a BATCH_MATMUL of six axes, so a file with one would fail in an app without that delegate."""
    shape = (2, 1, 2, 1, 3, 80)[-rank:]
    graph = autoencoder(shape, WEIGHT, WEIGHT.T.copy())
    expected = run_graph(graph, noise(*shape))
    tie(graph)
    assert ("BATCH_MATMUL" in ops_of(graph)) == (2 <= rank <= 5)
    np.testing.assert_allclose(run_graph(graph, noise(*shape)), expected, atol=1e-3)


@pytest.mark.parametrize(("first", "second"), [(WEIGHT, noise(80, 64, seed=1)), (WEIGHT[:8], WEIGHT[:8].T)])
def test_unrelated_and_small_weights_are_left_alone(first, second):
    tie(graph := autoencoder((2, 80), first, second))
    assert ops_of(graph) == ["FULLY_CONNECTED", "FULLY_CONNECTED"]


def test_a_weight_of_an_earlier_signature_counts():
    x, code = floats(2, 80), floats(2, 64)
    encoder, decoder = graph_of(x, dense(x, WEIGHT)), graph_of(code, dense(code, WEIGHT.T))
    tie(encoder, decoder)
    assert (ops_of(encoder), ops_of(decoder)) == (["FULLY_CONNECTED"], ["BATCH_MATMUL", "ADD"])
