"""The layers of a transformer's attention. They call no kernel, so that their copy in generated code is short."""

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable("transplant")
class Attention(keras.layers.Layer):
    """Scaled dot-product attention over projections that are already made. It has no weights.

    Call it on `[query, key, value]` or `[query, key, value, mask]`. The first three are
    `(batch, length, heads * width)`, as the result is, or `(batch, length, heads, width)`. The mask broadcasts to
    `(batch, heads, queries, keys)`. A boolean mask is true where a query sees a key. A float mask is added to the
    scores.

    Args:
        num_heads: The number of query heads.
        num_kv_heads: The number of key and value heads, if each is shared by a group of query heads.
        scale: The factor of the scores. By default it is one over the square root of the width.
        causal: Whether query `i` sees only keys up to `i`.
        dropout: The share of the attention weights that is dropped in training.
        mask_value: The score of what a boolean mask hides, in place of minus infinity.
        safe: Whether a fully masked query gives zeros, as in PyTorch's own function. Otherwise it gives NaN.
    """

    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int | None = None,
        scale: float | None = None,
        causal: bool = False,
        dropout: float = 0.0,
        mask_value: float | None = None,
        safe: bool = True,
        **kwargs: object,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})  # A mask keeps its precision.
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.scale = scale
        self.causal = causal
        self.dropout = dropout
        self.mask_value = mask_value
        self.safe = safe

    def split_heads(self, x: tf.Tensor, heads: int) -> tf.Tensor:
        """Return a query, key or value as (batch, heads, length, width)."""
        if x.shape.rank == 3:
            x = tf.reshape(x, [*keras.ops.shape(x)[:2], heads, x.shape[2] // heads])
        return tf.transpose(tf.cast(x, self.compute_dtype), [0, 2, 1, 3])

    def additive_mask(self, mask: tf.Tensor | None, query: tf.Tensor, key: tf.Tensor) -> tf.Tensor | None:
        """Return what the mask and `causal` add to the scores, or None if there is nothing to add."""
        if mask is not None:
            mask = tf.cast(tf.where(mask, 0.0, float("-inf")) if mask.dtype == tf.bool else mask, self.variable_dtype)
        if self.causal:
            is_seen = tf.range(keras.ops.shape(query)[2])[:, None] >= tf.range(keras.ops.shape(key)[2])
            causal_mask = tf.cast(tf.where(is_seen, 0.0, float("-inf")), self.variable_dtype)
            mask = causal_mask + (0.0 if mask is None else mask)
        return mask

    def call(self, inputs: list[tf.Tensor], training: bool = False) -> tf.Tensor:
        query = self.split_heads(inputs[0], self.num_heads)
        key = self.split_heads(inputs[1], self.num_kv_heads)
        value = self.split_heads(inputs[2], self.num_kv_heads)
        has_mask = len(inputs) > 3
        mask = inputs[3] if has_mask else None
        if self.num_kv_heads != self.num_heads:
            groups = [head * self.num_kv_heads // self.num_heads for head in range(self.num_heads)]
            key = tf.gather(key, groups, axis=1)
            value = tf.gather(value, groups, axis=1)
        scale = query.shape[3] ** -0.5 if self.scale is None else self.scale
        scores = tf.cast(tf.matmul(query * scale, key, transpose_b=True), self.variable_dtype)
        if self.mask_value is not None:
            scores = tf.where(mask, scores, tf.constant(self.mask_value, scores.dtype))
            mask = None
        mask = self.additive_mask(mask, query, key)
        sees_a_key = None
        if self.safe and has_mask and mask is not None:
            # A fully masked query is unmasked here and zeroed below. The mask is far smaller than the scores.
            sees_a_key = tf.reduce_any(tf.not_equal(mask, float("-inf")), -1, keepdims=True)
            mask = tf.where(sees_a_key, mask, tf.zeros([], mask.dtype))
        weights = tf.cast(tf.nn.softmax(scores if mask is None else scores + mask), value.dtype)
        if training and self.dropout:
            weights = tf.nn.dropout(weights, self.dropout)
        y = tf.matmul(weights, value)
        if sees_a_key is not None:
            y = y * tf.cast(sees_a_key, y.dtype)
        y = tf.transpose(y, [0, 2, 1, 3])
        return tf.reshape(y, [*keras.ops.shape(y)[:2], self.num_heads * value.shape[3]])


@keras.saving.register_keras_serializable("transplant")
class RotaryEmbedding(keras.layers.Layer):
    """Rotates pairs of features by angles that depend on the position. Call it on `[x, cos, sin]`.

    The tables' last axis has one number for each pair, or one for each feature. They keep their precision.

    Args:
        num_heads: With it, `x` is as `Attention` takes it, the tables are `(batch, length, ...)` or `(length,
            ...)`,
            and the result is `(batch, length, heads, width)`. Without it, the tables broadcast to `x`.
        interleaved: Whether neighbours are pairs. Otherwise feature `i` of the first half pairs with `i` of the
            second.
    """

    def __init__(self, num_heads: int | None = None, interleaved: bool = False, **kwargs: object) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.num_heads = num_heads
        self.interleaved = interleaved

    def join_pairs(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """Put the first and the second member of each pair back on one axis, in the input's order."""
        if self.interleaved:
            return tf.reshape(tf.stack([first, second], -1), [*keras.ops.shape(first)[:-1], 2 * first.shape[-1]])
        return tf.concat([first, second], -1)

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        x, cos, sin = (tf.cast(tensor, self.variable_dtype) for tensor in inputs)
        if self.num_heads:
            cos, sin = tf.expand_dims(cos, -2), tf.expand_dims(sin, -2)
        if self.num_heads and x.shape.rank == 3:
            x = tf.reshape(x, [*keras.ops.shape(x)[:2], self.num_heads, x.shape[2] // self.num_heads])
        half = x.shape[-1] // 2
        first, second = (x[..., ::2], x[..., 1::2]) if self.interleaved else (x[..., :half], x[..., half:])
        if cos.shape[-1] == half:
            return tf.cast(self.join_pairs(first * cos - second * sin, second * cos + first * sin), self.compute_dtype)
        return tf.cast(x * cos + self.join_pairs(-second, first) * sin, self.compute_dtype)
