"""Quantizes a graph of float builtins. `quantize.py` holds the pass, which picks one of two schemes.

Weight-only quantization (float16, dynamic, int4) shrinks the weights, while the tensors between operators stay float.
It is in `weight_only.py` and `int4.py`. For a language model, it reads `dense_statistics.py` to smooth the outliers of
the dense layers' inputs, and to compensate int4's rounding errors in `gptq.py`.

Integer quantization (int8, int16x8) also rounds those tensors. `integers.py` gets their ranges from `calibration.py`
or from `fake_quant.py`, `integer_kernels.py` chooses the nodes that compute in integers, and `integer_graph.py` builds
the new graph. `preparation.py` runs earlier, before selection.

Both schemes round kernels with `weight_rounding.py`, and meet `--max-error` with `error_budget.py`. `shared.py`
holds what the signatures of one file share.
"""
