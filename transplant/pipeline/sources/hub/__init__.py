"""Pretrained models, by their name on the Hugging Face Hub or from a folder."""
