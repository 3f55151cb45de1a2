"""A step whose sizes depend on the cache's length cannot update the runtime's buffers in place."""

import pytest
import transformers

import transplant


def test_a_model_that_derives_a_size_from_the_position_is_refused():
    sizes = {"vocab_size": 50, "d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 24}
    transformers.TrOCRForCausalLM(transformers.TrOCRConfig(**sizes)).save_pretrained("model")
    with pytest.raises(transplant.UnsupportedError, match="would not be fixed"):
        transplant.convert_pretrained("model", generate=True, context=16)
