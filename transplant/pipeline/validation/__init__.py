"""Compares converted models and saved files with the original, and keeps the report."""
