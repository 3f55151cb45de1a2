"""Loads a pretrained model, with its tokenizer and processors, through the library that saved it."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from transplant._support.extras import import_optional
from transplant._support.files import temporary_folder
from transplant.errors import CheckpointError, TransplantError, first_line
from transplant.pipeline.sources.hub import downloads, sentences
from transplant.pipeline.sources.hub.repository import CONFIG, HUB, TIMM, Repository

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_log = logging.getLogger("transplant")
# Older releases can run a model's code without being asked to. timm unpickles a folder's weights. transformers fetches
# any attention kernel that config.json names (before 5.3), and lets LightGlue's config trust itself (before 5.5).
_OLDEST_SAFE = {"timm": "1.0.26", "transformers": "5.5"}
_BUILT_IN_ATTENTION = (None, "eager", "sdpa")


@dataclass
class Pretrained:
    """A loaded model, with what its files say about its inputs.

    Attributes:
        config: transformers' config, or None for a timm model.
        tokenizer: transformers' tokenizer, or None. The same holds for `image_processor` and `feature_extractor`.
        missing_keys: The weights that the files lack, and that the library has left at random initial values.
        notes: Remarks for the report.
        patch_count: The number of patches in the image grid that `grids.fix_grid` has fixed, or else 0.
        text_only: Whether the user has asked to leave out the model's image and audio inputs.
        load_processor: Loads transformers' processor, which joins the tokenizer and the image processor. It is None
            without their files.
    """

    model: nn.Module
    config: Any = None
    tokenizer: Any = None
    image_processor: Any = None
    feature_extractor: Any = None
    missing_keys: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    patch_count: int = 0
    text_only: bool = False
    load_processor: Callable[[], Any] | None = None


class _LoadedWeights(NamedTuple):
    """A model of transformers, with the keys that its files lack and those that it has no use for."""

    model: "PreTrainedModel"
    missing_keys: set[str]
    unused_keys: set[str]


def load(repository: Repository, generates: bool = False) -> Pretrained:
    """Load a model of timm, transformers or sentence-transformers, in eval mode.

    If it `generates`, a class with a language-model head is chosen, and sentence-transformers' steps are ignored.
    """
    _log.info("Loading %s", repository.path)
    with repository.reading():
        if not repository.is_local and repository.path.as_posix().startswith(TIMM):
            return _load_timm(f"hf-hub:{repository.name}" if "/" in repository.name else repository.name)
        settings = repository.settings(CONFIG, is_required=True)
        if "architecture" in settings and "pretrained_cfg" in settings and "model_type" not in settings:
            return _load_timm(f"{'local-dir' if repository.is_local else 'hf-hub'}:{repository.name}")
        transformers = _import_safe_version("transformers", "A Hugging Face model")
        pipeline = None if generates else sentences.read_pipeline(repository)
        with quietly(transformers):
            source = _load_transformers(
                transformers, repository, generates, pipeline.config_changes if pipeline else {}
            )
        if pipeline is None:
            return source
        notes = source.notes + pipeline.notes
        if not pipeline.poolings:
            return replace(source, notes=notes)
        model = sentences.with_pooling(source.model, pipeline, repository)
        return replace(source, model=model, missing_keys=[f"model.{key}" for key in source.missing_keys], notes=notes)


def _import_safe_version(name: str, purpose: str) -> ModuleType:
    """Import timm or transformers, and refuse a version that can run a model's code without being asked to."""
    library = import_optional(name, purpose)
    oldest = _OLDEST_SAFE[name]  # An installation without the `hub` extra may have any version.
    if _version_numbers(library.__version__) < _version_numbers(oldest):
        raise TransplantError(
            f"{name} {library.__version__} can run code from a model's files without asking. "
            f"Upgrade it with: pip install '{name}>={oldest}'"
        )
    return library


def _version_numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)))


@contextlib.contextmanager
def quietly(transformers: ModuleType) -> Iterator[None]:
    """Hide transformers' warnings and progress bars inside the block."""
    level = transformers.logging.get_verbosity()
    has_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
        if has_bars:
            transformers.logging.enable_progress_bar()


def _load_timm(name: str) -> Pretrained:
    return Pretrained(_import_safe_version("timm", "A timm model").create_model(name, pretrained=True).eval())


