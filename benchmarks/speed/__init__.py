"""Latency, conversion time and memory, beside PyTorch, handwritten Keras models and other converters."""
