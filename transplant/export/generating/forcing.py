"""Feeds a generation file a given text (teacher forcing), so that its logits can be compared with the original's."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from transplant.export.generating.generator import Generator


def forced_logits(path: Path, inputs: Mapping[str, np.ndarray], tokens: np.ndarray) -> np.ndarray:
    """Returns the raw logits (len(tokens), vocabulary) from which each of `tokens` would have been picked.

    Args:
        path: The file.
        inputs: A batch of one, as transformers' model takes it. `decoder_input_ids` are used as they are.
        tokens: The continuation, with one axis. An end token does not stop it.
    """
    generator = Generator(path)
    state = generator._initial_state(inputs)
    if generator.has_encoder:
        generator._run("encode", state)
    texts = state[generator._ids_name]
    logits = []
    for generated, token in enumerate(tokens):
        logits.append(generator._next_logits(state, texts, generated)[0])
        state[generator._ids_name] = np.array([[token]])
        texts = np.hstack([texts, [[token]]])
    return np.stack(logits)
