"""One step of each recurrent cell, and the loop for the recurrent layers that Keras has no exact layer for."""

from collections.abc import Sequence

import tensorflow as tf

from transplant.layers.kernels.table import Tensor, dims, kernel


@kernel
def cell_step(mode: str, from_input: Tensor, from_state: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    """The next states, given both linear maps. `mode` is "lstm", "gru", "tanh" or "relu"; the gates are PyTorch's."""
    if mode == "lstm":
        admit, keep, candidate, emit = tf.split(from_input + from_state, 4, axis=-1)
        memory = tf.sigmoid(keep) * states[1] + tf.sigmoid(admit) * tf.tanh(candidate)
        return [tf.sigmoid(emit) * tf.tanh(memory), memory]
    if mode == "gru":
        reset, keep, new = zip(tf.split(from_input, 3, axis=-1), tf.split(from_state, 3, axis=-1), strict=True)
        candidate = tf.tanh(new[0] + tf.sigmoid(reset[0] + reset[1]) * new[1])
        return [candidate + tf.sigmoid(keep[0] + keep[1]) * (states[0] - candidate)]
    return [{"tanh": tf.tanh, "relu": tf.nn.relu}[mode](from_input + from_state)]


@kernel
def recur(
    mode: str,
    from_input: Tensor,
    states: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    backwards: bool,
) -> list[Tensor]:
    """Runs a cell along the first axis of (length, batch, gates). Returns all outputs, then the last states."""
    length, batch = dims(from_input)[:2]
    widths = [weight.shape[1], weight.shape[0] // 4][: 1 + (mode == "lstm")]
    shapes = [tf.TensorShape([from_input.shape[1], width]) for width in widths]
    states = list(states) or [tf.zeros([batch, width], from_input.dtype) for width in widths]
    steps = tf.TensorArray(from_input.dtype, length).unstack(from_input)

    def advance(count: Tensor, outputs: Tensor, states: list[Tensor]) -> tuple[Tensor, Tensor, list[Tensor]]:
        place = length - 1 - count if backwards else count
        from_state = tf.matmul(states[0], weight, transpose_b=True)
        new = cell_step(mode, steps.read(place), from_state if bias is None else from_state + bias, states)
        if projection is not None:
            new[0] = tf.matmul(new[0], projection, transpose_b=True)
        new = list(map(tf.ensure_shape, new, shapes))
        return count + 1, outputs.write(place, new[0]), new

    start = 0, tf.TensorArray(from_input.dtype, length), list(map(tf.ensure_shape, states, shapes))
    _, outputs, states = tf.while_loop(lambda count, *_: count < length, advance, start, maximum_iterations=length)
    return [tf.ensure_shape(outputs.stack(), from_input.shape[:1] + shapes[0]), *states]
