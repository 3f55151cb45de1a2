"""Every file runs on the real old runtimes, from the one that its `min_runtime_version` names.

The runtimes come from PyPI. Their wheels need Python 3.9, so `python3.9` must be on the path or in pyenv.
"""

import json
import operator
import os
import re
import shutil
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers.export_checks import chain, draw, of_functions, written
from keras import layers as L

from transplant.export.lite.serialize import flatbuffer
from transplant.export.lite.versions import parse_release

pytestmark = pytest.mark.slow
# Each wheel, with the newest claim that it must honour. PyPI has no small wheel of 2.15 or 2.16.
RUNTIMES = {
    "tflite-runtime==2.9.1": "2.9",
    "tflite-runtime==2.10.0": "2.10",
    "tflite-runtime==2.11.0": "2.11",
    "tflite-runtime==2.12.0": "2.12",
    "tflite-runtime==2.13.0": "2.13",
    "tflite-runtime==2.14.0": "2.14",
    "ai-edge-litert==1.0.1": "2.17",
    "ai-edge-litert==1.4.0": "2.20",
    "ai-edge-litert==2.0.3": "2.20",
    "ai-edge-litert==2.1.0": "2.21",
}
M, IMAGE = tf.math, (2, 9, 8, 32)
BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": lambda x, y: x / (y * y + 1) if x.dtype.is_floating else x // (y + 1),
    "mod": lambda x, y: x % (y * y + 1),
    "maximum": tf.maximum,
    "less": operator.lt,
    "equal": tf.equal,
    "where": lambda x, y: tf.where(y > 1, x, y),
    "squared_difference": M.squared_difference,
}
MOVES = {
    "transpose": tf.transpose,
    "reverse": lambda x: tf.reverse(x, [1]),
    "slice": lambda x: x[:, 1:, ::2],
    "join": lambda x: tf.concat([x, x], 1),
    "stack": lambda x: tf.stack([x, x], 1),
    "split": lambda x: tf.split(x, [1, -1], 1)[1],
    "unstack": lambda x: tf.unstack(x, axis=1)[1],
    "tile": lambda x: tf.tile(x, [1, 20] + [1] * (x.shape.rank - 2)),
    "pad": lambda x: tf.pad(x, [[1, 0]] * x.shape.rank),
    "gather": lambda x: tf.gather(x, [2, 0], axis=1),
    "gather_nd": lambda x: tf.gather_nd(x, [[1], [0]]),
    "broadcast": lambda x: tf.broadcast_to(x[:1], tf.shape(x)),
    "choose": lambda x: tf.where(tf.cast(x, tf.bool), x, x[::-1]),
    "cast": lambda x: tf.cast(x, tf.float32) + 1,
}
ON_NUMBERS = {
    "abs": lambda x: tf.abs(-x) * tf.sign(x),
    "sum": lambda x: tf.reduce_sum(x, [0, -1], keepdims=True),
    "extremes": lambda x: tf.reduce_max(x, 1) - tf.reduce_min(x, 1),
    "argmax": lambda x: tf.argmax(x, 1),
    "cumsum": lambda x: tf.cumsum(x, 1),
    "top": lambda x: M.top_k(x, 2).values,
    "product": lambda x: tf.matmul(x, x[:1], transpose_b=True),
    "fill": lambda x: tf.pad(x, [[1, 0]] * x.shape.rank, constant_values=3),
    "scatter": lambda x: tf.tensor_scatter_nd_update(x, [[1]], x[:1]),
}
ON_FLOATS = {
    "functions": lambda x: tf.exp(x) + tf.sin(x) + M.erf(x) + tf.tanh(x) + M.log(x * x + 1) + tf.sqrt(tf.abs(x)),
    "activations": lambda x: tf.nn.gelu(x) + tf.nn.elu(x) + tf.nn.leaky_relu(x) + keras.activations.hard_silu(x),
    "softmax": lambda x: tf.nn.softmax(x) + tf.nn.log_softmax(x),
    "mean": lambda x: tf.reduce_mean(x, 1),
    "angle": lambda x: tf.atan2(x, x[:1] + 3),
    "cumprod": lambda x: M.cumprod(x, 1),
}
NETWORKS = {
    "dense": lambda: chain((2, 64), L.Dense(64, "relu"), L.Dense(32, "relu6")),
    "sequence": lambda: chain((2, 5, 64), L.Dense(64, "gelu"), L.LayerNormalization(), L.Dense(32), L.Softmax()),
    "conv": lambda: chain(IMAGE, L.Conv2D(16, 3, activation="relu"), L.MaxPool2D(), L.AvgPool2D(2, 1)),
    "grouped": lambda: chain(IMAGE, L.Conv2D(16, 3, groups=2), L.GlobalAveragePooling2D()),
    "depthwise": lambda: chain(IMAGE, L.DepthwiseConv2D(3, dilation_rate=2), L.PReLU(shared_axes=[1, 2])),
    "transposed": lambda: chain(IMAGE, L.Conv2DTranspose(16, 3, (2, 1))),
    "transposed_relu": lambda: chain(IMAGE, L.Conv2DTranspose(16, 3, (2, 1), activation="relu")),
    "resized": lambda: chain(IMAGE, L.Conv2D(8, 1), L.UpSampling2D(3, interpolation="bilinear"), L.UpSampling2D()),
    "volume": lambda: chain((2, 4, 5, 6, 8), L.Conv3D(8, 3, activation="relu"), L.Conv3DTranspose(4, 2)),
    "table": lambda: chain((2, 5), L.Embedding(40, 64), L.Dense(40), dtype="int32"),
    "recurrent": lambda: chain((2, 5, 32), L.GRU(32, return_sequences=True), L.LSTM(32)),
}


