"""Tiny language models whose dense layers are wide enough for int4, and a tokenizer that reads English."""

import string

import tokenizers
import torch
import transformers

from helpers.tiny_models import tiny

WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "vocab_size": 104}
PAIR = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}


def letters():
    """One token for each character, after a start token."""
    words = ["<pad>", "<s>", "</s>", "<unk>", *string.printable]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(words)}, [], unk_token="<unk>"))
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>", pad_token="<pad>")


def llama_with_outliers(**options):
    """As in trained models, a few channels after each norm are far larger than the rest. The table is tied."""
    settings = {**WIDE, "num_hidden_layers": 1, "num_key_value_heads": 2, "max_position_embeddings": 64, **options}
    model = tiny("llama", "AutoModelForCausalLM", tie_word_embeddings=True, **settings)
    readers = {model.model.norm: [model.lm_head]}
    for layer in model.model.layers:
        readers[layer.input_layernorm] = [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj]
        readers[layer.post_attention_layernorm] = [layer.mlp.gate_proj, layer.mlp.up_proj]
    with torch.no_grad():
        for norm, dense_layers in readers.items():
            norm.weight[[3, 40]] = torch.tensor([400.0, -300.0])
            for dense in dense_layers:
                dense.weight[:, [3, 40]] /= 300
    return model


def t5():
    return tiny("t5", "AutoModelForSeq2SeqLM", **WIDE, d_kv=16, d_ff=96, num_decoder_layers=2, decoder_start_token_id=0)


def whisper():
    """It hears one second, as 100 frames of 16 bands."""
    sizes = {"num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 40, "decoder_attention_heads": 4}
    tokens = {"decoder_start_token_id": 1, "begin_suppress_tokens": None}
    return tiny("whisper", "AutoModelForSpeechSeq2Seq", **WIDE, **PAIR, **sizes, **tokens)
