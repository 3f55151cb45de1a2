"""Runs a Keras model or a saved file on samples, compares it with the reference, and explains a difference."""
