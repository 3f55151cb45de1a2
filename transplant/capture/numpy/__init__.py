"""Traces the NumPy code in a model as tensor operators.

Export traces fake tensors, which have no values that NumPy could read. So `x.numpy()` gives an object that looks like
an array and holds a tensor (`ndarray`), and NumPy's functions on it run as PyTorch operators (`functions`). Arithmetic
on dynamic sizes stays symbolic (`sizes`). `hooks` installs all of this for the time of a trace.
"""
