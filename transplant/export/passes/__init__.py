"""Passes over the inference graph that any deployment format may use. `export/pipelines.py` puts them in order.

A pass is a named set of rewrite rules (see `export/ir/passes.py`). A rule receives one node, and returns the values
that replace the node's outputs, or None if it does not apply.

The docstrings show each rewrite as `before  ->  after`. Operators have the names of `tf.raw_ops`, or those of the fused
operators in `export/ir/graph.py`. `x[2, ?, 8]` in an operand gives its shape, where `?` is a dynamic size. Images are
channels-last.
"""
