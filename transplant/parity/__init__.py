"""Checks a converted model against PyTorch."""
