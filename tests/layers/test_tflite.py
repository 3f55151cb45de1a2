"""Every path of every kernel converts to builtin operators, and gives there what it gives in TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from helpers.kernel_checks import assert_same, listed, lite_interpreter, noise, run_lite, traced

from transplant.layers import Formula

ANY_RANK = [
    "resize(x, scale_factor=2)",
    "resize(x, scale_factor=1.3)",
    "resize(x, 8, mode='nearest-exact')",
    "resize(x, 4, mode='area')",
    "max_pool(x - 5, 3, 2, 1)",
    "max_pool(x - 5, 2, ceil_mode=True)",
    "max_pool(x, 2, 1, 1, 2)",
    "max_pool(x, dims(x)[1:-1])",
    "max_pool_with_indices(x, 3, 2, 1, ceil_mode=True)",
    "p = max_pool_with_indices(x, 3, 2, 1); max_unpool(p[0], p[1], 2, output_size=dims(x)[1:-1])",
    "avg_pool(x, 3, 2, 1, ceil_mode=True)",
    "avg_pool(x, 3, 1, 1, count_include_pad=False)",
    "avg_pool(x, dims(x)[1:-1])",
    "adaptive_avg_pool(x, 1)",
    "adaptive_max_pool(x, 3, True)",
]
PADS = "[[0, 0], [2, -1], [1, dim(x, 2) // 4], [0, 1], [0, 0]]"
FORMULAS = {
    (17,): [*ANY_RANK, "resize(x, scale_factor=2.5, mode='linear')"],
    (13, 10): [
        *ANY_RANK,
        "resize(x, scale_factor=2, mode='bilinear')",
        "resize(x, [1, 4], mode='bilinear')",
        "resize(x, [20, 1], mode='bilinear', align_corners=True)",
        "resize(x, scale_factor=1.7, mode='bilinear')",
        "resize(x, [17, 23], mode='bicubic', align_corners=True)",
        "resize(x, [6, 7], mode='bicubic', antialias=True)",
        "resize(x, [6, 17], mode='lanczos', antialias=True)",
        "pad(x, [[0, 0], [2, 1], [0, 3], [0, 0]], 'reflect')",
        "pad(x > 0, [[0, 0], [2, -1], [0, 3], [1, 0]], value=True)",
        "grid_sample(x, x[..., :2] * 0.37)",
        "grid_sample(x, x[..., :2] * 0.37, 'nearest', 'border')",
        "grid_sample(x, x[..., :2] * 0.37, 'bicubic', 'reflection', True)",
        "p = unfold(x, [3, 2], 2, 1, 2); [p, fold(p, dims(x)[1:3], [3, 2], 2, 1, 2)]",
        "p = pixel_shuffle(x, 2); [p, pixel_unshuffle(p[:, ::-1], 2)]",
    ],
    (5, 8, 7): [
        *ANY_RANK,
        "resize(x, [7, 5, 11], mode='trilinear')",
        "grid_sample(x, x[..., :3] * 0.37)",
        *(f"pad(x, {PADS}, '{mode}')" for mode in ("constant", "reflect", "replicate", "circular")),
        "pad(x[None], [[1, 0], [0, 0], [2, -1], [0, 0], [0, 1], [0, 0]], value=0.5)[1]",
    ],
}
SHAPE_ARITHMETIC = {"SHAPE", "RANGE", "FLOOR_DIV", "PACK", "FILL"}


def operators(interpreter):
    return {operator["op_name"] for operator in interpreter._get_ops_details()}


@pytest.mark.parametrize(
    ("rank", "dynamic"),
    [
        (1, True),
        (2, False),
        (2, True),
        (3, False),
        *(pytest.param(*row, marks=pytest.mark.slow) for row in [(1, False), (3, True)]),
    ],
)
def test_builtin_operators_suffice(rank, dynamic):
    lengths = list(FORMULAS)[rank - 1]
    formulas = [Formula(text) for text in FORMULAS[lengths]]

    def everything(x):
        return [output for formula in formulas for output in listed(formula(x))]

    examples = [noise(2, *lengths, 8).numpy(), noise(3, *(n + 3 for n in lengths), 8).numpy()]
    concrete = traced(everything, examples[:1], dynamic)
    assert all(output.shape[-1] is not None for output in concrete.outputs)
    assert "Transpose" not in {operation.type for operation in concrete.graph.get_operations()}
    interpreter = lite_interpreter(concrete)
    assert dynamic or not operators(interpreter) & SHAPE_ARITHMETIC
    for x in examples[: 1 + dynamic]:
        x = np.round(x * 2)  # for ties
        assert_same(run_lite(interpreter, [x]), [output.numpy() for output in everything(tf.constant(x))])


def test_small_integers_are_padded_and_resized():
    x = np.arange(24, dtype="uint8").reshape(1, 3, 4, 2)
    formula = Formula("resize(pad(x, [[0, 0], [1, 0], [0, 0], [0, 0]], value=200), scale_factor=[1, 2])")
    expected = np.pad(x, [[0, 0], [1, 0], [0, 0], [0, 0]], constant_values=200).repeat(2, 2)
    assert_same(run_lite(lite_interpreter(traced(formula, [x], dynamic=True)), [x]), expected)
