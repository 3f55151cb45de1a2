"""Turns a language model of transformers into signatures over a cache of fixed size, as `--context` asks.

Nothing here knows an architecture. The model runs its own code, and gets a cache object of its own class.

1. `reference` runs transformers' `generate`, which shows what the model keeps between tokens.
2. `state` walks that cache object. It names each tensor in it, and can rebuild the object around other tensors.
3. `steps` wraps the model in methods that take and return those tensors.
4. `methods` compares the steps with `generate` at both ends of the cache, and returns the attempts to convert them.

`export/fixed_cache.py` describes the signatures.
"""
