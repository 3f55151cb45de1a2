"""Small random models of Hugging Face's architectures."""

import torch
import transformers

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TOKENS = {"vocab_size": 90, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def tiny(kind, auto="AutoModel", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **TOKENS, **options})
    model = getattr(transformers, auto).from_config(config).eval()
    for weight in model.parameters():  # at their usual scale, an untrained model repeats one token
        if weight.ndim > 1:
            weight.data = torch.randn(weight.shape) * 1.5 / weight.shape[-1] ** 0.5
    return model


def tokens(rows=2, length=7):
    mask = torch.arange(length) < length - torch.arange(rows)[:, None]
    return {"input_ids": torch.randint(3, 90, (rows, length)), "attention_mask": mask.long()}


TOKEN_SHAPES = [("batch", "length")] * 2
