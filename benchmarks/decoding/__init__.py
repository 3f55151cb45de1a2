"""Times a language model's prefill and decoding beside litert-torch's bundle and llama.cpp."""
