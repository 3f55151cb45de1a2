"""Connects the stages of a conversion, from a module or from files to a validated result and its saved files.

`sources/` makes a plan from what the user gives, and `attempts.py` builds the Keras model of the first plan that is not
refused. `validation/` compares that model with the original, and `result.py` hands it to the user. `saving/` then
writes files, and `restore/` turns a fine-tuned model back into a checkpoint.
"""
