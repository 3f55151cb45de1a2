"""Utilities for all other packages: file output, nested arguments, patches, and access to libraries' private names.

Nothing here imports from the rest of transplant, except for `errors`.
"""
