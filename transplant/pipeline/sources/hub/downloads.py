"""Downloads every file that transformers will read, so that `loading` can give it a folder and not a name.

Given a name, transformers treats a file that fails to download as one that does not exist, and silently uses
defaults. It also prefers a local folder of the same name.
"""

from pathlib import PurePosixPath

from transplant.errors import CheckpointError
from transplant.pipeline.sources.hub.repository import CONFIG, Repository

ADAPTER = "adapter_config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# transformers uses its defaults where one of these cannot be parsed.
_SETTINGS = ("generation_config.json", "tokenizer_config.json", *PROCESSOR_FILES)
# These are asked for one by one if the hub does not list the repository's files.
_OTHER_FILES = (
    *TOKENIZER_FILES,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_SMALL_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".spm", ".tiktoken", ".codes", ".bpe")
# The braces take the variant, as in `model.fp16.safetensors`. The variants are in order of precision.
_WEIGHTS = (
    "model{}.safetensors",
    "model.safetensors.index{}.json",
    "pytorch_model{}.bin",
    "pytorch_model.bin.index{}.json",
)
_VARIANTS = (None, "fp32", "bf16", "fp16")


def download_settings(repository: Repository) -> None:
    """Download all but the weights: the configs, the tokenizer's files, and the code if it is trusted."""
    for name in _SETTINGS:
        repository.settings(name)  # This raises an error for invalid JSON.
    if repository.listing is None:
        names = list(_OTHER_FILES)
        if repository.trust_remote_code:
            names += _code_files(repository)
    else:
        suffixes = (*_SMALL_SUFFIXES, ".py") if repository.trust_remote_code else _SMALL_SUFFIXES
        names = [name for name in repository.listing if "/" not in name and PurePosixPath(name).suffix in suffixes]
    for name in names:
        repository.file(name)


def _code_files(repository: Repository) -> set[str]:
    """Return the Python files that the config's `auto_map` names. A name with `--` lies in another repository."""
    classes = repository.settings(CONFIG).get("auto_map", {}).values()
    return {f"{name.rpartition('.')[0]}.py" for name in classes if isinstance(name, str) and "--" not in name}


def download_weights(repository: Repository) -> str | None:
    """Download the repository's most precise weights, and return their variant. The plain files have None."""
    named = repository.settings(CONFIG).get("transformers_weights")
    if named:
        _download_with_shards(repository, named)
        return None
    for variant in _VARIANTS:
        for pattern in _WEIGHTS:
            name = pattern.format(f".{variant}" if variant else "")
            if repository.file(name):
                _download_with_shards(repository, name)
                return variant
    raise CheckpointError(f"{repository.path} holds no weights: neither model.safetensors nor pytorch_model.bin.")


def _download_with_shards(repository: Repository, name: str) -> None:
    """Download a file of weights, or an index and all the shards that it lists."""
    repository.required_file(name)
    if name.endswith(".json"):
        for shard in sorted(set(repository.settings(name)["weight_map"].values())):
            repository.required_file(shard)


def download_adapter(repository: Repository) -> None:
    """Download the weights of a PEFT adapter."""
    if not (repository.file("adapter_model.safetensors") or repository.file("adapter_model.bin")):
        raise CheckpointError(f"{repository.path} has an {ADAPTER}, but lacks adapter_model.safetensors.")
