"""Limits on a spec, far above real use. Past them comes a quick refusal instead of a machine that swaps."""

FILE_BYTES = 32 * 2**20
YAML_DEPTH = 64
YAML_ITEMS = 2_000_000  # counted with every alias expanded
BLOCK_DEPTH = 64
LAYERS = 100_000  # counted with every block and repetition expanded
EXPRESSION_CHARACTERS = 2_000
PARAMETER_CHARACTERS = 10_000  # that `$parameters` add to one layer
TENSOR_BYTES = 2 * 2**30  # of an example input, or of any one result computed from it
