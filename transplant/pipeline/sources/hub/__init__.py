"""Converts pretrained models of transformers and timm, by their name on the Hugging Face Hub or from a folder.

`pipeline/job.py` drives these steps:

1. `repository` and `downloads` make the files available, and `loading` builds the model from them.
2. `example` finds inputs that the model accepts among the candidates of `inputs`, since the user gives none.
3. The model and that example then take the ordinary path for an `nn.Module`.

For `--generate`, `generation` replaces step 2, and converts the methods in `generation_steps` instead of `forward`.
"""
