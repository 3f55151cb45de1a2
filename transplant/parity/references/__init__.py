"""Runs the original model, which gives the right answers, and measures how much its own results move by rounding.

The original is a PyTorch model for a conversion, and a Keras model for `export_model`. `base.ReferenceModel` is the
interface to both. `base` and `keras_reference` need no PyTorch.
"""
