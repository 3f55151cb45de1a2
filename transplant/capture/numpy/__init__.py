"""Traces the NumPy code in a model as tensor operators."""
