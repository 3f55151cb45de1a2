"""Compares arrays: the measure for exact files, rounding noise, and the measures for lossy files.

These modules need only NumPy.
"""
