"""Runs a graph in PyTorch, with PyTorch's own classes and functions, and makes the inputs on which a model is checked.

This run is the reference for the Keras model. It shares no arithmetic with the builder, so a mistake in a mapping
cannot cancel out.
"""
