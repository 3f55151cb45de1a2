"""Reads and writes configs, and converts between their parsed form, the spec, and the flat graph of `ir/`.

    YAML text --document--> mappings and lists --parse--> Spec --expand--> Graph
    YAML text <----------------write--------------------- Spec <-folding-- Graph (from capture)

A config that a user wrote takes the first line. A captured model takes the second line back to a spec, and is
then expanded like any other. Parsing and expanding import neither PyTorch nor TensorFlow, so mistakes are
reported at once.
"""
