"""Writes graphs of builtins as a .tflite file: the flatbuffer, its variables and its metadata."""
