"""Passes that make a .tflite file faster or smaller. The file would be correct without them.

`export/passes/__init__.py` explains the notation of the examples.
"""
