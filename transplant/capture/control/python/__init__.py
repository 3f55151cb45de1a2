"""Runs the model's Python code one statement at a time, with values that are only known at run time."""
