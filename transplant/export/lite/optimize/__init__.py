"""Passes that make a .tflite file faster or smaller."""
