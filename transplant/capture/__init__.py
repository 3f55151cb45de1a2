"""From an `nn.Module` to a spec, through `torch.export`."""
