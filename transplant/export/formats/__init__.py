"""The table of file formats (`table.py`), and a module for each format that needs no folder of its own.

A format's module provides these names, which `table.py` calls:

- `write(path, *signatures)` writes the file, and returns one list of lines for the report for each signature.
- `load(path, names, key)` opens the signature `key` with the format's own runtime, and returns a `Runner`.
- `pipeline(options)` lists the passes that the format runs. Only formats made from the inference graph have it.
"""
