"""`transplant generate`: text in, and text out as it comes."""

import sys
from argparse import Namespace
from typing import Any

import numpy as np

from transplant._support.array_files import ArrayFile
from transplant._support.extras import extra
from transplant.cli import terminal
from transplant.errors import TransplantError, first_line
from transplant.export.generating.generator import Generator
from transplant.export.generating.sampling import Sampling
from transplant.export.generating.settings import TOKENIZER

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # a character may take several tokens


def _tokenizer(options: Namespace, generator: Generator) -> Any:
    kind = extra("tokenizers", "`transplant generate`").Tokenizer
    if not options.tokenizer and TOKENIZER not in generator.metadata:
        raise TransplantError("The model was converted without a tokenizer. Name one with --tokenizer tokenizer.json.")
    try:
        tokenizer = kind.from_buffer(
            options.tokenizer.read_bytes() if options.tokenizer else generator.metadata[TOKENIZER]
        )
    except (OSError, ValueError) as problem:
        raise TransplantError(f"Cannot read the tokenizer: {first_line(problem)}") from problem
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def talk(options: Namespace) -> None:
    sampling, generator = Sampling(options.temperature, options.top_k, options.top_p), Generator(options.model)
    tokenizer = _tokenizer(options, generator)
    given = ArrayFile(options.inputs).left if options.inputs else {}
    if options.prompt is not None:
        ids = "input_ids" if "input_ids" in generator.inputs else "decoder_input_ids"
        given[ids] = np.array([tokenizer.encode(options.prompt, add_special_tokens=ids == "input_ids").ids], int)
    if not given or any(np.shape(x)[:1] != (1,) for x in given.values()):
        raise TransplantError(
            "Give a prompt, or with --inputs a batch of one. `transplant.generate` takes larger ones."
        )
    shown = text = ""
    for tokens in generator.texts(given, options.max_new_tokens, sampling, options.seed):
        if not (text := tokenizer.decode(tokens[0].tolist())).endswith(_UNFINISHED):
            terminal.show(text[len(shown) :], sys.stdout, end="")
            shown = text
    terminal.show(text[len(shown) :], sys.stdout, end="")
