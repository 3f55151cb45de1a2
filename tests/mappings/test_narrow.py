"""`narrow` at a start that is computed from values or from sizes."""

import pytest
import torch
from helpers.conversion_checks import assert_same, converted, function, in_tflite, keras_outputs, torch_outputs

STARTS = {
    "tensor": lambda x, start: x.narrow(1, start, 3),
    "item": lambda x, start: torch.narrow(x, dim=-2, start=start.item(), length=3),
    "size": lambda x, start: x.narrow(1, x.shape[1] - 9, 1) + x.narrow_copy(1, x.shape[1] // 2 - 1, 3) * start,
    "fixed length": lambda x, start: (
        x.mT.narrow(2, start, 3) @ torch.arange(6.0).view(3, 2) + x.narrow(1, start, 3)[..., :2]
    ),
    "written": lambda x, start: (y := x * 2, y.narrow(1, start, 3).neg_())[0],
    "length": lambda x, start: x.narrow(1, start.item(), abs(start.item()) // 2 + 1),
}


@pytest.mark.parametrize("name", STARTS)
def test_starts_of_both_signs(name, tmp_path):
    model = function(STARTS[name])
    result = converted(model, torch.randn(2, 11, 3), torch.tensor(2), shapes=[("batch", "length", 3), None])
    lite = in_tflite(result, tmp_path)
    for length, start in [(7, 0), (7, 4), (6, -3), (13, -13), (13, -5)]:
        inputs = [torch.randn(3, length, 3), torch.tensor(start)]
        expected = torch_outputs(model, inputs)
        assert_same(keras_outputs(result, inputs), expected)
        assert_same(lite(inputs), expected)
