"""Makes sure that a multimodal model loses its pictures or its sound only if the user asks for that."""

import inspect
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from transplant.errors import TransplantError, UnsupportedError
from transplant.pipeline.sources.hub.inputs import placeholder_token
from transplant.pipeline.sources.hub.loading import Pretrained


class Modality(NamedTuple):
    """Patterns of the arguments of `forward` that carry it, and of the parts of a config that describe its encoder."""

    name: str
    arguments: str
    sub_config: str


_MODALITIES = (
    Modality("pictures", r"\w*pixel_values\w*|images?|(image|flattened)_patches", "vision|visual|image"),
    Modality("sound", r"(audio_)?input_(features|values)|audio_(values|features)|audios?", "audio|speech"),
)
_PICTURE_FEATURES = "image_outputs"
TEXT_ONLY_ADVICE = "To convert it for text alone, pass --text-only."


def is_media(argument: str) -> bool:
    return any(re.fullmatch(modality.arguments, argument) for modality in _MODALITIES)


def _taken(source: Pretrained) -> list[Modality]:
    """Those that `forward` has an argument for, unless the config switches their encoder off."""
    arguments = inspect.signature(source.model.forward).parameters
    taken = []
    for modality in _MODALITIES:
        parts = [name for name in getattr(source.config, "sub_configs", ()) if re.search(modality.sub_config, name)]
        has_encoder = not parts or any(getattr(source.config, name, None) is not None for name in parts)
        if has_encoder and _carries(modality, arguments):
            taken.append(modality)
    return taken


def _carries(modality: Modality, arguments: Collection[str]) -> bool:
    return any(re.fullmatch(modality.arguments, argument) for argument in arguments)


def leave_out_media(source: Pretrained) -> None:
    """Applies `text_only`."""
    if "input_ids" not in inspect.signature(source.model.forward).parameters:
        raise TransplantError(f"--text-only does not apply: a {type(source.model).__name__} reads no text. Drop it.")
    source.text_only = True
    if taken := _taken(source):
        names = " and ".join(modality.name for modality in taken)
        source.notes.append(f"The model is converted for text only, without its {names}.")


def leave_out_picture_features(source: Pretrained) -> None:
    """A vision-language model also returns a list with an item for each picture, which would fix the batch size."""

    def without_features(module: object, inputs: object, outputs: object) -> object:
        if isinstance(outputs, Mapping) and _PICTURE_FEATURES in outputs:
            return {name: output for name, output in outputs.items() if name != _PICTURE_FEATURES}
        return outputs

    if placeholder_token(source) is not None and not source.text_only:
        source.model.register_forward_hook(without_features)


def check_nothing_is_dropped(source: Pretrained, inputs: Collection[str], why: str) -> None:
    """Refuses if `inputs` lack a modality that the model takes. `why` is the cause, and any other way out."""
    dropped = [modality.name for modality in _taken(source) if not _carries(modality, inputs)]
    if dropped and not source.text_only:
        raise UnsupportedError(
            f"This {type(source.model).__name__} also takes {' and '.join(dropped)}, which would be lost: {why}\n"
            + TEXT_ONLY_ADVICE
        )
