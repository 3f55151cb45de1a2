"""What the report says of a file is true of that file."""

import keras
import numpy as np

from transplant import export


def test_the_operators_that_keep_state_are_counted(tmp_path):
    x, state = (keras.Input(batch_shape=(1, 4), name=name) for name in ("x", "state"))
    total = x + state
    model = keras.Model([x, state], [keras.ops.tanh(total), total])
    lines = export.write(model, tmp_path / "model.tflite", export.Options(state=[np.zeros((1, 4), "float32")]))
    assert "CALL_ONCE x1" in lines[0] and "ASSIGN_VARIABLE" in lines[0]
