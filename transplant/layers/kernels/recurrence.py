"""Kernels for recurrent cells and their loops, for the cases in which Keras' recurrent layers differ from PyTorch's."""

from collections.abc import Sequence

import tensorflow as tf

from transplant.layers.kernels.elementwise import require
from transplant.layers.kernels.table import AxisLength, Tensor, dim, dims, kernel


@kernel
def cell_step(mode: str, from_input: Tensor, from_state: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    """Return a cell's next states: [hidden], or [hidden, memory] for an LSTM.

    Args:
        mode: "lstm", "gru", "tanh" or "relu".
        from_input: The input's linear map, with the gates in PyTorch's order on the last axis.
        from_state: The hidden state's linear map, in the same order.
        states: The current states.
    """
    if mode == "lstm":
        input_gate, forget_gate, candidate, output_gate = tf.split(from_input + from_state, 4, axis=-1)
        memory = tf.sigmoid(forget_gate) * states[1] + tf.sigmoid(input_gate) * tf.tanh(candidate)
        return [tf.sigmoid(output_gate) * tf.tanh(memory), memory]
    if mode == "gru":
        input_reset, input_update, input_new = tf.split(from_input, 3, axis=-1)
        state_reset, state_update, state_new = tf.split(from_state, 3, axis=-1)
        candidate = tf.tanh(input_new + tf.sigmoid(input_reset + state_reset) * state_new)
        return [candidate + tf.sigmoid(input_update + state_update) * (states[0] - candidate)]
    activation = {"tanh": tf.tanh, "relu": tf.nn.relu}[mode]
    return [activation(from_input + from_state)]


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
    """Run a cell along the first axis, and return the outputs of all steps and then the last states.

    Args:
        mode: The kind of cell, as in `cell_step`.
        from_input: The linear map of all inputs, as (length, batch, gates).
        states: The initial states. If it is empty, they are zeros.
        weight: The hidden state's weights, as (gates, hidden).
        bias: The hidden state's bias, if any.
        projection: The weights that project an LSTM's hidden state, if any.
        backwards: Whether to run from the last step to the first.
    """
    return recur_within(mode, from_input, states, weight, bias, projection, backwards, None)


@kernel
def recur_within(
    mode: str,
    from_input: Tensor,
    states: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    backwards: bool,
    lengths: Tensor | None,
) -> list[Tensor]:
    """Run a cell as `recur` does. A step past a sequence's own length keeps the states and outputs zeros."""
    length, batch = dims(from_input)[:2]
    ends = None if lengths is None else tf.expand_dims(tf.cast(lengths, tf.int32), 1)
    widths = [weight.shape[1], weight.shape[0] // 4] if mode == "lstm" else [weight.shape[1]]
    shapes = [tf.TensorShape([from_input.shape[1], width]) for width in widths]
    states = list(states) or [tf.zeros([batch, width], from_input.dtype) for width in widths]
    steps = tf.TensorArray(from_input.dtype, length).unstack(from_input)

    def advance(count: Tensor, outputs: Tensor, states: list[Tensor]) -> tuple[Tensor, Tensor, list[Tensor]]:
        place = length - 1 - count if backwards else count
        from_state = tf.matmul(states[0], weight, transpose_b=True)
        new = cell_step(mode, steps.read(place), from_state if bias is None else from_state + bias, states)
        if projection is not None:
            new[0] = tf.matmul(new[0], projection, transpose_b=True)
        output = new[0]
        if ends is not None:
            output = tf.where(place < ends, output, tf.zeros([], output.dtype))
            new = [tf.where(place < ends, now, before) for now, before in zip(new, states, strict=True)]
        return (
            count + 1,
            outputs.write(place, tf.ensure_shape(output, shapes[0])),
            list(map(tf.ensure_shape, new, shapes)),
        )

    start = 0, tf.TensorArray(from_input.dtype, length), list(map(tf.ensure_shape, states, shapes))
    _, outputs, states = tf.while_loop(lambda count, *_: count < length, advance, start, maximum_iterations=length)
    return [tf.ensure_shape(outputs.stack(), from_input.shape[:1] + shapes[0]), *states]


@kernel
def checked_lengths(lengths: Tensor, most: AxisLength, falling: bool) -> Tensor:
    """Return the lengths, or fail unless PyTorch could pack them: from 1 to `most`, and sorted if `falling`."""
    is_wrong = (lengths < 1) | (lengths > tf.cast(most, lengths.dtype))
    if falling:
        is_wrong |= lengths > tf.gather(lengths, tf.maximum(tf.range(dim(lengths, 0)) - 1, 0))
    message = "Each length must be from 1 to the number of steps" + (", with the longest first." if falling else ".")
    return require(lengths, ~tf.reduce_any(is_wrong), message)


@kernel
def without_padding(x: Tensor, lengths: Tensor) -> Tensor:
    """Set (batch, steps, features) to zero after the end of each sequence."""
    is_inside = tf.range(dim(x, 1)) < tf.expand_dims(tf.cast(lengths, tf.int32), 1)
    return tf.where(tf.expand_dims(is_inside, 2), x, tf.zeros([], x.dtype))
