"""Captures a model that *differentiates*: one that runs autograd inside `forward`, as force fields and Grad-CAM do.

Export records operators before autograd sees them, so it cannot record a backward pass. A model that differentiates is
therefore traced one level lower. PyTorch's own autograd then runs on the fake tensors, with the model's hooks and
custom functions, and the trace records the operators of both passes:

    y = x.sin()                                 y = sin(x)
    (slope,) = autograd.grad(y.sum(), x)   ->   slope = mul(expand(ones_like(sum(y))), cos(x))

    detection         finds out that a model differentiates, and runs it with gradients enabled
    tracing           sets up the trace of such a model
    backward_rules    rewrites the operators of the backward pass with ordinary ones
"""
