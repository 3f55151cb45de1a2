"""What fine-tuning needs: a check of the gradients, and the way back to PyTorch."""
