"""Candidates for a pretrained model's inputs, by the names that transformers gives to the arguments of `forward`.

Its own tokenizer and processors make them where it has those, and otherwise its config tells their sizes.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from transplant.pipeline.sources.hub.loading import Pretrained

BATCH = 2
_SENTENCES = [
    "The ferry left at dawn, and by noon we could see the first of the 3 islands.",
    "Is the museum open on Mondays?",
]


class Given(NamedTuple):
    tensor: torch.Tensor
    axes: Mapping[int, str] = {}  # the dynamic ones, beside the batch


Inputs = dict[str, Given]


def _plain_setting(config: Any, name: str) -> Any:
    with contextlib.suppress(Exception):  # one that differs from layer to layer raises
        return getattr(config, name)
    return None


def setting(config: Any, *names: str, part: str = "") -> Any:
    """The first that the config has, or one of the configs inside it; those with `part` in their name come first."""
    inner = [(name, getattr(config, name, None)) for name in getattr(config, "sub_configs", ())]
    parts = [one for name, one in inner if part and part in name]
    own = (_plain_setting(config, name) for name in names)
    deeper = (setting(one, *names) for _, one in inner)
    found = (*(setting(one, *names) for one in parts), *own, *deeper)
    return next((value for value in found if value is not None), None)


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def drawn_ids(config: Any, length: int, part: str = "text") -> torch.Tensor:
    """Special tokens lie at both ends of a vocabulary."""
    size = setting(config, "vocab_size", "src_vocab_size", part=part) or 8
    return torch.randint(
        min(5, size // 2), size - size // 4, (BATCH, length), generator=torch.Generator().manual_seed(0)
    )


def text(source: Pretrained) -> Iterator[Inputs]:
    if source.tokenizer:
        rows = [source.tokenizer(sentence) for sentence in _SENTENCES]
        pad = {"input_ids": source.tokenizer.pad_token_id or 0}
        padded = {
            name: torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, pad.get(name, 0))
            for name in rows[0]
        }
        if "token_type_ids" in padded and (setting(source.config, "type_vocab_size") or 0) > 1:
            padded["token_type_ids"][0, -5:] = 1  # as in a pair of sentences
        yield {name: Given(x, {1: "sequence"}) for name, x in padded.items()}
    ids, places = drawn_ids(source.config, 11), torch.arange(11).expand(BATCH, -1)
    drawn = {"input_ids": ids, "attention_mask": (places < torch.tensor([[11], [7]])).long()}
    if (setting(source.config, "type_vocab_size") or 0) in range(2, 17):
        yield {name: Given(x, {1: "sequence"}) for name, x in (drawn | {"token_type_ids": (places > 4).long()}).items()}
    yield {name: Given(x, {1: "sequence"}) for name, x in drawn.items()}


def decoder_text(source: Pretrained) -> Iterator[Inputs]:
    yield {"decoder_input_ids": Given(drawn_ids(source.config, 5, "decoder"), {1: "decoder_sequence"})}


def _picture(height: int, width: int, seed: int) -> np.ndarray:
    """Patches, gradients and grain."""
    generator = torch.Generator().manual_seed(seed)
    scales = [torch.rand(1, 3, side, side, generator=generator) for side in (3, 11, 97)]
    layers = [torch.nn.functional.interpolate(x, (height, width), mode="bilinear") for x in scales]
    return np.asarray((150 * layers[0] + 70 * layers[1] + 35 * layers[2])[0].permute(1, 2, 0).byte())


def _processed(process: Callable[[int], Mapping[str, object]], names: tuple[str, ...]) -> Iterator[Inputs]:
    """An axis is dynamic if the processor leaves it to the size of what it is given."""
    with contextlib.suppress(ValueError, TypeError, KeyError, ImportError):  # it takes something else
        one, other = process(0), process(1)
        found = {}
        for name, x in one.items():
            if isinstance(x, torch.Tensor) and isinstance(y := other[name], torch.Tensor):
                free = [axis for axis in range(1, x.ndim) if x.shape[axis] != y.shape[axis]]
                found[name] = Given(x, dict(zip(free, names, strict=False)))
        yield found


def _image_shapes(source: Pretrained) -> Iterator[tuple[int, ...]]:
    if known := getattr(source.model, "pretrained_cfg", None):
        yield known["input_size"]
    channels = setting(source.config, "num_channels", "in_channels", "in_chans", part="vision") or 3
    for side in filter(None, (setting(source.config, "image_size", "img_size", part="vision"), 64, 224)):
        yield (channels, side, side) if isinstance(side, int) else (channels, *side[-2:])


def images(source: Pretrained) -> Iterator[Inputs]:
    def process(variant: int) -> Any:
        pictures = [_picture(*((240, 320), (360, 280))[variant], seed) for seed in range(BATCH)]
        return source.image_processor(pictures, return_tensors="pt")

    if source.image_processor:
        yield from _processed(process, ("height", "width"))
    is_free = getattr(source.model, "pretrained_cfg", {}).get("fixed_input_size") is False
    is_free |= bool(source.config) and not setting(source.config, "image_size", "img_size")
    for shape in _image_shapes(source):
        yield {"pixel_values": Given(noise(BATCH, *shape), {2: "height", 3: "width"} if is_free else {})}
    yield from videos(source, "pixel_values")


def placeholder_token(source: Pretrained) -> int | None:
    """The token that a vision-language model replaces by a picture's features."""
    token = setting(source.config, "image_token_id", "image_token_index")
    return token if hasattr(source.model, "get_image_features") else None


