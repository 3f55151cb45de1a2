"""Legalization: passes that rewrite the inference graph until a TFLite builtin computes each operator exactly.

They decompose operators that have no builtin, bring dtypes and ranks within the kernels' limits, and work around the
kernels' faults. They run after the shared passes of `export/passes/`, whose `__init__.py` explains the notation of the
examples, and before `lite/builtin_ops.py` selects the builtins.
"""
