"""Passes over the translated graph that make it smaller and easier to read, before it is folded into a spec.

Capture runs them in this order: `merge_modes`, `dead_code`, `fusion` and `recover_modules`.
"""
