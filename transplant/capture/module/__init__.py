"""Prepares the caller's module for capture, and puts it back as it was afterwards."""
