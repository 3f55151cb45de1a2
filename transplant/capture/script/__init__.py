"""Turns TorchScript into Python, which is then traced like any other model."""
