"""Pattern fusion: replaces a group of operators that computes a known layer, such as a norm, by one node.

A fused node gives a shorter spec, a recognizable Keras layer and often a faster file. `patterns` lists the patterns and
applies them, `editor` gives them the graph, and `probing` lets them test a group of nodes on numbers.

The spec holds the fused node, so the final check against the original model also tests every replacement.
"""
