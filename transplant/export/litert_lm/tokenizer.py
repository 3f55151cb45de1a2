"""Adapts a tokenizer.json to LiteRT-LM, which encodes a text without special tokens and decodes one token at a time."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from transplant._support.extras import import_optional
from transplant.export.generating.settings import TOKENIZER_ENTRY
from transplant.export.generating.tokenization import TextCodec

if TYPE_CHECKING:
    from tokenizers import Tokenizer

DecoderConfig = dict[str, Any]  # one decoder, as tokenizer.json describes it
_PROBE = "The tide is high"


class AddedTokens(NamedTuple):
    """The special tokens that a tokenizer puts around a prompt."""

    before: list[int]
    after: list[int]


def added_tokens(codec: TextCodec) -> AddedTokens:
    whole, plain = codec.encode(_PROBE), codec.encode(_PROBE, adds_special_tokens=False)
    start = next((index for index in range(len(whole)) if whole[index : index + len(plain)] == plain), 0)
    return AddedTokens(whole[:start], whole[start + len(plain) :])


def for_litert_lm(metadata: Mapping[str, bytes]) -> "Tokenizer":
    """Returns the file's tokenizer without padding and truncation, and with a decoder that keeps every space."""
    tokenizer = json.loads(metadata[TOKENIZER_ENTRY])
    decoder = {"type": "Sequence", "decoders": _without_stripping(tokenizer["decoder"])}
    adapted = json.dumps(tokenizer | {"padding": None, "truncation": None, "decoder": decoder})
    loaded: Tokenizer = import_optional("tokenizers", "A .litertlm file").Tokenizer.from_str(adapted)
    return loaded


def spelled(adapted: "Tokenizer", tokens: list[int]) -> str:
    """Returns special tokens as a chat template writes them."""
    return "".join(adapted.id_to_token(token) or "" for token in tokens)


def _without_stripping(decoder: DecoderConfig | None) -> list[DecoderConfig]:
    """Returns decoders that treat the first and the last token like any other.

    Most decoders drop the space at the start or at the end of a text. Given single tokens, they would drop all spaces.
    """
    space_before_each_token = _replacing({"Regex": "\\A(?=.)"}, " ")
    if decoder is None:  # The tokens are then joined with spaces.
        return [space_before_each_token]
    match decoder["type"]:
        case "Sequence":
            return [part for inner in decoder["decoders"] for part in _without_stripping(inner)]
        case "Strip":
            return []
        case "Metaspace":
            return [_replacing({"String": decoder["replacement"]}, " ")]
        case "BPEDecoder":
            return [_replacing({"String": decoder["suffix"]}, " ")]
        case "WordPiece":
            return [space_before_each_token, _replacing({"String": f" {decoder['prefix']}"}, "")]
    return [decoder]


def _replacing(pattern: dict[str, str], content: str) -> DecoderConfig:
    return {"type": "Replace", "pattern": pattern, "content": content}
