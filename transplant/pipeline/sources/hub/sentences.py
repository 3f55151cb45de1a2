"""The steps that a sentence-transformers folder lists after its transformer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from transplant import checkpoints
from transplant._support.trees import as_list
from transplant.errors import CheckpointError, UnsupportedError
from transplant.pipeline.sources.hub.repository import Repository


def _places(mask: Tensor) -> Tensor:
    """Counts from 1 at each text's first token, so that padding on the left changes nothing."""
    return (mask.cumsum(1) > 0).to(mask.dtype).cumsum(1) * mask


def _mean(tokens: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


# By mode: its key in older files, and the pooling of (batch, length, width) under a (batch, length, 1) mask.
_POOLINGS: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda x, mask: (x * mask * (mask.cumsum(1) == 1)).sum(1)),
    "max": ("max_tokens", lambda x, mask: x.masked_fill(mask == 0, -torch.inf).amax(1)),
    "mean": ("mean_tokens", _mean),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x, mask: _mean(x, mask, 0.5)),
    "weightedmean": ("weightedmean_tokens", lambda x, mask: _mean(x, _places(mask))),
    "lasttoken": ("lasttoken", lambda x, mask: (x * mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))).sum(1)),
}
# Settings that change the numbers, at the values that are reproduced here.
_USUAL = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_input_name": "sentence_embedding",
    "use_residual": False,
    "include_prompt": True,
}
# The library reads the first of these that exists.
_TRANSFORMER_SETTINGS = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_DOWNLOAD_ARGUMENTS = ("trust_remote_code", "subfolder", "token", "cache_dir", "revision", "local_files_only")
# These change only the speed or the precision of the model.
_NEUTRAL_MODEL_ARGUMENTS = (
    "dtype",
    "torch_dtype",
    "attn_implementation",
    "device_map",
    "low_cpu_mem_usage",
    "add_pooling_layer",
)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


class SentenceEmbedding(nn.Module):
    def __init__(self, model: nn.Module, modes: list[str], after: list[nn.Module], width: int | None) -> None:
        super().__init__()
        self.model, self.modes, self.after, self.width = model, modes, nn.Sequential(*after), width

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        tokens = self.model.base_model(input_ids=input_ids, attention_mask=attention_mask, **types).last_hidden_state
        mask = attention_mask[..., None].to(tokens.dtype)
        pooled = torch.cat([_POOLINGS[mode][1](tokens, mask) for mode in self.modes], -1)
        return {"sentence_embedding": self.after(pooled)[:, : self.width]}


def _refusal(repository: Repository, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{repository.path} has {what}, which is not read from a folder. Load it with sentence-transformers, and pass "
        "that module to `transplant.convert`."
    )


def _settings(repository: Repository, name: str, output: str = "sentence_embedding", is_required: bool = False) -> Any:
    settings = repository.settings(name, is_required)
    for key, usual in (_USUAL | {"module_output_name": output}).items():
        if settings.get(key) not in (None, usual):
            raise _refusal(repository, f"{key}={settings[key]} in {name}")
    return settings


def _dense(repository: Repository, folder: str, dtype: torch.dtype) -> nn.Module:
    settings = _settings(repository, f"{folder}/config.json")
    package, _, name = settings.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not package.startswith("torch.nn") or not hasattr(nn, name):
        raise _refusal(repository, f"the activation {package}.{name}")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True), dtype=dtype)
    if not (file := repository.file(f"{folder}/model.safetensors") or repository.file(f"{folder}/pytorch_model.bin")):
        raise CheckpointError(f"{repository.path} has no weights in {folder}.")
    weights = checkpoints.read(file).select([f"linear.{key}" for key in linear.state_dict()])
    linear.load_state_dict({key: weights[f"linear.{key}"] for key in linear.state_dict()})
    return nn.Sequential(linear, getattr(nn, name)())


@dataclass
class Steps:
    """What a sentence-transformers folder adds to its transformer.

    Attributes:
        config_changes: Values that replace those in the transformer's config.json.
        poolings: The modes, whose results are concatenated. There are none if the transformer is the only step.
        after: The kind and the folder of each step after the pooling.
        width: The length that the embedding is cut to.
        notes: What the library does outside the model, for the report.
    """

    config_changes: dict[str, object]
    notes: list[str]
    poolings: list[str] = field(default_factory=list)
    after: list[tuple[str, str]] = field(default_factory=list)
    width: int | None = None


