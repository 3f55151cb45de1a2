"""Makes a plan from each kind of source: a live module, a config, a model file or a pretrained model."""