def text_with_picture(source: Pretrained) -> Iterator[Inputs]:
    """For a vision-language model: a text with as many placeholder tokens as the model makes features of a picture."""
    if (placeholder := placeholder_token(source)) is None:
        return
    for picture in images(source):
        try:
            with torch.no_grad():
                pixels = picture["pixel_values"].tensor.to(source.model.dtype)
                count = (
                    torch.cat(list(source.model.get_image_features(pixels).pooler_output)).shape[:-1].numel() // BATCH
                )
        except Exception:  # The model takes pictures of another size, or needs further arguments.
            continue
        ids = drawn_ids(source.config, count + 7)
        ids[ids == placeholder] -= 1
        ids[:, 2 : 2 + count] = placeholder
        mask = torch.ones_like(ids)
        mask[-1, -2:] = 0
        # Some models, such as Gemma 3, let the tokens that are marked as a picture's attend to each other.
        types = {name: (ids == placeholder).long() for name in ("token_type_ids", "mm_token_type_ids")}
        words = {"input_ids": ids, "attention_mask": mask, **types}
        of_one_size = {name: Given(given.tensor) for name, given in picture.items()}
        yield of_one_size | {name: Given(x, {1: "sequence"}) for name, x in words.items()}


def videos(source: Pretrained, name: str = "pixel_values_videos") -> Iterator[Inputs]:
    frames = setting(source.config, "num_frames", "frames_per_clip", part="vision") or 2
    for shape in _image_shapes(source):
        yield {name: Given(noise(BATCH, frames, *shape))}


