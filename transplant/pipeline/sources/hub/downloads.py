"""Downloads all that transformers will read, so that it can load from a folder.

Given a name, transformers takes a file that it cannot download for one that does not exist, and prefers a local folder
of the same name.
"""

from pathlib import PurePosixPath

from transplant.errors import CheckpointError
from transplant.pipeline.sources.hub.repository import CONFIG, Repository

ADAPTER = "adapter_config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# transformers uses its defaults where one of these cannot be parsed.
_SETTINGS = ("generation_config.json", "tokenizer_config.json", *PROCESSOR_FILES)
_OTHER_FILES = (
    *TOKENIZER_FILES,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_SMALL_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".spm", ".tiktoken", ".codes", ".bpe")
_WEIGHTS = (
    "model{}.safetensors",
    "model.safetensors.index{}.json",
    "pytorch_model{}.bin",
    "pytorch_model.bin.index{}.json",
)
_VARIANTS = (None, "fp32", "bf16", "fp16")


def download_settings(repository: Repository) -> None:
    """Everything but the weights: the configs, the tokenizer's files, and the repository's code if that is trusted."""
    for name in _SETTINGS:
        repository.settings(name)
    if repository.listing is None:
        names = [*_OTHER_FILES, *(_code_files(repository) if repository.trust_remote_code else ())]
    else:
        suffixes = (*_SMALL_SUFFIXES, ".py") if repository.trust_remote_code else _SMALL_SUFFIXES
        names = [name for name in repository.listing if "/" not in name and PurePosixPath(name).suffix in suffixes]
    for name in names:
        repository.file(name)


def _code_files(repository: Repository) -> set[str]:
    classes = repository.settings(CONFIG).get("auto_map", {}).values()
    return {f"{name.rpartition('.')[0]}.py" for name in classes if isinstance(name, str) and "--" not in name}


def download_weights(repository: Repository) -> str | None:
    """Downloads the most precise set of weights that is there, and returns the name of its variant."""
    if named := repository.settings(CONFIG).get("transformers_weights"):
        _download_with_shards(repository, named)
        return None
    for variant in _VARIANTS:
        for pattern in _WEIGHTS:
            if repository.file(name := pattern.format(f".{variant}" if variant else "")):
                _download_with_shards(repository, name)
                return variant
    raise CheckpointError(f"{repository.path} holds no weights: neither model.safetensors nor pytorch_model.bin.")


def _download_with_shards(repository: Repository, name: str) -> None:
    repository.required_file(name)
    if name.endswith(".json"):
        for shard in sorted(set(repository.settings(name)["weight_map"].values())):
            repository.required_file(shard)


def download_adapter(repository: Repository) -> None:
    if not (repository.file("adapter_model.safetensors") or repository.file("adapter_model.bin")):
        raise CheckpointError(f"{repository.path} has an {ADAPTER}, but lacks adapter_model.safetensors.")
