"""Graphs of builtins are written as files that LiteRT runs."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from helpers.builtin_graphs import dense, floats, graph_of, noise, run_graph, unary

from transplant.export.ir.graph import InferenceGraph
from transplant.export.lite.builtin_node import BuiltinOptions, builtin_value
from transplant.export.lite.runtime import signatures
from transplant.export.lite.serialize import flatbuffer
from transplant.export.lite.serialize.flatbuffer import SignatureGraph, content_of
from transplant.export.lite.serialize.summary import describe_file, operators
from transplant.export.lite.serialize.variables import StateVariables

pytestmark = pytest.mark.unit
KERNEL = noise(33, 33)


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "model.tflite"
    signatures.close_file()


def two_dense_layers():
    x = floats(None, 33)
    return graph_of(x, dense(dense(x, KERNEL), KERNEL.copy()))


def test_equal_weights_share_one_aligned_buffer():
    content = content_of(two_dense_layers())
    assert content.count(KERNEL.tobytes()) == 1 and content.index(KERNEL.tobytes()) % 16 == 0
    assert [name for name, _, _ in operators(content)] == ["FULLY_CONNECTED", "FULLY_CONNECTED"]


def test_a_dynamic_length_can_be_resized():
    x = noise(5, 33)
    np.testing.assert_allclose(run_graph(two_dense_layers(), x), (x @ KERNEL.T + 1) @ KERNEL.T + 1, atol=1e-3)


def test_large_weights_lie_after_the_flatbuffer(path, monkeypatch):
    graph, x = two_dense_layers(), noise(2, 33)
    monkeypatch.setattr(flatbuffer, "MAX_INLINE_WEIGHT_BYTES", 100)
    flatbuffer.save(path, [SignatureGraph("key", graph, ["x"], ["y"])], {})
    (offset,) = [
        buffer.offset for buffer in schema.ModelT.InitFromPackedBuf(path.read_bytes()).buffers if buffer.offset
    ]
    assert offset % 16 == 0 and path.read_bytes()[offset:] == KERNEL.tobytes()
    np.testing.assert_allclose(signatures.run_file(path, "key", {"x": x})["y"], run_graph(graph, x), atol=1e-4)


def test_state_is_kept_between_calls_until_it_is_reset(path):
    x, state, variables = floats(1), floats(1), StateVariables()
    total = builtin_value("ADD", [x, state], "float32", (1,), "sum", BuiltinOptions("Add", {}))
    graph = InferenceGraph([x, state], [unary("NEG", total), total])
    graph = variables.keep_state_inside(graph, ["x", "total"], [np.array([10.0])])
    in_file = [SignatureGraph("add", graph, ["x"], ["y"]), SignatureGraph("reset", variables.reset_graph, [], [])]
    flatbuffer.save(path, in_file, {})

    def add_one():
        return signatures.run_file(path, "add", {"x": np.ones(1, "float32")})["y"].item()

    assert [add_one(), add_one()] == [-11, -12]
    signatures.run_file(path, "reset", {})
    assert add_one() == -11


def test_the_description_counts_operators():
    assert describe_file(1234, two_dense_layers()) == "1.2 kB, 2 operators: FULLY_CONNECTED x2"