def _heard(source: Pretrained, axis: str) -> Iterator[Inputs]:
    def process(variant: int) -> Any:
        rate = source.feature_extractor.sampling_rate
        time = np.arange(rate + variant * rate // 2) / rate
        voices = [np.sin(2 * np.pi * pitch * time * (1 + time)) * np.sin(9 * time) for pitch in (140, 220)]
        sounds = [(0.3 * voice + 0.02 * noise(len(time)).numpy()).astype("float32") for voice in voices]
        return source.feature_extractor(sounds, sampling_rate=rate, return_tensors="pt")

    return _processed(process, (axis,)) if hasattr(source.feature_extractor, "sampling_rate") else iter(())


def waveforms(source: Pretrained) -> Iterator[Inputs]:
    yield from _heard(source, "samples")
    yield {"input_values": Given(noise(BATCH, 4000) / 3, {1: "samples"})}
    channels = setting(source.config, "audio_channels") or 1
    yield {"input_values": Given(noise(BATCH, channels, 4000) / 3, {2: "samples"})}
    if bins := setting(source.config, "num_mel_bins"):
        yield {"input_values": Given(noise(BATCH, setting(source.config, "max_length") or 64, bins))}


def spectrograms(source: Pretrained) -> Iterator[Inputs]:
    yield from _heard(source, "frames")
    names = (
        "num_mel_bins",
        "feature_projection_input_dim",
        "input_feat_per_channel",
        "input_feat_size",
        "feature_size",
    )
    bins = setting(source.config, *names, "input_dim", part="audio") or 80
    if positions := setting(source.config, "max_source_positions"):
        yield {"input_features": Given(noise(BATCH, bins, 2 * positions))}
    yield {"input_features": Given(noise(BATCH, 72, bins), {1: "frames"})}
    yield {"input_features": Given(noise(BATCH, bins, 72), {2: "frames"})}
    yield {"input_features": Given(noise(BATCH, 1, 72, bins), {2: "frames"})}
    yield from features(source, "input_features")


def series(source: Pretrained) -> Iterator[Inputs]:
    length = setting(source.config, "context_length") or 32
    if lags := setting(source.config, "lags_sequence"):
        yield _dated_series(source.config, length + max(lags))
    yield {"past_values": Given(noise(BATCH, length, setting(source.config, "num_input_channels") or 1))}
    yield {"past_values": Given(noise(BATCH, length))}


def _dated_series(config: Any, length: int) -> Inputs:
    shape = (BATCH, length, *[config.input_size] * (config.input_size > 1))
    width = config.num_time_features + config.num_dynamic_real_features
    found = {"past_values": noise(*shape), "past_time_features": noise(BATCH, length, width)}
    found["past_observed_mask"] = torch.ones(shape)
    if config.num_static_categorical_features:
        found["static_categorical_features"] = torch.arange(BATCH)[:, None] % torch.tensor(config.cardinality)
    if config.num_static_real_features:
        found["static_real_features"] = noise(BATCH, config.num_static_real_features)
    return {name: Given(x) for name, x in found.items()}


def boxes(source: Pretrained) -> Iterator[Inputs]:
    corners = (noise(BATCH, 11, 4).abs() * 20).long().cumsum(-1)
    yield {"bbox": Given(corners, {1: "sequence"})}


def _first_widths(source: Pretrained) -> list[int]:
    layers = (layer for layer in source.model.modules() if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d))
    return list(dict.fromkeys(layer.weight.shape[1] for layer in layers))[:4]


def features(source: Pretrained, name: str) -> Iterator[Inputs]:
    """For an argument of any other name: as wide as what the first layers take."""
    for width in () if name.endswith("_ids") else _first_widths(source):
        yield {name: Given(noise(BATCH, 72, width), {1: "frames"})}
        yield {name: Given(noise(BATCH, width, 72), {2: "frames"})}
        if width <= 256:
            yield {name: Given(noise(BATCH, width, 32, 32))}
    yield {name: Given(drawn_ids(source.config, 11), {1: "sequence"})}


def mask_for(given: Given, dtype: torch.dtype) -> Given:
    axis, name = next(iter(given.axes.items()), (1, ""))
    return Given(torch.ones(BATCH, given.tensor.shape[axis], dtype=dtype), {1: name} if name else {})


# By the argument that calls for them. Of a model that takes several, those at the end are the first to be left out.
KINDS: dict[str, Callable[[Pretrained], Iterator[Inputs]]] = {
    "input_ids": text,
    "decoder_input_ids": decoder_text,
    "pixel_values": images,
    "input_features": spectrograms,
    "input_values": waveforms,
    "past_values": series,
    "pixel_values_videos": videos,
    "bbox": boxes,
}
