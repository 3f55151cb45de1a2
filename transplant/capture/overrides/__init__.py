"""Overrides of functions that `torch.export` cannot trace, or would trace only at the example's sizes.

While the model is traced, an override runs in place of the real function, and computes the same result in a way that
export can follow. `functions` dispatches to the overrides of PyTorch's functions, including those in `sizes` and
`strides`. `slices`, `packed_sequences`, `random_numbers` and `flex_attention` each install their own.
`scans` computes `associative_scan`. It and `flex_attention` call the model's functions through `vectorized`.
"""
