"""Implements `transplant generate`: tokenizes a prompt, runs a converted model, and prints the text as it comes."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from transplant._support.array_files import ArrayFile
from transplant._support.extras import import_optional
from transplant.cli import terminal
from transplant.errors import TransplantError, first_line
from transplant.export.generating.generator import Generator
from transplant.export.generating.sampling import Sampling
from transplant.export.generating.settings import TOKENIZER_ENTRY

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# One character may take several tokens. Until the last has come, the text decodes with this at its end.
_INCOMPLETE_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def stream_generated_text(options: Namespace) -> None:
    """Prints the generated text to standard output, piece by piece, without a final line break."""
    sampling = Sampling(options.temperature, options.top_k, options.top_p)
    generator = Generator(options.model)
    tokenizer = _load_tokenizer(options.tokenizer, generator)
    inputs = ArrayFile(options.inputs).left if options.inputs else {}
    if options.prompt is not None:
        # A model that takes no text, such as a speech recognizer, gets the prompt as the start of its decoder.
        takes_text = "input_ids" in generator.inputs
        ids = tokenizer.encode(options.prompt, add_special_tokens=takes_text).ids
        inputs["input_ids" if takes_text else "decoder_input_ids"] = np.array([ids], int)
    if not inputs or any(np.shape(x)[:1] != (1,) for x in inputs.values()):
        raise TransplantError(
            "Give a prompt, or with --inputs a batch of one. `transplant.generate` takes larger ones."
        )

    text = ""
    printed_length = 0
    for tokens in generator.texts(inputs, options.max_new_tokens, sampling, options.seed):
        text = tokenizer.decode(tokens[0].tolist())
        if not text.endswith(_INCOMPLETE_CHARACTER):
            terminal.show(text[printed_length:], sys.stdout, end="")
            printed_length = len(text)
    terminal.show(text[printed_length:], sys.stdout, end="")


def _load_tokenizer(path: Path | None, generator: Generator) -> "Tokenizer":
    """Loads the tokenizer at `path`, or else the one in the model's file, with padding and truncation turned off."""
    tokenizers = import_optional("tokenizers", "`transplant generate`")
    if not path and TOKENIZER_ENTRY not in generator.metadata:
        raise TransplantError("The model was converted without a tokenizer. Name one with --tokenizer tokenizer.json.")
    try:
        content = path.read_bytes() if path else generator.metadata[TOKENIZER_ENTRY]
        tokenizer: Tokenizer = tokenizers.Tokenizer.from_buffer(content)
    except (OSError, ValueError) as problem:
        raise TransplantError(f"Cannot read the tokenizer: {first_line(problem)}") from problem
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
