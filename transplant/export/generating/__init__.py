"""Generates tokens with a file that was converted for generation. `transplant.generate` and its command use this.

It needs no PyTorch, and for a .tflite file no TensorFlow. `served.py` opens the file, and `generator.py` runs the loop.
For each token, `settings.py` adjusts the scores and `sampling.py` picks one.
"""
