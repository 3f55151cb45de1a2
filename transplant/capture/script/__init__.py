"""Converts TorchScript into Python, which is then traced like any other model.

`decompile` writes a TorchScript graph as a Python function. `module` puts that function and the script's tensors into
an ordinary `nn.Module`.
"""
