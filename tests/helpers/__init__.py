"""Assertions and small models that several test folders share."""
