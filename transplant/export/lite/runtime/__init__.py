"""Runs .tflite files in the real runtimes."""
