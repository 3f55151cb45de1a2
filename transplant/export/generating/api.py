"""The public functions `transplant.generate` and `transplant.generate_text`. docs/generation.md describes them.

They import the rest of this folder when they are called, so that importing `transplant.api` stays quick.
"""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from transplant._support.stages import entry_point
from transplant._support.types import PathLike

if TYPE_CHECKING:
    import numpy as np


@entry_point("generating")
def generate(
    path: PathLike,
    max_new_tokens: int = 64,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    **inputs: object,
) -> "np.ndarray":
    """Runs a file that was converted with `generate=True`. It needs no PyTorch.

    Args:
        path: The .tflite file or SavedModel folder.
        max_new_tokens: The most tokens to add. Generation stops sooner once every row has ended.
        temperature, top_k, top_p: With any of them the tokens are drawn; otherwise the likeliest is taken.
        seed: The seed of those draws.
        inputs: `input_ids` and `attention_mask`, padded on the left for a decoder-only model; or `input_features`.
            `decoder_input_ids` replace the prompt of an encoder-decoder's decoder.

    Returns:
        The ids of each row, its prompt or the decoder's first tokens included.
    """
    from transplant.export.generating.generator import Generator
    from transplant.export.generating.sampling import Sampling

    texts = Generator(Path(path)).texts(inputs, max_new_tokens, Sampling(temperature, top_k, top_p), seed)
    return collections.deque(texts, maxlen=1)[0]  # The last step holds the whole text.


@entry_point("generating")
def generate_text(
    path: PathLike,
    prompt: str | None = None,
    *,
    messages: Sequence[Mapping[str, object]] | None = None,
    raw: bool = False,
    max_new_tokens: int = 64,
) -> str:
    """Returns the model's answer to a prompt or a conversation. It needs neither PyTorch nor transformers."""
    from transplant.export.generating.generator import Generator
    from transplant.export.generating.tokenization import TextCodec

    generator = Generator(Path(path))
    codec = TextCodec(generator.metadata)
    if prompt is not None and (raw or not codec.format.chat_template):
        ids = codec.encode(prompt)
    else:
        conversation = [dict(message) for message in messages or [{"role": "user", "content": prompt}]]
        ids = codec.encode_chat(codec.format.render(conversation))
    tokens = generate(path, max_new_tokens, input_ids=[ids])[0].tolist()
    return codec.decode(tokens if generator.has_encoder else tokens[len(ids) :])
