"""Loads a pretrained model with the library that it was saved by."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from transplant._support.extras import extra
from transplant._support.files import temporary_folder
from transplant.errors import CheckpointError, TransplantError, first_line
from transplant.pipeline.sources.hub import downloads, sentences
from transplant.pipeline.sources.hub.repository import CONFIG, HUB, TIMM, Repository

_log = logging.getLogger("transplant")
# Older releases can run a model's code without being asked to. timm unpickles a folder's weights. transformers fetches
# any attention kernel that config.json names (before 5.3), and lets LightGlue's config trust itself (before 5.5).
_OLDEST_SAFE = {"timm": "1.0.26", "transformers": "5.5"}
_BUILT_IN_ATTENTION = (None, "eager", "sdpa")


@dataclass
class Pretrained:
    """`config` and the three that prepare inputs are transformers' objects, or None."""

    model: nn.Module
    config: Any = None
    tokenizer: Any = None
    image_processor: Any = None
    feature_extractor: Any = None
    missing: list[str] = field(default_factory=list)  # the keys that the library filled with noise
    notes: list[str] = field(default_factory=list)
    patches: int = 0  # of the one picture that its grid is fixed at
    text_only: bool = False  # The user has asked to leave out its pictures and sound.


def load(repository: Repository, generates: bool = False) -> Pretrained:
    _log.info("Loading %s", repository.path)
    with repository.reading():
        if not repository.is_local and repository.path.as_posix().startswith(TIMM):
            return _of_timm(f"hf-hub:{repository.name}" if "/" in repository.name else repository.name)
        settings = repository.settings(CONFIG, is_required=True)
        if "architecture" in settings and "pretrained_cfg" in settings and "model_type" not in settings:
            return _of_timm(f"{'local-dir' if repository.is_local else 'hf-hub'}:{repository.name}")
        transformers = _library("transformers", "A Hugging Face model")
        steps = None if generates else sentences.read_steps(repository)
        with quietly(transformers):
            found = _of_transformers(transformers, repository, generates, steps.config_changes if steps else {})
        if steps is None:
            return found
        notes = found.notes + steps.notes
        if not steps.poolings:
            return replace(found, notes=notes)
        model = sentences.with_pooling(found.model, steps, repository)
        return replace(found, model=model, missing=[f"model.{key}" for key in found.missing], notes=notes)


def _library(name: str, purpose: str) -> ModuleType:
    """Imports timm or transformers. An installation without the `hub` extra may have any version."""
    library, oldest = extra(name, purpose), _OLDEST_SAFE[name]
    if _numbers(library.__version__) < _numbers(oldest):
        raise TransplantError(
            f"{name} {library.__version__} can run code from a model's files without asking. "
            f"Upgrade it with: pip install '{name}>={oldest}'"
        )
    return library


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)))


@contextlib.contextmanager
def quietly(transformers: ModuleType) -> Iterator[None]:
    level, has_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
        if has_bars:
            transformers.logging.enable_progress_bar()


def _of_timm(name: str) -> Pretrained:
    return Pretrained(_library("timm", "A timm model").create_model(name, pretrained=True).eval())


