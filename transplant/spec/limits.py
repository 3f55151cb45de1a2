"""Limits on a spec's size, far above real use. A config that passes one is refused before it can exhaust memory."""

MAX_FILE_BYTES = 32 * 2**20
MAX_YAML_DEPTH = 200  # Each If inside another takes three levels.
MAX_YAML_ITEMS = 2_000_000  # They are counted with every alias expanded.
MAX_BLOCK_DEPTH = 64
MAX_LAYERS = 100_000  # They are counted with every block and repetition expanded.
MAX_ITERATIONS = 1_000_000  # This limits one loop, while PyTorch runs the spec.
MAX_EXPRESSION_CHARACTERS = 2_000
MAX_PARAMETER_CHARACTERS = 10_000  # This limits the text that `$parameters` add to one layer.
MAX_TENSOR_BYTES = 2 * 2**30  # This limits an example input, a constant, and each result computed from them.
