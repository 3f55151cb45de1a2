"""Compares the captured graph with the original module, both in PyTorch, before any Keras model is built.

`pipeline/sources/module.py` runs these checks after each capture. A difference refuses that capture, and another
capture strategy may then be tried.
"""
