"""Reasons about symbolic sizes and numbers under the conditions of the current path."""
