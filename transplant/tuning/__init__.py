"""Supports fine-tuning in Keras: compares gradients with PyTorch's, and maps tuned variables back to a checkpoint."""
