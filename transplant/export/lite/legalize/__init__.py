"""Passes that rewrite the inference graph until each operator has an exact TFLite builtin."""
