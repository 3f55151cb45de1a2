"""Writes .tflite files straight from the inference graph, without TensorFlow's converter.

lowering, by the rule sets that `file.py` lists -> operators.py names each builtin -> flatbuffer.py
"""
