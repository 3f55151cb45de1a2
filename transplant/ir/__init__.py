"""The typed graph that capture and the spec write, and that the PyTorch side and the builder read."""

from transplant.ir.graph import Expression, Graph, GraphValue, Node, Scope, body_of, with_inner

__all__ = ["Expression", "Graph", "GraphValue", "Node", "Scope", "body_of", "with_inner"]
