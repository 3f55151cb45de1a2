"""Runs torch.export on the prepared module."""
