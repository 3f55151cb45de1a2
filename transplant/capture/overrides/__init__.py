"""Replacements for PyTorch functions that torch.export cannot trace at dynamic sizes."""