def _of_transformers(
    transformers: ModuleType, repository: Repository, generates: bool, config_changes: Mapping[str, object]
) -> Pretrained:
    downloads.download_settings(repository)
    trust = {"trust_remote_code": repository.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(str(repository.folder), **config_changes, **trust)
    _use_built_in_attention(config)
    kind = _class_of(transformers, config, repository, generates)

    def loaded(folder: Path, variant: str | None) -> Any:
        return kind.from_pretrained(str(folder), config=config, variant=variant, output_loading_info=True, **trust)

    if repository.file(downloads.ADAPTER):
        model, missing, unused = _with_adapter(repository, loaded)
    else:
        model, found = loaded(repository.folder, downloads.download_weights(repository))
        missing, unused = found["missing_keys"], found["unexpected_keys"]
    source = Pretrained(model.eval(), model.config, missing=sorted(missing))
    if unused:
        source.notes.append(
            f"{type(model).__name__} has no use for {len(unused)} of the tensors, such as '{min(unused)}'."
        )
    _add_processors(source, transformers, repository)
    return source


def _with_adapter(repository: Repository, loaded: Callable[[Path, str | None], Any]) -> tuple[Any, set[str], set[str]]:
    """Returns the model with its PEFT adapter, and the missing and the unused keys of both.

    Left to itself, transformers skips the adapter where peft is not installed, and otherwise hides which of the base
    model's weights are missing. As there, a folder's own weights are the base, and a name's are those that it names.
    """
    extra("peft", f"{repository.path} has an adapter, which")
    downloads.download_adapter(repository)
    base = repository
    if not repository.is_local:
        base = Repository(Path(HUB + repository.settings(downloads.ADAPTER)["base_model_name_or_path"]))
        downloads.download_settings(base)
    variant = downloads.download_weights(base)
    with temporary_folder("links to the model's files") as without_adapter:
        for file in base.folder.iterdir():
            if file.name != downloads.ADAPTER:
                (without_adapter / file.name).symlink_to(file.absolute())
        model, found = loaded(without_adapter, variant)
    adapter = model.load_adapter(str(repository.folder))
    if adapter is None:  # Older releases do not tell which of the adapter's weights they have loaded.
        raise TransplantError(f"{repository.path} has an adapter, which needs transformers 5.10 or later. Upgrade it.")
    if adapter.unexpected_keys:
        raise CheckpointError(
            f"The adapter of {repository.path} does not fit a {type(model).__name__}, which has no place for "
            f"'{min(adapter.unexpected_keys)}'. Check 'architectures' in its config.json."
        )
    # An adapted layer keeps its own weights under `base_layer`.
    missing = {key for key in model.state_dict() if key.replace(".base_layer.", ".") in found["missing_keys"]}
    return model, missing | set(adapter.missing_keys), set(found["unexpected_keys"])


def _add_processors(source: Pretrained, transformers: ModuleType, repository: Repository) -> None:
    """A model may come without a tokenizer or a processor. The check then draws its inputs from the config."""
    problems = {}

    def loaded(kind: str) -> Any:
        try:
            auto = getattr(transformers, kind)
            return auto.from_pretrained(str(repository.folder), trust_remote_code=repository.trust_remote_code)
        except (OSError, ValueError, ImportError, KeyError, TypeError) as problem:
            problems[kind] = first_line(problem)
            return None

    if any(map(repository.file, downloads.TOKENIZER_FILES)):
        source.tokenizer = loaded("AutoTokenizer")
        # Without its vocabulary, transformers makes a tokenizer that knows only the special tokens.
        files = list(getattr(source.tokenizer, "vocab_files_names", {}).values())
        if files and not any(map(repository.file, [*files, "tokenizer.json"])):
            source.tokenizer, problems["AutoTokenizer"] = None, f"There is no {files[0]}."
        if source.tokenizer is None:
            source.notes.append(f"The tokenizer cannot be loaded, so it is left out: {problems['AutoTokenizer']}")
    if any(map(repository.file, downloads.PROCESSOR_FILES)):
        source.image_processor, source.feature_extractor = loaded("AutoImageProcessor"), loaded("AutoFeatureExtractor")
        if source.image_processor is None and source.feature_extractor is None:
            source.notes.append(f"The processor cannot be loaded, so it is left out: {problems['AutoImageProcessor']}")


def _use_built_in_attention(config: Any) -> None:
    """A config may name an attention kernel that needs a GPU, or that transformers would download and run."""
    if config._attn_implementation not in _BUILT_IN_ATTENTION:
        config._attn_implementation = None
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _use_built_in_attention(part)


def _class_of(transformers: ModuleType, config: Any, repository: Repository, generates: bool) -> Any:
    """The one that saved the model. For generation it must have a head that picks tokens."""
    saved_by, remote = config.architectures or [], getattr(config, "auto_map", None) or {}
    own = [auto for auto, path in remote.items() if str(path).rpartition(".")[2] in saved_by]
    names = own if own and repository.trust_remote_code else [*saved_by, *own]
    for kind in filter(None, (getattr(transformers, name, None) for name in names)):
        is_auto = kind.__name__ in remote
        if is_auto or (issubclass(kind, transformers.PreTrainedModel) and (not generates or kind.can_generate())):
            return kind
    if not generates:
        if saved_by:
            raise CheckpointError(
                f"{repository.path} was saved by {saved_by[0]}, which transformers {transformers.__version__} does "
                "not have. Upgrade transformers, or load the model yourself and call `transplant.convert`."
            )
        return transformers.AutoModel
    if not config.is_encoder_decoder:
        return transformers.AutoModelForCausalLM
    hears = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
    return transformers.AutoModelForSpeechSeq2Seq if hears else transformers.AutoModelForSeq2SeqLM