def _load_transformers(
    transformers: ModuleType, repository: Repository, generates: bool, config_changes: Mapping[str, object]
) -> Pretrained:
    """Download and load a transformers model. `config_changes` override values of its config.json."""
    downloads.download_settings(repository)
    trust = {"trust_remote_code": repository.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(str(repository.folder), **config_changes, **trust)
    _use_built_in_attention(config)
    model_class = _model_class(transformers, config, repository, generates)

    def load_weights(folder: Path, variant: str | None) -> _LoadedWeights:
        model, info = model_class.from_pretrained(
            str(folder), config=config, variant=variant, output_loading_info=True, **trust
        )
        return _LoadedWeights(model, set(info["missing_keys"]), set(info["unexpected_keys"]))

    if repository.file(downloads.ADAPTER):
        model, missing, unused = _load_with_adapter(repository, load_weights)
    else:
        model, missing, unused = load_weights(repository.folder, downloads.download_weights(repository))
    source = Pretrained(model.eval(), model.config, missing_keys=sorted(missing))
    if unused:
        source.notes.append(
            f"{type(model).__name__} has no use for {len(unused)} of the tensors, such as '{min(unused)}'."
        )
    _add_processors(source, transformers, repository)
    return source


def _load_with_adapter(
    repository: Repository, load_weights: Callable[[Path, str | None], _LoadedWeights]
) -> _LoadedWeights:
    """Load the base model and then its PEFT adapter, and return the missing and the unused keys of both.

    Left to itself, transformers skips the adapter if peft is not installed, and otherwise hides which of the base
    model's weights are missing. So the base is loaded from a view of its folder without the adapter's config.

    As in transformers, a local folder holds its own base weights, and an adapter on the hub names its base model.
    """
    import_optional("peft", f"{repository.path} has an adapter, which")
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
        model, missing_in_base, unused = load_weights(without_adapter, variant)
    adapter = model.load_adapter(str(repository.folder))
    if adapter is None:  # Older releases do not tell which of the adapter's weights they have loaded.
        raise TransplantError(f"{repository.path} has an adapter, which needs transformers 5.10 or later. Upgrade it.")
    if adapter.unexpected_keys:
        raise CheckpointError(
            f"The adapter of {repository.path} does not fit a {type(model).__name__}, which has no place for "
            f"'{min(adapter.unexpected_keys)}'. Check 'architectures' in its config.json."
        )
    # An adapted layer keeps its own weights under `base_layer`.
    missing = {key for key in model.state_dict() if key.replace(".base_layer.", ".") in missing_in_base}
    return _LoadedWeights(model, missing | set(adapter.missing_keys), unused)


def _add_processors(source: Pretrained, transformers: ModuleType, repository: Repository) -> None:
    """Load the tokenizer and the processors that the repository has into `source`.

    One that fails to load is left out, with a note. The test inputs are then made from the config's sizes.
    """
    problems = {}

    def try_to_load(class_name: str) -> object:
        try:
            auto = getattr(transformers, class_name)
            return auto.from_pretrained(str(repository.folder), trust_remote_code=repository.trust_remote_code)
        except (OSError, ValueError, ImportError, KeyError, TypeError) as problem:
            problems[class_name] = first_line(problem)
            return None

    if any(map(repository.file, downloads.TOKENIZER_FILES)):
        source.tokenizer = try_to_load("AutoTokenizer")
        # Without its vocabulary, transformers makes a tokenizer that knows only the special tokens.
        files = list(getattr(source.tokenizer, "vocab_files_names", {}).values())
        if files and not any(map(repository.file, [*files, "tokenizer.json"])):
            source.tokenizer = None
            problems["AutoTokenizer"] = f"There is no {files[0]}."
        if source.tokenizer is None:
            source.notes.append(f"The tokenizer cannot be loaded, so it is left out: {problems['AutoTokenizer']}")
    if any(map(repository.file, downloads.PROCESSOR_FILES)):
        source.image_processor = try_to_load("AutoImageProcessor")
        source.feature_extractor = try_to_load("AutoFeatureExtractor")
        if source.image_processor is None and source.feature_extractor is None:
            source.notes.append(f"The processor cannot be loaded, so it is left out: {problems['AutoImageProcessor']}")

        def load_processor() -> object:
            with repository.reading(), quietly(transformers):
                return transformers.AutoProcessor.from_pretrained(
                    str(repository.folder), trust_remote_code=repository.trust_remote_code
                )

        source.load_processor = load_processor


def _use_built_in_attention(config: "PreTrainedConfig") -> None:
    """Reset the attention kernel of a config and of those inside it to the default, unless it is PyTorch's own.

    A config may name a kernel that needs a GPU, or one that transformers would download and run.
    """
    if config._attn_implementation not in _BUILT_IN_ATTENTION:
        config._attn_implementation = None
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if part is not None:
            _use_built_in_attention(part)


def _model_class(
    transformers: ModuleType, config: "PreTrainedConfig", repository: Repository, generates: bool
) -> "PreTrainedModel":
    """Return the class that saved the model, or an Auto class that resolves to a suitable one.

    If the model `generates`, the class must have a head that predicts tokens.
    """
    saved_by = config.architectures or []
    auto_map = getattr(config, "auto_map", None) or {}  # It maps Auto classes to classes in the repository's code.
    remote_autos = [auto for auto, path in auto_map.items() if str(path).rpartition(".")[2] in saved_by]
    names = remote_autos if remote_autos and repository.trust_remote_code else [*saved_by, *remote_autos]
    for kind in filter(None, (getattr(transformers, name, None) for name in names)):
        is_auto = kind.__name__ in auto_map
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
    takes_speech = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
    return transformers.AutoModelForSpeechSeq2Seq if takes_speech else transformers.AutoModelForSeq2SeqLM
