"""Writes a graph of builtins as a .tflite file."""
