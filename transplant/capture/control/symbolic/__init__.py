"""Reasons about symbolic sizes and numbers under the conditions of the current path.

PyTorch traces a dynamic size as a `SymInt`, which wraps a sympy expression. A symbol is *backed* if it is the size of
an input's axis, and so has a value in the example. It is *data-dependent* (PyTorch says "unbacked") if it comes from a
tensor's values, as the result of `item()` or the length of `x[mask]` does.

    numbers            the types of plain and symbolic numbers, and their conversion to tensors
    path_conditions    interval analysis under a path condition
    enumeration        proofs about one size that intervals cannot give
    axes               the inputs' axes and their declared bounds
    guards             answers the predicates of PyTorch's shape rules under the path condition
    equivalence        proves that one arm of a branch also computes the other arm's result
    thresholds         turns a comparison of floats into a comparison of sizes
    rebuilding         turns a sympy expression back into a traced number
    operators          the Python function for each kind of sympy node
    text               strings that contain a symbolic number
"""
