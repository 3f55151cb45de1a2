"""The intermediate representation: a typed graph in PyTorch's terms.

Capture and the expansion of a spec produce this graph. `reference` runs it in PyTorch, and `build` turns it into a
Keras model.
"""

from transplant.ir.graph import Expression, Graph, GraphValue, Node, Scope, make_body, walk_nodes

__all__ = ["Expression", "Graph", "GraphValue", "Node", "Scope", "make_body", "walk_nodes"]
