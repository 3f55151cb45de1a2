"""TensorFlow operators that TFLite lacks, or lacks for a rank or dtype, against TensorFlow itself."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers.export_checks import GRAPH_FILES, assert_agrees, check, of_functions, written

from transplant.export.lite.builtin_ops import BUILTINS

M = tf.math
ROWS = (None, 3, 4)
DEEP = (None, 2, 3, 2, 3, 2, 3)
WEIGHTS = np.random.default_rng(0).normal(size=(4, 5)).astype("float32")


def named(*functions):
    return {function.__name__: function for function in functions}


SMOOTH = named(
    *(M.erf, M.erfc, M.log1p, M.expm1, M.tan, M.atan, M.asin, M.acos, M.sinh, M.cosh, M.asinh, M.acosh, M.atanh),
    *(M.softplus, tf.nn.softsign, tf.nn.selu, M.reciprocal),
)


def test_functions_keep_their_relative_precision_from_tiny_to_huge(tmp_path):
    sizes = np.concatenate([np.geomspace(1e-12, 1e12, 300), np.linspace(0.01, 9, 300), [0, 1]])
    x = np.concatenate([sizes, -sizes]).astype("float32")
    runner, _ = written(of_functions(SMOOTH, ((None,), "float32")), tmp_path / "model.tflite")
    for (name, function), got in zip(SMOOTH.items(), runner([x]), strict=True):
        where = np.abs(x) < (1.5 if name == "tan" else np.inf)
        with np.errstate(over="ignore"):
            want = function(x.astype("float64")).numpy().astype("float32")
        np.testing.assert_allclose(
            got[where], want[where], rtol=2e-5, atol=1e-15 if name == "selu" else 1e-30, err_msg=name
        )


def test_special_values_are_recognized(tmp_path):
    model = of_functions(named(M.is_nan, M.is_inf, M.is_finite), ((None,), "float32"))
    runner, _ = written(model, tmp_path / "model.tflite")
    assert_agrees(model, runner, [np.array([np.nan, np.inf, -np.inf, 0, 3e38], "float32")])


def test_int64_division_is_exact_beyond_float_precision(tmp_path):
    model = of_functions(named(M.floordiv, M.floormod, tf.truncatediv), *[((None,), "int64")] * 2)
    runner, _ = written(model, tmp_path / "model.tflite")
    rng = np.random.default_rng(0)
    x, y = (rng.integers(-(2**62), 2**62, 2000) >> rng.integers(0, 62, 2000) for _ in range(2))
    assert_agrees(model, runner, [x, np.where(y == 0, 1, y)])


def loop(x):
    def step(i, rows):
        return i + 1, rows.write(i, tf.tanh(x[i]) @ WEIGHTS)

    count = tf.shape(x)[0]
    return tf.while_loop(lambda i, _: i < count, step, (0, tf.TensorArray(tf.float32, count)))[1].stack()


FLOATS = {
    "roll": lambda x: tf.roll(x, [2, -5], [0, -1]),
    "reverse": lambda x: tf.reverse(x, [0, 2]),
    "band": lambda x: tf.linalg.band_part(x, 1, -1),
    "cumprod": lambda x: M.cumprod(x, 0),
    "einsum": lambda x: tf.einsum("bij,bkj->kbi", x, x),
    "einsum_ellipsis": lambda x: tf.einsum("...j,jk->...k", x, WEIGHTS),
    "einsum_sum": lambda x: tf.einsum("bij->jb", x),
    "einsum_outer": lambda x: tf.einsum("bij,ckl->cbl", x, x),
    "search": lambda x: tf.searchsorted(tf.sort(x[:, 0]), x[:, 1], "right"),
    "update": lambda x: tf.tensor_scatter_nd_update(x, [[1, 2], [0, 0]], WEIGHTS[:2, :4]),
    "add_at": lambda x: tf.tensor_scatter_nd_add(x, [[1, 2], [1, 2]], WEIGHTS[:2, :4]),
    "max_at": lambda x: tf.tensor_scatter_nd_max(x, [[1, 2], [1, 2]], WEIGHTS[:2, :4]),
    "patches": lambda x: tf.image.extract_patches(x[None], [1, 2, 2, 1], [1, 2, 1, 1], [1, 1, 2, 1], "VALID"),
    "atan2": lambda x: tf.atan2(x, x[:1]),
    "remainder": lambda x: tf.truncatemod(x * 3, 0.7),
    "clip": lambda x: tf.raw_ops.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=1.0),
    "safe": lambda x: M.divide_no_nan(x, tf.nn.relu(x)) + M.xlogy(tf.nn.relu(x), tf.abs(x)),
    "slices": lambda x: x[None, ..., -1, None, ::-2],
    "slice_at": lambda x: x[tf.shape(x)[0] - 2, ..., None],
    "size": lambda x: tf.size(x) + tf.ones_like(x, tf.int32),
    "argsort": lambda x: tf.argsort(x, 1),
    "token": lambda x: tf.concat([tf.broadcast_to(WEIGHTS[:1, :4], [tf.shape(x)[0], 1, 4]), x], 1),
    "spectrum": lambda x: tf.abs(tf.signal.rfft(x, [6]) ** 3 * (1 - 2j))[:, 1:],
    "filtered": lambda x: tf.signal.irfft(tf.square(M.conj(tf.signal.rfft(x))) / tf.exp(tf.signal.rfft(x) * 0.1)),
    "fft": lambda x: M.imag(tf.signal.ifft(tf.transpose(tf.signal.fft(tf.complex(x, x * x)), [0, 2, 1]))),
    "same": lambda x: x,
    "constant": lambda x: tf.constant(WEIGHTS),
}
CONTROL_FLOW = {
    "loop": loop,
    "scan": lambda x: tf.scan(lambda total, row: tf.tanh(total + row), x),
    "branch": lambda x: tf.cond(tf.shape(x)[0] > 6, lambda: tf.sin(x) @ WEIGHTS, lambda: x @ WEIGHTS),
    "branch_passes_on": lambda x: tf.cond(tf.shape(x)[0] > 6, lambda: x, lambda: -x),
}
HIGH_RANK = {
    "transpose": lambda x: tf.transpose(x, [5, 0, 1, 6, 3, 2, 4]),
    "broadcast": lambda x: x * x[:1, :, :1] + 2,
    "compare": lambda x: tf.where(x > x[..., :1], x, 0.5),
    "pad": lambda x: tf.pad(x, [[1, 0]] + [[0, 0]] * 5 + [[1, 2]], constant_values=3),
    "strided": lambda x: x[1:, 0, ..., ::2],
    "slice": lambda x: tf.slice(x, [1, 0, 1, 0, 0, 0, 1], [-1, 2, 2, 1, 3, 2, 1]),
    "product": lambda x: tf.matmul(x, x[:1], transpose_b=True),
    "reduce": lambda x: tf.reduce_max(x, [1, 4]) + tf.reduce_mean(x, [1, 4]),
    "log_softmax": tf.nn.log_softmax,
    "join": lambda x: tf.concat([x, tf.reverse(x, [3])], 2),
}
MOVES = {
    "stack": lambda x: tf.stack(tf.unstack(x, axis=1)[::-1]),
    "split": lambda x: tf.concat([*tf.split(x, 2, 2), *tf.split(x, [1, 3], 2)][::-1], 2),
    "pad": lambda x: tf.pad(tf.pad(x, [[1, 0], [0, 2], [0, 0]]), [[1, 1]] * 3, "REFLECT"),
    "move": lambda x: tf.tile(tf.transpose(tf.reverse(x, [0])), [1, 2, 1])[1:, ::2],
    "gather": lambda x: tf.gather_nd(tf.gather(x, [2, 0], axis=1), [[1, 1], [0, 1]]),
    "select": lambda x: tf.where(tf.equal(x, x[:1]), tf.zeros_like(x), tf.fill(tf.shape(x), x[0, 0, 1])),
    "where": lambda x: tf.where(x),
    "update": lambda x: tf.tensor_scatter_nd_update(x, [[1, 2]], x[:1, 0]),
}
INTEGERS = {
    "signs": lambda x: tf.abs(3 - x) * tf.sign(x - 2) + tf.square(-x) + tf.nn.relu(x - 2),
    "divide": lambda x: (x - 3) // -2 + (x - 3) % 4 + tf.truncatediv(x - 3, 2),
    "power": lambda x: (x - 2) ** x + M.squared_difference(x, 1),
    "extremes": lambda x: tf.argmax(x, 1) - 2 * tf.argmin(x, 1),
    "reduce": lambda x: tf.reduce_sum(x, 1) + tf.reduce_prod(x, 1) - tf.reduce_max(x, 1) * tf.reduce_min(x, 1),
    "cumsum": lambda x: tf.cumsum(x, 1),
    "top": lambda x: M.top_k(x, 2).indices,
    "product": lambda x: tf.matmul(x, x, transpose_b=True),
    "bits": lambda x: tf.bitwise.bitwise_and(x - 3, 5) * tf.bitwise.bitwise_or(x - 3, -6) + tf.bitwise.invert(x),
    "xor": lambda x: tf.bitwise.bitwise_xor(x - 3, x * 1001),
    "shift": lambda x: tf.bitwise.right_shift(tf.bitwise.left_shift(x - 3, x), 2),
    "range": lambda x: tf.range(x[0, 0, 0], 9),
    "one_hot": lambda x: tf.one_hot(x, 5),
    "segments": lambda x: M.unsorted_segment_sum(x, x[:, 0, 0], 7),
}
CASES = [
    *[("float32", ROWS, name, function) for name, function in FLOATS.items()],
    *[("float32", DEEP, name, function) for name, function in HIGH_RANK.items()],
    *[(dtype, ROWS, *item) for dtype in ("int32", "int64", "bool") for item in MOVES.items()],
    *[(dtype, ROWS, *item) for dtype in ("int32", "int64") for item in INTEGERS.items()],
]


@pytest.mark.parametrize(
    ("dtype", "shape", "function"),
    [pytest.param(dtype, shape, f, id=f"{name}-{dtype}-rank{len(shape)}") for dtype, shape, name, f in CASES],
)
def test_operator_becomes_builtins(dtype, shape, function, tmp_path):
    check(of_functions({"y": function}, (shape, dtype)), tmp_path / "model.tflite")


@pytest.mark.parametrize("file", GRAPH_FILES)
def test_loops_and_branches(file, tmp_path):
    check(of_functions(CONTROL_FLOW, (ROWS, "float32")), tmp_path / file)


def test_table_names_real_builtins():
    from ai_edge_litert.schema_py_generated import BuiltinOperator

    assert [row.name for row in BUILTINS.values() if not hasattr(BuiltinOperator, row.name)] == []


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_small_integers_are_reshaped_and_returned_twice(dtype, tmp_path):
    x = keras.Input(batch_shape=(None, 6), dtype=dtype)
    rows = keras.layers.Reshape((2, 3))(x)
    lite, _ = written(keras.Model(x, [rows, keras.layers.Identity()(rows)]), tmp_path / "model.tflite")
    array = np.arange(12, dtype=dtype).reshape(2, 6)
    for y in lite([array]):
        np.testing.assert_array_equal(y, array.reshape(2, 2, 3), strict=True)
