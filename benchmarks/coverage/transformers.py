"""A tiny random model of each architecture in transformers' `AutoModel` table, converted from its folder alone."""

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Iterator

import numpy as np
import torch
import transformers
from torch import nn
from torch.utils import _pytree as pytree
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import transplant
from benchmarks.coverage.judging import awakened_parameters, largest_error
from benchmarks.coverage.runner import AT_THE_EXAMPLES_SIZES, OWN_CHECK_ONLY, LeftOut
from transplant._support.notes import NoteKind
from transplant.pipeline.result import Result
from transplant.pipeline.sources.hub import example, grids
from transplant.pipeline.sources.hub.loading import Pretrained
from transplant.spec.model import Input

MAX_PARAMETERS = 30_000_000
DEPTH = r"(num_|n_)?(hidden_|encoder_|decoder_|\w+_)?(layers?|blocks)|depth"
# A config's number is replaced by the first rule that fits its name, unless it is smaller already.
SIZES = {
    r".*vocab_size.*": 300,
    r"mamba_d_head": 32,
    r".*heads?": 4,
    r".*(per_tok|per_token|(?<!index_)top_?k|selected_experts|moe_k)": 2,
    r".*experts": 4,
    r"(n|topk)_group|(mamba_)?n_?groups": 1,
    r".*(rope_head_dim|rotary_dim)": 8,
    r".*head_(dim|size)|d_kv|d_head": 16,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model|n_embd|emb_dim)|dim": 64,
    r".*(intermediate_size\w*|ffn_dim|d_ff|d_inner|n_inner|mlp_dim|ff_dim|lora_rank|projection_dim)": 48,
    r"image_size": 64,
    r"num_queries": 6,  # among hundreds, an untrained model has a near-tie on every input
}
# For defaults that are None.
UNSET = {"head_dim": 16, "num_key_value_heads": 2, "vocab_size": 300, "prediction_length": 4, "num_experts_per_tok": 2}
UNSET |= {"pad_token_id": 1}
# For heads whose size is tied to other settings.
WIDE_HEADS = {r".*(head_(dim|size)|rotary_dim)": 0, r".*heads?": 2, r".*hidden_size": 256}
# The last resort shrinks only what nothing else is tied to.
UNTIED = {rule: most for rule, most in SIZES.items() if re.search("vocab|experts|intermediate|_group|queries", rule)}
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def names() -> list[str]:
    return list(MODEL_MAPPING_NAMES)


def shrunken(
    config: transformers.PreTrainedConfig, rules: dict[str, int], **given: object
) -> transformers.PreTrainedConfig:
    """Made anew, so that it works out again what follows from the sizes."""
    changes: dict[str, object] = {}
    for field in dataclasses.fields(config):
        name, value = field.name, vars(config).get(field.name)
        most = next((most for pattern, most in rules.items() if re.fullmatch(pattern, name)), None)
        if value is None and name in UNSET and rules.get(r".*heads?") == 4:
            changes[name] = UNSET[name]
        elif name == "backbone_config" and hasattr(value, "depths"):  # its widths are tied to the model's
            value.depths, changes[name] = [1] * len(value.depths), value
        elif isinstance(value, transformers.PreTrainedConfig) and name != "backbone_config":
            changes[name] = shrunken(value, rules)
        elif type(value) is int and most and value > most:
            changes[name] = most
        elif type(value) is int and re.fullmatch(r".*token_(id|index)", name) and value >= 300:
            changes[name] = 299 - len(changes) % 50
        elif name == "num_time_features":  # every trained model has some
            changes[name] = 2
        elif name in ("depths", "depth", "num_layers") and isinstance(value, list | tuple):
            changes[name] = [min(depth, 1) for depth in value]
    if 0 < (vars(config).get("num_key_value_heads") or 0) < vars(config).get("num_attention_heads", 0) and (
        "num_key_value_heads" in changes
    ):
        changes["num_key_value_heads"] //= 2
    return type(config)(**changes | given)


def _outline(name: str, rules: dict[str, int]) -> transformers.PreTrainedModel | None:
    """Without weights."""
    with contextlib.suppress(Exception), torch.device("meta"):
        outline = transformers.AutoModel.from_config(shrunken(transformers.AutoConfig.for_model(name), rules))
        for part in (part for part in outline.modules() if {"mrope_section", "inv_freq"} <= set(dir(part))):
            others = len(part.mrope_section or range(4)) - 1  # the sections must add up to the shrunken head
            part.config.rope_parameters["mrope_section"] = [part.inv_freq.shape[-1] - others, *[1] * others]
        return outline
    return None


def _lively(model: transformers.PreTrainedModel) -> nn.Module:
    """Where the picture fades in small weights, a detector picks its queries among scores that differ in one bit."""
    for layer in model.modules() if hasattr(model.config, "num_queries") else ():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d):
            nn.init.ones_(layer.weight)
    return awakened_parameters(model)


