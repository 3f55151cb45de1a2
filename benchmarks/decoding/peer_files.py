"""Writes the peers' files. It runs in the peers' environment, where transplant is not installed.

python -m benchmarks.decoding.peer_files MODEL CONTEXT FILE
"""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import transformers


def write_litert_torch_bundle(name: str, context: int, path: Path) -> None:
    """Exports with litert-torch's defaults, which are 8-bit dynamic quantization and prefill in chunks of 128."""
    from litert_torch.generative.export_hf.export import export

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        export(name, folder, cache_length=context)
        (bundle,) = Path(folder).glob("*.litertlm")
        bundle.replace(path)


def write_gguf(name: str, path: Path) -> None:
    """Writes a model of the Llama architecture for llama.cpp, with every matrix in Q8_0."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, transformers.AutoTokenizer.from_pretrained(name))

    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():  # This lists a tied matrix once, as llama.cpp expects.
        array = parameter.detach().numpy()
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            array = _interleave_halves(array, config.head_dim)
        kind = gguf.GGMLQuantizationType.Q8_0 if array.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(gguf_names.get_name(key, [".weight"]), gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleave_halves(matrix: np.ndarray, head_width: int) -> np.ndarray:
    """Reorders each head's rows: transformers rotates row i with row i + half, and llama.cpp rotates neighbours."""
    return matrix.reshape(-1, 2, head_width // 2, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: transformers.PreTrainedTokenizerFast) -> None:
    """Adds SmolLM's byte-level tokenizer, so that the file can be seen to continue a text as the others do."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    special = tokenizer.get_added_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


def main(name: str, context: str, file: str) -> None:
    path = Path(file)
    if path.suffix == ".litertlm":
        write_litert_torch_bundle(name, int(context), path)
    else:
        unfinished = path.with_suffix(".part")
        write_gguf(name, unfinished)
        unfinished.replace(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
