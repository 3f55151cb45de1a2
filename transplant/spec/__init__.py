"""The spec: its YAML text, its parsed form, and its expansion into a flat graph."""
