"""What converts: PyTorch's OpInfo samples, and one small model from each family of the zoos.

A suite is a module here with `names()` and `check(name)`, which returns when the case passes.
"""