def _tiny_models(name: str) -> Iterator[transformers.PreTrainedModel]:
    """Narrow and shallow first. A second layer is kept only where it brings another kind of module."""
    narrow = [
        (2, SIZES),
        (2, WIDE_HEADS | SIZES),
        (6, SIZES),
        (0, SIZES),
        (2, {".*vocab_size.*": 300, "num_queries": 6}),
    ]
    for depth, sizes in (*narrow, (1, UNTIED), (0, UNTIED)):
        outline, most = _outline(name, {DEPTH: depth} | sizes), MAX_PARAMETERS * (4 if sizes is UNTIED else 1)
        if outline is None or outline.num_parameters() > most or type(outline).forward is nn.Module.forward:
            continue
        one = _outline(name, {DEPTH: 1} | sizes)
        is_enough = one is not None and set(map(type, one.modules())) == set(map(type, outline.modules()))
        for chosen in [one] * is_enough + [outline]:
            with contextlib.suppress(Exception):
                torch.manual_seed(0)
                yield _lively(transformers.AutoModel.from_config(chosen.config)).eval()


def tiny(name: str) -> transformers.PreTrainedModel:
    """Sizes that do not fit each other may only show in a run, so one that runs is preferred."""
    refusals = []
    for model in _tiny_models(name):
        try:
            grids.fix_grid(source := Pretrained(model, model.config), {})
            example.forward_example(source, example.prepare(source))
            return model
        except transplant.UnsupportedError as problem:
            refusals.append(problem)
    raise refusals[-1] if refusals else LeftOut()


def _fresh(name: str, described: Input) -> torch.Tensor:
    """At a batch of 3, and a longer text."""
    more = {"batch": 1, "sequence": 2}
    shape = [size + more.get(axis, 0) for axis, size in zip(described.shape, described.example, strict=True)]
    if described.dtype == "float32":
        return torch.randn(shape)
    low, high = described.range or (0, 1)
    drawn = torch.randint(int(low), int(high) + 1, shape)
    drawn = drawn.sort().values if name == "bbox" else drawn  # a box ends after it begins
    return (drawn.sort(descending=True).values if high == 1 else drawn).to(getattr(torch, described.dtype))


def _convert(folder: str) -> Result:
    """Converts a multimodal model for text alone if the refusal advises that."""
    try:
        return transplant.convert_pretrained(folder, layout="torch")
    except transplant.UnsupportedError as problem:
        if "--text-only" not in str(problem):
            raise
    return transplant.convert_pretrained(folder, layout="torch", text_only=True)


def check(name: str) -> str:
    """Returns the inputs, followed by a remark if the comparison could not use new sizes."""
    with tempfile.TemporaryDirectory() as folder:
        (model := tiny(name)).save_pretrained(folder)
        result = _convert(folder)
        model = type(model).from_pretrained(folder)
        grids.fix_grid(Pretrained(model, model.config), {})
        for config in (model.config, model.config.get_text_config()):
            config.use_cache = False  # with it, some leave out their causal mask
    inputs = ", ".join(f"{key}[{','.join(map(str, one.shape))}]" for key, one in result.spec.inputs.items())
    if any(note.kind is NoteKind.RANDOMNESS for note in result.report.model_notes):
        return inputs + OWN_CHECK_ONLY  # Only that check can feed both sides the same draws.
    remark = ""
    for _ in range(3):  # a near-tie among experts or queries spoils one sample, not three
        fresh = {
            key: _fresh(key, described) for key, described in result.spec.inputs.items() if key not in result.state
        }
        try:
            expected = _outputs(model, fresh)
        except (ValueError, RuntimeError):  # For example, a text needs a placeholder token for each part of an image.
            fresh, remark = _with_the_examples_integers(result), AT_THE_EXAMPLES_SIZES
            expected = _outputs(model, fresh)
        arrays = [*(x.numpy() for x in fresh.values()), *result.state.values()]
        got = result.model(arrays if len(arrays) > 1 else arrays[0])
        got = [got[key] for key in result.spec.outputs] if isinstance(got, dict) else pytree.tree_leaves(got)
        got = got[: len(got) - len(result.state)]
        if (error := largest_error(expected, list(map(np.asarray, got)))) <= 1e-4:
            return inputs + remark
    raise AssertionError(f"error {error:.1e}")


def _with_the_examples_integers(result: Result) -> dict[str, torch.Tensor]:
    """Returns the example that the conversion has found, with new noise in place of its floats."""
    found = zip(result.spec.inputs, result._validator.reference.example.inputs, strict=True)
    return {name: torch.randn_like(x) if x.is_floating_point() else x for name, x in found if name not in result.state}


@torch.no_grad()
def _outputs(model: nn.Module, inputs: dict[str, torch.Tensor]) -> list[np.ndarray]:
    named = dict(model(**inputs))
    named.pop("image_outputs", None)  # transplant leaves out these intermediate results of the vision encoder.
    leaves = pytree.tree_leaves(named, _is_no_container)
    return [y.numpy() for y in leaves if torch.is_tensor(y)]


def _is_no_container(thing: object) -> bool:
    return not isinstance(thing, dict | list | tuple)