def read_steps(repository: Repository) -> Steps | None:
    """Reads and checks the folder's settings. Returns None for a model that sentence-transformers did not save."""
    is_expected = repository.file("1_Pooling/config.json") is not None
    if not (modules := repository.settings("modules.json", is_required=is_expected)):
        return None
    whole = repository.settings("config_sentence_transformers.json")
    library_class = whole.get("model_type", "SentenceTransformer")
    kinds, folders = list(map(_kind_of, modules)), [module["path"] for module in modules]
    if folders[0] not in ("", "."):
        raise _refusal(repository, f"its transformer in the subfolder {folders[0]}")
    name = next(filter(repository.file, _TRANSFORMER_SETTINGS), _TRANSFORMER_SETTINGS[0])
    steps = Steps(_config_changes(repository, name), _tokenizing_notes(whole, repository.settings(name)))
    if library_class == "CrossEncoder" and kinds == ["Transformer"]:
        steps.notes.append("The outputs are the logits, before the activation that `CrossEncoder.predict` applies.")
        return steps
    is_embedding = library_class == "SentenceTransformer" and kinds[:2] == ["Transformer", "Pooling"]
    if not is_embedding or not {"Dense", "Normalize"}.issuperset(kinds[2:]):
        raise _refusal(repository, f"a {library_class} of the modules {', '.join(kinds)}")
    _settings(repository, name, "token_embeddings")
    pooling = _settings(repository, f"{folders[1]}/config.json", is_required=True)
    older = [mode for mode, (key, _) in _POOLINGS.items() if pooling.get(f"pooling_mode_{key}")]
    modes = as_list(pooling.get("pooling_mode") or older or "mean")
    if unknown := set(modes) - set(_POOLINGS):
        raise _refusal(repository, f"the pooling '{unknown.pop()}'")
    after = list(zip(kinds[2:], folders[2:], strict=True))
    for kind, folder in after:
        _settings(repository, f"{folder}/config.json", is_required=kind == "Dense")
    return replace(steps, poolings=modes, after=after, width=whole.get("truncate_dim"))


def _kind_of(module: dict[str, str]) -> str:
    return module["type"].rpartition(".")[2] if module["type"].startswith("sentence_transformers.") else module["type"]


def _arguments(settings: dict[str, Any], old_key: str, new_key: str) -> dict[str, object]:
    """The arguments that the library passes on to transformers, without those that only say how to find files."""
    given = settings.get(old_key, settings.get(new_key)) or {}
    return {key: value for key, value in given.items() if key not in _DOWNLOAD_ARGUMENTS}


def _config_changes(repository: Repository, name: str) -> dict[str, object]:
    settings = repository.settings(name)
    for key, value in _arguments(settings, "model_args", "model_kwargs").items():
        if key not in _NEUTRAL_MODEL_ARGUMENTS:
            raise _refusal(repository, f"the model argument {key}={value} in {name}")
    return _arguments(settings, "config_args", "config_kwargs")


def _tokenizing_notes(whole: dict[str, Any], text: dict[str, Any]) -> list[str]:
    habits = []
    if prompt := (whole.get("prompts") or {}).get(whole.get("default_prompt_name")):
        habits.append(f"puts {prompt!r} before each text")
    if text.get("max_seq_length"):
        habits.append(f"cuts a text at {text['max_seq_length']} tokens")
    if text.get("do_lower_case"):
        habits.append("puts a text in lower case")
    if arguments := _arguments(text, "tokenizer_args", "processor_kwargs") | (text.get("processing_kwargs") or {}):
        habits.append(f"gives the tokenizer {arguments}")
    return [f"sentence-transformers {habit}. Do so when you tokenize." for habit in habits]


def with_pooling(model: Any, steps: Steps, repository: Repository) -> nn.Module:
    """The model as the library would run it."""
    after = [
        _dense(repository, folder, model.dtype) if kind == "Dense" else Normalize() for kind, folder in steps.after
    ]
    return SentenceEmbedding(model, steps.poolings, after, steps.width).eval()