def cases():
    """The name, the model and the options of each file."""
    for dtype in ("float32", "int32", "int64", "bool"):
        functions = MOVES if dtype == "bool" else MOVES | ON_NUMBERS
        for shape in ((None, 3, 4), (2, 3, 2, 3, 4), (2, 3, 2, 3, 2, 4)):
            label = f"{dtype}_{len(shape)}"
            for name, function in (functions | ON_FLOATS if dtype == "float32" else functions).items():
                yield f"{name}_{label}", of_functions({"y": function}, (shape, dtype)), {}
            other = tuple(1 if axis % 2 else size for axis, size in enumerate(shape))
            for name, function in ({} if dtype == "bool" else BINARY).items():
                yield f"{name}_{label}", of_functions({"y": function}, (shape, dtype), (other, dtype)), {}
    for name, function in BINARY.items():
        model = of_functions({"y": function}, ((None, 3, 2, 3, 4), "float32"), ((None, 1, 2, 1, 4), "float32"))
        yield f"{name}_old", model, {"min_runtime": "2.9"}
    long_sums = {"sum": lambda x: tf.reduce_mean(x, 1), "scan": lambda x: tf.cumsum(x, 1)}
    yield "long_sums", of_functions(long_sums, ((None, None, 3), "float32")), {}
    for name, make in NETWORKS.items():
        model = make()
        for quantize in (None, "float16", "dynamic", "int4", "int8", "int16x8"):
            samples = [draw(model, seed) for seed in range(3, 7)] if quantize in ("int8", "int16x8") else ()
            yield f"{name}_{quantize}", model, {"quantize": quantize, "calibration": samples}
        yield f"{name}_old", model, {"quantize": "dynamic", "min_runtime": "2.13"}
    yield "table_alone_int4", chain((2, 5), L.Embedding(40, 64), dtype="int32"), {"quantize": "int4"}
    for name, function in (MOVES | ON_NUMBERS | ON_FLOATS).items():
        yield f"{name}_int16x8", *between_dense_layers(function, 0, quantize="int16x8")
        for shift in (-2, 0, 2):
            yield f"{name}_int8_{shift}", *between_dense_layers(function, shift, quantize="int8")
    for name, function in BINARY.items():
        for shift in (-2, 2):
            pair = between_dense_layers(lambda x, f=function: f(x, x[:1, ::-1]), shift, quantize="int8")
            yield f"{name}_int8_{shift}", *pair
    yield "sum_old", *between_dense_layers(ON_NUMBERS["sum"], 2, quantize="int8", min_runtime="2.10")


def between_dense_layers(function, shift, **options):
    """Return a model and its options. The function's input is centred on `shift`, which decides its zero point."""
    first = L.Dense(32)
    model = chain((2, 3, 32), first, L.Lambda(lambda x: tf.cast(function(x), tf.float32)), L.Dense(32))
    first.bias.assign_add(np.full(32, shift, "float32"))
    return model, {"calibration": [draw(model, 3), draw(model, 4)], **options}


def claim_of_new_file(folder, name, model, options):
    run, lines = written(model, folder / f"{name}.tflite", **options)
    inputs = draw(model, 3)
    arrays = {f"x{i}": x for i, x in enumerate(inputs)} | {f"y{i}": y for i, y in enumerate(run(inputs))}
    np.savez(folder / f"{name}.npz", limit=0.06 if options.get("quantize") else 1e-4, **arrays)
    return re.search(r"needs a runtime of version (\S+)", "\n".join(lines))[1]


@pytest.fixture(scope="module")
def claims(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("files"), {}
    keras.utils.set_random_seed(0)
    for name, model, options in cases():
        found[folder / f"{name}.tflite"] = claim_of_new_file(folder, name, model, options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flatbuffer, "MAX_INLINE_WEIGHT_BYTES", 0)
        found[folder / "weights_after.tflite"] = claim_of_new_file(folder, "weights_after", NETWORKS["dense"](), {})
    return found


@pytest.fixture(scope="module")
def python():
    in_pyenv = sorted(Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser().glob("versions/3.9.*/bin/python"))
    return in_pyenv[-1] if in_pyenv else shutil.which("python3.9") or pytest.skip("no Python 3.9")


@pytest.mark.parametrize("wheel", RUNTIMES)
def test_files_run_from_the_version_that_they_state(wheel, python, claims, tmp_path):
    subprocess.run([python, "-m", "pip", "install", "-q", "--target", tmp_path, wheel, "numpy<2"], check=True)
    files = [path for path, claim in claims.items() if parse_release(claim) <= parse_release(RUNTIMES[wheel])]
    assert len(files) > len(claims) // 2
    script, package = (
        Path(__file__).parents[2] / "helpers" / "run_on_old_runtime.py",
        wheel.partition("=")[0].replace("-", "_"),
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([python, script, package, *files], env=environment, stdout=subprocess.PIPE, check=True)
    assert json.loads(done.stdout.splitlines()[-1]) == {}
