"""Pattern fusion: replaces operators that spell out a known layer, such as a norm, by that layer."""
