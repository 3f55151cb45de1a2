"""A reference model made of a NumPy function, for testing validation without PyTorch or Keras."""

from types import SimpleNamespace

import numpy as np

from transplant.parity.metrics.noise import RoundingNoise
from transplant.parity.references.base import ReferenceModel
from transplant.reference.sample import Origin, Sample


class FixedNoise(RoundingNoise):
    """Every rerun moves each output by the same amounts, so the spread is known."""

    def __init__(self, outputs, shifts=None, includes_flips=False):
        super().__init__()
        self.includes_flips = includes_flips
        self.pairs = [(y, y + shift) for y, shift in zip(outputs, shifts or [0] * len(outputs), strict=True)]

    def rerun(self):
        return self.pairs


class FakeReference(ReferenceModel):
    """`function` maps a list of arrays to a list of arrays. The batch is dynamic, and no axes are transposed."""

    def __init__(self, function, *examples, output_names=("y",), tied_labels=()):
        self.function = function
        self.tied_labels = tied_labels
        self.random = np.random.default_rng(1000)
        self.samples = [self.make_sample(f"sample {index}", inputs) for index, inputs in enumerate(examples)]
        inputs, outputs = self.example.inputs, self.example.expected
        self.input_axes = [tuple(range(x.ndim)) for x in inputs]
        self.output_axes = [tuple(range(y.ndim)) for y in outputs]
        self.output_dtypes = [y.dtype.name for y in outputs]
        self.output_names = list(output_names)
        self.keras_model = SimpleNamespace(
            outputs=[SimpleNamespace(shape=(None, *y.shape[1:])) for y in outputs], count_params=lambda: 0
        )

    def to_keras_inputs(self, inputs):
        return [np.array(x) for x in inputs]

    def output_to_input(self, output, like):
        return output.astype(like.dtype)

    def make_sample(self, label, inputs):
        return Sample(label, list(inputs), self.function(list(inputs)))

    def rounding_noise(self, sample, includes_flips=False):
        return FixedNoise(sample.expected, includes_flips=includes_flips)

    def has_near_tie(self, sample):
        return sample.label in self.tied_labels

    def resample(self, sample, may_shrink):
        for _ in range(3):
            fresh = self.make_sample(
                "other inputs", [self.random.normal(size=x.shape).astype("f4") for x in sample.inputs]
            )
            fresh.origin = Origin.DRAWN
            yield fresh


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")
