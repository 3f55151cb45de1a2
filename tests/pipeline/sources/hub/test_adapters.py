"""A PEFT adapter's folder gives the model that was trained: its base model, with the adapter applied."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from helpers.command_runs import run
from helpers.conversion_checks import assert_same, keras_outputs
from helpers.tiny_models import tiny, tokens
from safetensors.torch import load_file, save_file

import transplant
from transplant.pipeline.sources.hub.loading import load
from transplant.pipeline.sources.hub.repository import Repository

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def lora(*targets, **options):
    return peft.LoraConfig(r=2, target_modules=list(targets) or ["value"], **options)


@torch.no_grad()
def trained(base, settings):
    """Saves an adapter, all of whose trainable weights differ from their initial values."""
    model = peft.get_peft_model(base, settings)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained("adapter")
    return model.eval()


def from_base(kind="bert", saved_as="AutoModel", loaded_as=None, **options):
    tiny(kind, saved_as).save_pretrained("base")
    return getattr(transformers, loaded_as or saved_as).from_pretrained("base", **options)


def edit(**changes):
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def assert_loads(model, folder="adapter"):
    source, given = load(Repository(Path(folder))), tokens()
    torch.testing.assert_close(source.model(**given)[0], model(**given)[0])
    return source


def with_more_tokens():
    base = from_base("llama", "AutoModelForCausalLM")
    base.resize_token_embeddings(base.config.vocab_size + 3, mean_resizing=False)
    return base


ADAPTERS = {
    "no_task": (lambda: from_base("bert", "AutoModelForMaskedLM", "AutoModel"), lambda: lora()),
    "new_head": (
        lambda: from_base("bert", "AutoModel", "AutoModelForSequenceClassification", num_labels=5),
        lambda: lora(task_type="SEQ_CLS"),
    ),
    "other_head": (
        lambda: from_base("bert", "AutoModelForTokenClassification", num_labels=5, ignore_mismatched_sizes=True),
        lambda: lora(task_type="TOKEN_CLS"),
    ),
    "task_that_misleads": (
        lambda: from_base("bert", "AutoModelForMaskedLM"),
        lambda: lora(task_type="FEATURE_EXTRACTION"),
    ),
    "dora_and_biases": (from_base, lambda: lora(use_dora=True, bias="all")),
    "ia3": (from_base, lambda: peft.IA3Config(target_modules=["value"], feedforward_modules=[])),
    "more_tokens": (with_more_tokens, lambda: lora("v_proj", task_type="CAUSAL_LM")),
    "prompt": (
        lambda: from_base("llama", "AutoModelForCausalLM"),
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ),
}


@pytest.mark.unit
@pytest.mark.parametrize("name", ADAPTERS)
def test_the_loaded_model_is_the_trained_one(name):
    make_base, make_settings = ADAPTERS[name]
    model = trained(make_base(), make_settings())
    missing = assert_loads(model).missing_keys
    assert all("original_module" in key or "pooler" in key for key in missing)


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
@torch.no_grad()
def test_an_adapter_converts(name):
    make_base, make_settings = ADAPTERS[name]
    model = trained(make_base(), make_settings())
    result = transplant.convert_pretrained("adapter", outputs=["last_hidden_state"] if name == "no_task" else None)
    given = tokens(3, 9)
    given["token_type_ids"] = given["input_ids"] % 2
    given = {name: given[name] for name in result.spec.inputs}
    assert_same(keras_outputs(result, list(given.values()))[:1], [model(**given)[0].numpy()])


@pytest.mark.unit
def test_a_base_folder_is_found_beside_the_adapter():
    model = trained(from_base(), lora())
    for name in ("base", "adapter"):
        shutil.move(name, Path("moved", name))
    assert_loads(model, "moved/adapter")


@pytest.mark.unit
def test_the_tokenizer_is_the_adapters_or_else_the_bases():
    trained(from_base(), lora())
    for folder, word in (("base", "old"), ("adapter", "new")):
        Path(folder, "vocab.txt").write_text(f"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n{word}\n")
        assert load(Repository(Path("adapter"))).tokenizer.tokenize(word) == [word]


@pytest.mark.unit
def test_weights_that_no_file_holds_are_missing():
    trained(from_base(), lora())
    weights = load_file("adapter/adapter_model.safetensors")
    lost = min(weights)
    save_file({key: x.clone() for key, x in weights.items() if key != lost}, "partial")
    Path("partial").replace("adapter/adapter_model.safetensors")
    expected = lost.removeprefix("base_model.model.").replace(".weight", ".default.weight")
    assert load(Repository(Path("adapter"))).missing_keys == [expected]


@pytest.mark.unit
@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"base_model_name_or_path": None}, 2, "does not name its base model. Set 'base_model_name_or_path'"),
        ({"base_model_name_or_path": "./gone"}, 2, "is the folder ./gone, which is not here"),
        ({"base_model_name_or_path": "."}, 2, "That is the base model of adapter"),
        ({"target_modules": ["query"]}, 2, "does not fit a BertModel, which has no place for 'encoder.layer.0"),
        ({"megatron_config": {"a": 1}, "megatron_core": "own"}, 3, "imports a module that its config names"),
    ],
)
def test_an_adapter_that_cannot_be_applied_says_why(changes, status, message):
    trained(from_base(), lora())
    edit(**changes)
    assert message in run("convert adapter", status).err


@pytest.mark.unit
def test_generation_never_drops_a_learned_prompt():
    make_base, make_settings = ADAPTERS["prompt"]
    trained(make_base(), make_settings())
    assert "puts learned tokens before the text" in run("convert adapter --generate", 3).err
