"""Passes that make a captured graph smaller and easier to read."""
