"""Finds what a module remembers between calls, and turns that into inputs and outputs."""
