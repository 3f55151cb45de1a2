"""Keras layers that compute what PyTorch's do. They need TensorFlow, and never import torch."""

from transplant.layers.formula import Formula
from transplant.layers.weight import Weight

__all__ = ["Formula", "Weight"]
