"""Layout tags, the policies that edit them, and type promotion. NumPy's own transposes are the reference."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from transplant.registry.dtypes import DTYPES, result_type
from transplant.registry.layout import along, any_order, channels_last, count_axes_to_tile, last_axis_last, torch_order
from transplant.registry.sizes import Size
from transplant.registry.values import Value

pytestmark = pytest.mark.unit


class Computed:
    """Takes the place of a Keras tensor."""

    def __init__(self, *shape, dtype="float32"):
        self.shape = shape
        self.dtype = dtype


def image():
    """Returns PyTorch's (2, 3, 5, 7), stored channels-last."""
    return Value(Computed(2, 5, 7, 3), (0, 3, 1, 2), image=True)


@settings(max_examples=50)
@given(st.randoms(use_true_random=False))
def test_editing_a_tag_is_editing_the_array(random):
    source = expected = np.arange(24).reshape(2, 1, 3, 4)
    value = Value.constant(source)
    for edit in random.choices(["permute", "unsqueeze", "squeeze"], k=5):
        if edit == "permute":
            order = random.sample(range(value.rank), value.rank)
            assert value.permute(order).unpermute(order).source_axes == value.source_axes
            value, expected = value.permute(order), expected.transpose(order)
        elif edit == "unsqueeze":
            axis = random.randint(-value.rank - 1, value.rank)
            value, expected = value.unsqueeze(axis), np.expand_dims(expected, axis)
        elif 1 in expected.shape:
            axis = expected.shape.index(1)
            value, expected = value.squeeze(axis), expected.squeeze(axis)
    assert value.shape == expected.shape
    np.testing.assert_array_equal(value.apply_tag(source), expected)
    np.testing.assert_array_equal(value.undo_tag(expected), source)
    np.testing.assert_array_equal(expected.transpose(value.order).ravel(), source.ravel())


def test_an_added_axis_follows_the_one_before_it_unless_that_breaks_channels_last():
    gate = Value(Computed(2, 3), (0, 1, None, None))
    assert gate.order == (0, 1, 2, 3)
    assert Value(gate.source, gate.source_axes, image=True).order == (0, 2, 3, 1)


def test_a_dynamic_length_is_read_from_the_stored_axis():
    source = Computed(2, None, 3)
    assert Value(source, (0, 2, 1)).shape == (2, 3, Size.of_axis(source, 1))


def test_channels_last_adds_and_removes_a_missing_batch_axis():
    call = channels_last.present({"input": Value.of(Computed(3, 5, 7))}, 2)
    assert call.arguments["input"].shape == (1, 5, 7, 3)
    assert call.restore(Value.of(Computed(1, 4, 6, 8))).shape == (8, 4, 6)


def test_broadcasting_follows_the_computed_operand():
    call = any_order.present({"input": Value.constant(np.zeros((3, 1, 1))), "other": image()}, None)
    assert call.arguments["other"].has_identity_tag
    assert call.arguments["input"].shape == (1, 1, 3)
    assert call.restore(call.arguments["other"]).source_axes == image().source_axes


def test_axis_arguments_are_remapped_and_a_reduced_result_is_restored():
    call = along("dim").present({"input": image(), "dim": [-1]}, None)
    assert call.arguments["input"].has_identity_tag
    assert call.arguments["dim"] == [2]
    assert call.restore(Value.of(Computed(2, 5, 3))).shape == (2, 3, 5)


def test_without_an_axis_the_order_is_free_only_if_the_mapping_says_so():
    arguments = {"input": image(), "dim": None}
    assert along("dim").present(arguments, None).order == (0, 1, 2, 3)
    assert along("dim", whole=True).present(arguments, None).order == (0, 2, 3, 1)


def test_a_linear_layer_takes_any_order_that_ends_in_the_last_axis():
    assert last_axis_last.present({"input": Value(Computed(5, 2, 3), (1, 0, 2))}, None).order == (1, 0, 2)
    assert last_axis_last.present({"input": image()}, None).order == (0, 1, 2, 3)


def test_which_results_count_as_images():
    result, vector = Value.of(Computed(2, 3, 5)), Value.of(Computed(2, 3))
    assert channels_last.mark_image(result, {}).image
    assert any_order.mark_image(result, {"input": image()}).image
    assert not any_order.mark_image(vector, {"input": image()}).image
    assert not torch_order.mark_image(result, {"input": image()}).image


def test_only_too_many_broadcast_runs_need_tiling():
    assert count_axes_to_tile([(2, 1, 2, 1, 2), (1, 2, 1, 2, 1)]) == 0
    assert count_axes_to_tile([(2, 2, 2, 2, 1, 1), (1, 1, 1, 1, 2, 2)]) == 0
    assert count_axes_to_tile([(2, 1, 2, 1, 2, 1), (1, 2, 1, 2, 1, 2)]) == 2
    dynamic = [Value.of(Computed(*[None] * 6)).shape for _ in range(2)]
    assert count_axes_to_tile(dynamic) == 2


@pytest.mark.parametrize("shape", [(2,), ()])
def test_promotion_agrees_with_pytorch(shape):
    real = [dtype for dtype in DTYPES if "complex" not in dtype]
    for one, other in itertools.product(real, repeat=2):
        value, tensor = Value.of(Computed(2, dtype=one)), torch.zeros(2, dtype=getattr(torch, one))
        expected = torch.result_type(tensor, torch.zeros(shape, dtype=getattr(torch, other)))
        assert f"torch.{result_type(value, Value.of(Computed(*shape, dtype=other)))}" == str(expected)
        for number in (True, 3, 0.5):
            assert f"torch.{result_type(number, value)}" == str(torch.result_type(tensor, number))
