"""`roi_pool` only picks numbers, so every format must equal torchvision to the last bit."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from helpers.conversion_checks import converted, function
from helpers.export_checks import GRAPH_FILES
from torchvision import ops

import transplant
from transplant import export

SIZE, SCALE = (7, 3), 0.5
DYNAMIC = [("batch", 3, "height", "width"), ("boxes", 5)]


def pooled(x, boxes):
    return ops.roi_pool(x, boxes, SIZE, SCALE)


def scattered(count, images, reach):
    """Boxes on all sides of the image's edges, many of them reversed."""
    return torch.cat([torch.randint(images, (count, 1)), (torch.rand(count, 4) * 1.5 - 0.25) * reach / SCALE], 1)


def in_pixels(*corners):
    return torch.tensor([[0, *box] for box in corners]) / SCALE


def special_values():
    x = torch.randn(1, 3, 9, 11)
    x[0, 0, :5], x[0, 1, :, ::2], x[0, 1, :3], x[0, 2, 4, 5] = -np.inf, np.nan, np.nan, np.inf
    return x, in_pixels((0, 0, 10, 8), (1, 2, 6, 7))


def halves():
    exact = np.arange(-3.5, 9, dtype="float32")
    near = np.concatenate([exact, np.nextafter(exact, -np.inf), np.nextafter(exact, np.inf)]).tolist()
    return torch.randn(1, 3, 9, 11), in_pixels(*((it, it, 9, 7) for it in near), *((-4, -4, it, it) for it in near))


CASES = {
    "scattered": lambda: (torch.randn(3, 3, 13, 17), scattered(201, 3, 17)),
    "negative": lambda: (-1 - torch.rand(2, 3, 11, 5), scattered(31, 2, 11)),
    "outside": lambda: (torch.randn(1, 3, 5, 7), in_pixels((-9, -9, -2, -2), (7, 0, 12, 4), (0, 5, 6, 9))),
    "far larger": lambda: (torch.randn(1, 3, 5, 7), in_pixels((-1e6, -1e6, 1e6, 1e6), (2, 1, 1e8, 1e8))),
    "one pixel": lambda: (torch.randn(1, 3, 1, 1), scattered(9, 1, 2)),
    "no boxes": lambda: (torch.randn(2, 3, 5, 7), torch.zeros(0, 5)),
    "no images": lambda: (torch.randn(0, 3, 5, 7), torch.zeros(0, 5)),
    "halves": halves,
    "special values": special_values,
    # The last bit of a bin's side decides whether the bin reaches one pixel further.
    "every extent": lambda: (torch.randn(1, 3, 131, 133), in_pixels(*((0, 0, n, n) for n in range(130)))),
}


@pytest.fixture(scope="module")
def result():
    return converted(function(pooled), torch.randn(2, 3, 9, 11), scattered(6, 2, 11), shapes=DYNAMIC)


@pytest.fixture(scope="module", params=["eager", "traced", *GRAPH_FILES])
def run(request, result, tmp_path_factory):
    model = result.model
    if request.param in GRAPH_FILES:
        result.save(path := tmp_path_factory.mktemp("files") / request.param)  # refuses what is no builtin
        return export.load(path, [x.name for x in model.inputs], model.output_names)
    call = tf.function(model) if request.param == "traced" else model
    return lambda arrays: [call(arrays)]


@pytest.mark.parametrize("case", CASES)
def test_equals_torchvision(run, case):
    torch.manual_seed(0)
    x, boxes = CASES[case]()
    (got,) = run([x.numpy().transpose(0, 2, 3, 1), boxes.numpy()])
    np.testing.assert_array_equal(got, pooled(x, boxes).numpy().transpose(0, 2, 3, 1), strict=True)


def test_a_list_of_boxes_at_fixed_sizes(tmp_path):
    model = function(lambda x, first, second: ops.roi_pool(x, [first, second], 2, 0.3))
    inputs = torch.randn(2, 3, 9, 11), torch.rand(3, 4) * 30, torch.rand(5, 4) * 30
    converted(model, *inputs, shapes=[None] * 3).save(tmp_path / "model.tflite")


def test_the_first_of_equal_maxima_gets_the_gradient(result):
    x, boxes = torch.randn(2, 3, 9, 11).round().requires_grad_(), scattered(15, 2, 11)
    pooled(x, boxes).sum().backward()
    image = tf.Variable(x.detach().numpy().transpose(0, 2, 3, 1))
    with tf.GradientTape() as tape:
        y = result.model([tf.identity(image), tf.constant(boxes.numpy())])
    np.testing.assert_array_equal(tape.gradient(y, image), x.grad.numpy().transpose(0, 2, 3, 1))


def test_a_box_of_a_missing_image_is_refused():
    with pytest.raises(transplant.TransplantError, match="must number the 2 images"):
        transplant.convert(function(pooled), (torch.randn(2, 3, 5, 7), torch.tensor([[2.0, 0, 0, 4, 4]])))


def test_the_operators_indices_are_refused():
    model = function(lambda x, boxes: torch.ops.torchvision.roi_pool(x, boxes, 1.0, 2, 3)[1])
    with pytest.raises(transplant.UnsupportedError, match="no mapping"):
        transplant.convert(model, (torch.randn(2, 3, 5, 7), scattered(3, 2, 7)))
