"""Each kind of stock layer, in each format that is written from the inference graph, at two sizes."""

import keras
import pytest
from helpers.export_checks import GRAPH_FILES, chain, check, lite_operators
from keras import layers as L

IMAGE, SEQUENCE, VOLUME = (None, None, None, 4), (None, None, 4), (None, 5, 6, 7, 4)
Norm = L.BatchNormalization

# name: (the model, its operators in a .tflite file where they are worth pinning)
CASES = {
    "conv": (
        lambda: chain(IMAGE, L.ZeroPadding2D(1), L.Conv2D(6, 3, name="layer1.0.conv"), Norm(), L.ReLU(6.0)),
        ["CONV_2D"],
    ),
    "strided": (lambda: chain(IMAGE, L.ZeroPadding2D(1), L.Conv2D(6, 3, 2), Norm(), L.ReLU()), ["PAD", "CONV_2D"]),
    "strided_odd": (lambda: chain((None, 7, 9, 4), L.ZeroPadding2D(1), L.Conv2D(6, 3, 2)), ["CONV_2D"]),
    "dilated": (lambda: chain(IMAGE, L.ZeroPadding2D(2), L.Conv2D(6, 3, dilation_rate=2), Norm()), ["CONV_2D"]),
    "grouped": (lambda: chain(IMAGE, L.Conv2D(6, 3, groups=2), Norm(), L.Activation("gelu")), ["CONV_2D", "GELU"]),
    "depthwise": (
        lambda: chain(IMAGE, L.DepthwiseConv2D(3, 2, depth_multiplier=2), Norm(), L.Activation("hard_silu")),
        ["DEPTHWISE_CONV_2D", "HARD_SWISH"],
    ),
    "depthwise_dilated": (
        lambda: chain(IMAGE, L.ZeroPadding2D(2), L.DepthwiseConv2D(3, dilation_rate=2), L.PReLU(shared_axes=[1, 2])),
        ["DEPTHWISE_CONV_2D", "PRELU"],
    ),
    "groups_of_one": (lambda: chain(IMAGE, L.Conv2D(8, 3, (2, 1), "same", groups=4), Norm()), ["DEPTHWISE_CONV_2D"]),
    "conv_1d": (
        lambda: chain(
            (None, 9, 4), L.ZeroPadding1D(1), L.Conv1D(6, 3), Norm(), L.ReLU(), L.DepthwiseConv1D(3, 2), Norm()
        ),
        ["RESHAPE", "CONV_2D", "DEPTHWISE_CONV_2D", "RESHAPE"],
    ),
    "conv_1d_free": (lambda: chain(SEQUENCE, L.Conv1D(6, 2, dilation_rate=2, groups=2), L.MaxPooling1D(2)), None),
    "conv_3d": (
        lambda: chain(VOLUME, L.Conv3D(6, 2, dilation_rate=2), Norm(), L.Conv3D(4, 2, groups=2), L.MaxPooling3D(2)),
        None,
    ),
    "transposed": (
        lambda: chain(IMAGE, L.Conv2DTranspose(3, 3, 2), L.Cropping2D(((1, 0), (1, 2))), Norm(), L.ReLU()),
        None,
    ),
    "transposed_unequal": (lambda: chain(IMAGE, L.Conv2DTranspose(3, (2, 4), (3, 2), "same"), Norm()), None),
    "transposed_static": (
        lambda: chain((2, 5, 6, 4), L.Conv2DTranspose(3, 4, 2), L.Cropping2D(1), Norm(), L.ReLU()),
        ["PAD", "CONV_2D", "DEPTH_TO_SPACE", "STRIDED_SLICE"],
    ),
    "transposed_1d": (lambda: chain(SEQUENCE, L.Conv1DTranspose(3, 4, 2), L.Cropping1D(1), Norm()), None),
    "transposed_3d": (lambda: chain(VOLUME, L.Conv3DTranspose(3, 3, 2), Norm(), L.ReLU(), L.AveragePooling3D(2)), None),
    "layer_norm": (lambda: chain(IMAGE, L.LayerNormalization(), L.Dense(5, "silu"), L.Dropout(0.5)), None),
    "group_norm": (lambda: chain(IMAGE, L.GroupNormalization(2), L.UpSampling2D(2, interpolation="bilinear")), None),
    "head": (
        lambda: chain(IMAGE, L.GlobalAveragePooling2D(keepdims=True), L.Flatten(), L.Dense(5), Norm(), L.Softmax()),
        ["MEAN", "MEAN", "RESHAPE", "FULLY_CONNECTED", "SOFTMAX"],
    ),
    "permutes": (lambda: chain(IMAGE, L.Permute((3, 1, 2)), L.Permute((2, 3, 1)), L.Dense(3)), ["FULLY_CONNECTED"]),
    "embedding": (lambda: chain((None, None), L.Embedding(7, 4), L.Dense(3), dtype="int64"), None),
    "lstm": (lambda: chain(SEQUENCE, L.Bidirectional(L.LSTM(3, return_sequences=True)), L.LSTM(2)), None),
    "gru": (lambda: chain(SEQUENCE, L.GRU(3, return_sequences=True), L.SimpleRNN(2, return_sequences=True)), None),
    "nested": (lambda: chain(IMAGE, chain(IMAGE, L.Conv2D(4, 3)), keras.Sequential([Norm(), L.ReLU()])), ["CONV_2D"]),
}


@pytest.mark.parametrize("file", GRAPH_FILES)
@pytest.mark.parametrize("name", CASES)
def test_file_agrees_with_the_model(name, file, tmp_path):
    keras.utils.set_random_seed(0)
    make, operators = CASES[name]
    check(make(), tmp_path / file)
    if operators and file.endswith(".tflite"):
        assert lite_operators(tmp_path / file) == operators
