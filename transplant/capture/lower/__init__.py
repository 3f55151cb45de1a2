"""Lowers the graph of torch.export to transplant's own graph."""
