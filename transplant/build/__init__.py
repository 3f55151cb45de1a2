"""From a graph of PyTorch layers to a Keras model."""
