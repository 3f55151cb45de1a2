"""Lowers the FX graph of `torch.export` to transplant's own graph.

Capture first removes in-place writes (`functionalize`, or else `decomposition`). `translate` then turns each operator
into a call of a mapping, with the help of `regions`, `operator_call` and `symbols`. If some operator has no mapping,
`decomposition` takes it apart, and the translation is repeated.
"""
