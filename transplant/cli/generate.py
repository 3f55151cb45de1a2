"""Defines and implements `transplant generate`, which runs a converted model and prints the text as it comes.

`--help` imports this module, so NumPy and the runtime are imported only when the command runs.
"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from transplant.cli import values
from transplant.errors import TransplantError


def define_generate(parser: ArgumentParser) -> None:
    """Adds the command's arguments."""
    parser.add_argument("model", type=Path, help="the .tflite file or SavedModel folder")
    parser.add_argument("prompt", nargs="?", help="the text to continue, or to encode")
    parser.add_argument("--inputs", type=Path, metavar="NPZ", help="inputs by name, such as input_features")
    parser.add_argument("--tokenizer", type=Path, metavar="JSON", help="in place of the one in the file")
    parser.add_argument("--max-new-tokens", type=int, default=64, metavar="N", help="default: 64")
    parser.add_argument("--temperature", type=float, help="draw the tokens; without it or the next two, greedy")
    parser.add_argument("--top-k", type=int, metavar="N", help="draw among this many of the best")
    parser.add_argument("--top-p", type=float, metavar="SHARE", help="draw among the best that make up this share")
    parser.add_argument("--seed", type=values.parse_seed, help="for the same draws each time")


def stream_generated_text(options: Namespace) -> None:
    """Prints the generated text to standard output, piece by piece, without a final line break."""
    import numpy as np

    from transplant._support.array_files import ArrayFile
    from transplant.cli import terminal
    from transplant.export.generating.generator import Generator
    from transplant.export.generating.sampling import Sampling
    from transplant.export.generating.tokenization import INCOMPLETE_CHARACTER, TextCodec

    sampling = Sampling(options.temperature, options.top_k, options.top_p)
    generator = Generator(options.model)
    tokenizer = TextCodec(generator.metadata, options.tokenizer)
    inputs = ArrayFile(options.inputs).left if options.inputs else {}
    if options.prompt is not None:
        # A model that takes no text, such as a speech recognizer, gets the prompt as the start of its decoder.
        takes_text = "input_ids" in generator.inputs
        ids = tokenizer.encode(options.prompt, takes_text)
        inputs["input_ids" if takes_text else "decoder_input_ids"] = np.array([ids], int)
    if not inputs or any(np.shape(x)[:1] != (1,) for x in inputs.values()):
        raise TransplantError(
            "Give a prompt, or with --inputs a batch of one. `transplant.generate` takes larger ones."
        )

    text = ""
    printed_length = 0
    for tokens in generator.texts(inputs, options.max_new_tokens, sampling, options.seed):
        text = tokenizer.decode(tokens[0].tolist())
        if not text.endswith(INCOMPLETE_CHARACTER):
            terminal.show(text[printed_length:], sys.stdout, end="")
            printed_length = len(text)
    terminal.show(text[printed_length:], sys.stdout, end="")
