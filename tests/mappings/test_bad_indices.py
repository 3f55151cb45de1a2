"""An index that PyTorch rejects fails in every format, and one that it accepts gives its result."""

import keras
import pytest
import torch
import torch.nn.functional as F
from helpers.conversion_checks import Net, assert_same, converted, custom_layers, keras_outputs, torch_outputs
from helpers.export_checks import GRAPH_FILES, lite_operators, written
from torch import nn

from transplant.errors import TransplantError
from transplant.export.runner import keras_runner

LENGTH = 5
# Around both ends, and those that narrowing or a multiplication by the row's width would bring into range.
TRIED = [LENGTH, -1, -LENGTH, -LENGTH - 1, 2**32 + 1, 2**62]
FIRST_ROW = torch.tensor([0, 0])  # past its end lies another row, not the end of the tensor
USES = {
    "table": lambda m, x, at: m.table(at),
    "computed_table": lambda m, x, at: F.embedding(at, x.T),
    "bags": lambda m, x, at: m.bags(at[None]),
    "offsets": lambda m, x, at: F.embedding_bag(torch.tensor([1, 0, 3, 2]), x.T, at.cumsum(0) - 1),
    "index": lambda m, x, at: x[:, at],
    "two_axes": lambda m, x, at: x[FIRST_ROW, at],
    "index_select": lambda m, x, at: x.index_select(1, at),
    "gather": lambda m, x, at: x.gather(1, at[None]),
    "take": lambda m, x, at: x[1].take(at),
    "take_along_axis": lambda m, x, at: x.take_along_dim(at[None], 1),
    "take_along_flat": lambda m, x, at: x[1].take_along_dim(at),
    "one_hot": lambda m, x, at: F.one_hot(at, LENGTH),
    "index_put": lambda m, x, at: x.index_put((FIRST_ROW, at), x[1, :2]),
    "index_add": lambda m, x, at: x.index_add(1, at, x[:, :2]),
    "index_fill": lambda m, x, at: x.index_fill(1, at, -2.0),
    "put": lambda m, x, at: x[1].put(at, x[0, :2]),
    "scatter": lambda m, x, at: x.scatter(1, at[None], x[1:]),
}


def runners(model, folder):
    files = {name: written(model, folder / name)[0] for name in ["model.keras", *GRAPH_FILES]}
    names = [x.name for x in model.inputs], model.output_names
    return files | {"model.keras": keras_runner(files["model.keras"].model, *names, as_graph=True)}  # quicker


def assert_as_in_pytorch(model, files, inputs, case):
    arrays = [x.numpy() for x in inputs]
    try:
        expected = torch_outputs(model, inputs)
    except (IndexError, RuntimeError):
        for name, runner in files.items():
            with pytest.raises(TransplantError, match="fails on inputs"):
                runner(arrays)
                pytest.fail(f"{name} accepts {case}")
    else:
        for runner in files.values():
            assert_same(runner(arrays), expected)


def test_each_use_of_an_index(tmp_path):
    """One model, with a row of indices for each use, so that each is tried alone."""
    model = Net(
        lambda m, x, indices: [use(m, x, indices[row]) for row, use in enumerate(USES.values())],
        table=nn.Embedding(LENGTH, 4),
        bags=nn.EmbeddingBag(LENGTH, 4),
    )
    x, valid = torch.randn(3, LENGTH), torch.tensor([[1, LENGTH - 1]] * len(USES))
    files = runners(converted(model, x, valid, shapes=[x.shape, valid.shape]).model, tmp_path)
    for row, name in enumerate(USES):
        for index in TRIED:
            indices = valid.clone()
            indices[row, 0 if name == "offsets" else 1] = index
            assert_as_in_pytorch(model, files, [x, indices], f"{index} in {name}")


def test_the_bounds_follow_a_dynamic_axis(tmp_path):
    model = Net(lambda m, x, at: (x.gather(1, at), x.scatter_add(1, at, x)))
    example = torch.randn(3, 7), torch.tensor([[1], [0], [1]])
    files = runners(converted(model, *example, shapes=[["batch", "length"], ["batch", 1]]).model, tmp_path)
    for length, index in [(9, 8), (4, 4), (4, -1)]:
        assert_as_in_pytorch(model, files, [torch.randn(2, length), torch.tensor([[index], [0]])], index)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_a_guarded_table_stays_stock_and_is_one_gather(dtype, tmp_path):
    rows = 3001  # more than half precision can count
    model = nn.Sequential(nn.Embedding(rows, 3), nn.Linear(3, 2))
    ids = torch.tensor([[0, 2999, 7], [257, 3000, 2049]], dtype=dtype)
    result = converted(model, ids)
    assert not custom_layers(result.model) and type(result.model.get_layer("0")) is keras.layers.Embedding
    files = runners(result.model, tmp_path)
    assert lite_operators(tmp_path / "model.tflite") == ["GATHER", "FULLY_CONNECTED"]
    for index in (rows - 1, rows, -1, -rows, torch.iinfo(dtype).min, torch.iinfo(dtype).max):
        assert_as_in_pytorch(model, files, [torch.tensor([[1, index, 2]], dtype=dtype)], index)

    for layer in result.model.layers[: result.model.layers.index(result.model.get_layer("0"))]:
        layer.dtype_policy = "mixed_bfloat16"
    assert_same(keras_outputs(result, [ids]), torch_outputs(model, [ids]))
