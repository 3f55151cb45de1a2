"""Turns a fine-tuned Keras model back into a PyTorch checkpoint."""
