"""Builds a Keras model from a graph of PyTorch layers.

    builder.py        the entry point: walks the graph, and fills the variables from the checkpoint
    context.py        `Context`, with which each node's mapping emits Keras layers
    sharing.py        which layer holds which weight, so that tied weights stay one variable
    templates.py      fills a mapping's formula template with tensors, sizes and numbers
    control.py        builds branches and loops
    tape.py           the record of all layer calls
    assemble.py       turns that record into a model, after these rewrites:
      splitting.py      slices that cut a tensor into parts become one `Split`
      fusion.py         chains of small operations become one `Formula` (with joining.py and plain_layers.py)
      nesting.py        runs of layers become sub-models

Keras is imported only inside functions, so that `transplant.mappings` can import `Context` without it.
"""
