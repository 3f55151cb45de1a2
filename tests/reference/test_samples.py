"""The sizes and values on which a model is checked."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from transplant.errors import TransplantError
from transplant.reference import samples
from transplant.spec.model import Bounds, Input

pytestmark = pytest.mark.unit


def image(size, **bounds):
    return {"x": Input(["n", 3, "h", "w"], [2, 3, size, size], axes={"h": Bounds(**bounds)})}


def drawn(example, *shape):
    return samples.draw_like(example, shape, torch.Generator().manual_seed(0))


def test_the_first_other_sizes_are_odd_and_not_square():
    assert next(samples.other_sizes(image(32))) == {"n": 3, "h": 35, "w": 33}


@given(st.integers(1, 8), st.sampled_from([1, 2, 32]), st.integers(0, 3))
def test_other_sizes_are_new_and_within_the_bounds(count, step, room):
    size = count * step
    inputs = image(size, max=size + room * step, multiple_of=step)
    candidates = [tuple(sizes.values()) for sizes in samples.other_sizes(inputs)]
    assert len({(2, size, size), *candidates}) == len(candidates) + 1
    assert all(inputs["x"].axes["h"].allows(height) and batch > 0 for batch, height, _ in candidates)


def test_smaller_sizes_are_multiples_of_32_within_the_bounds():
    assert samples.smaller_sizes(image(224, min=200), {"n": 1, "h": 224, "w": 224}) == {"n": 1, "h": 224, "w": 96}


def test_noise_stays_in_the_examples_range_without_ties():
    noise = drawn(torch.linspace(0.1, 0.9, 50), 200)
    assert noise.min() >= 0.1 and noise.max() <= 0.9 and len(noise.unique()) == 200


@pytest.mark.parametrize("values", [[7, 2, 4], [0.0, -1e4, 0.0], [0.5, -torch.inf, 0.25]])
def test_ids_and_masks_keep_their_values(values):
    assert sorted(drawn(torch.tensor(values), 6).tolist()) == sorted(values * 2)


def test_offsets_stay_sorted():
    assert drawn(torch.tensor([0, 2, 5]), 5).tolist() == [0, 0, 2, 2, 5]


def test_a_column_of_ids_keeps_its_values():
    boxes = drawn(torch.tensor([[0, 0.3], [1, 2.5], [1, 1.7]]), 6, 2)
    assert sorted(boxes[:, 0].tolist()) == [0, 0, 1, 1, 1, 1] and len(boxes[:, 1].unique()) == 6


def test_preprocessing_can_be_undone():
    described = Input([1, 2, 1], [1, 2, 1], "uint8", preprocess={"scale": 1 / 255, "mean": [0, 1], "std": [1, 0.5]})
    raw = torch.tensor([[[255], [51]]], dtype=torch.uint8)
    prepared = samples.preprocess(described, raw)
    assert prepared.flatten().tolist() == pytest.approx([1, -1.6])
    assert samples.preprocess(described, prepared, undo=True).tolist() == raw.tolist()


def test_a_channels_last_input_is_refused():
    with pytest.raises(TransplantError, match="PyTorch's axis order"):
        samples.check_shapes("file", image(8), [torch.zeros(2, 8, 8, 3)])


def test_a_missing_array_is_reported_with_all_names_of_the_file(tmp_path):
    np.savez(tmp_path / "io.npz", x=np.ones((2, 3, 4, 4), "float32"), first=np.ones(2))
    with pytest.raises(TransplantError, match=r"'output_1' or 'second'\. It has: x, first\."):
        samples.read_arrays(tmp_path / "io.npz", image(4), ["first", "second"], {})
