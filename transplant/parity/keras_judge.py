"""A Keras model as the judge of its own files. It needs no PyTorch."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from transplant._support.backend import full_precision
from transplant._support.keras_private import calls_in, run_layers
from transplant.errors import TransplantError
from transplant.export.fed_draws import fed_draws
from transplant.export.runner import Runner, keras_runner
from transplant.parity import measure
from transplant.parity.judge import Judge
from transplant.parity.noise import Arrays, Noise, magnitudes, shaken
from transplant.reference.sample import Origin, Sample

_LENGTHS = (32, 64, 224, 16, 256, 8, 512, 1)  # to try on free axes, where no example is given
_ID_LIMITS = (1000, 100, 10)
_JUMP = 1e-3  # of an output's largest magnitude; a shaken run that moves it further has flipped a choice


class KerasJudge(Judge):
    """`examples` are labelled inputs. Without one, the example is drawn at the first sizes that the model takes."""

    def __init__(
        self, model: keras.Model, examples: Sequence[tuple[str, Arrays]], seed: int, tolerance: float | None = None
    ) -> None:
        measure.check_tolerance(tolerance)
        self.tolerance = tolerance or measure.TOLERANCE
        self.model, self.random = model, np.random.default_rng(seed)
        self.input_axes, self.output_axes = (
            [tuple(range(x.ndim)) for x in side] for side in (model.inputs, model.outputs)
        )
        self._run: Runner = keras_runner(model)
        self._noise: dict[tuple[Sample, bool], Noise] = {}
        self.samples = [self.sample(*example) for example in examples] or [self._drawn_example()]
        example, self.output_dtypes = self.samples[0].inputs, [y.dtype.name for y in self.samples[0].expected]
        self.draws = not all(
            map(functools.partial(np.array_equal, equal_nan=True), self._run(example), self._run(example))
        )
        others = [self._like("fresh inputs", example, 0, 0)]
        resized = (
            self._like("a second size", example, *change) for change in ((1, 3), (1, 32), (1, 0), (0, 3), (0, 32))
        )
        is_free = any(None in x.shape for x in model.inputs)
        self.samples += [*filter(None, others), *itertools.islice(filter(None, resized), is_free)]

    def follow_state(self, count: int) -> None:
        """Adds a stream of calls, which starts from the example."""
        self.state_count, state = count, self.samples[0].inputs[-count:]
        for frame in [self.samples[0], *self.stand_ins(self.samples[0], may_shrink=False)]:
            sample = self.sample("a stream of calls", [*frame.inputs[:-count], *state])
            self.samples.append(replace(sample, origin=Origin.STREAMED))
            state = sample.expected[-count:]

    def sample(self, label: str, inputs: Arrays) -> Sample:
        with full_precision(), fed_draws():
            return Sample(label, inputs, self._run(inputs))

    def noise(self, sample: Sample, includes_flips: bool = False) -> Noise:
        return self._noise.setdefault((sample, includes_flips), _KerasNoise(self.model, sample, includes_flips))

    def shows_near_tie(self, sample: Sample) -> bool:
        noise = _KerasNoise(self.model, sample, includes_flips=True)
        return any(measure.error(*pair) > _JUMP for _ in range(4) for pair in noise.usual_and_rerun())

    def stand_ins(self, tied: Sample, may_shrink: bool) -> Iterator[Sample]:
        return filter(None, (self._like("other inputs", tied.inputs, 0, 0) for _ in range(8)))

    def _tried(self, label: str, inputs: Arrays) -> Sample | None:
        with contextlib.suppress(TransplantError):
            sample = self.sample(label, inputs)
            if not any(np.isnan(y).any() for y in sample.expected if y.dtype.kind == "f"):
                return Sample(label, inputs, sample.expected, Origin.DRAWN)
        return None

    def _like(self, label: str, example: Arrays, more_rows: int, longer: int) -> Sample | None:
        """The example's own values in another order."""
        inputs = []
        for x, port in zip(example, self.model.inputs, strict=True):
            grown = [n + (port.shape[axis] is None) * (longer if axis else more_rows) for axis, n in enumerate(x.shape)]
            numbers = self.random.permutation(np.resize(x, grown).ravel()).reshape(grown)
            inputs.append(
                numbers * self.random.uniform(0.9, 1, grown).astype(x.dtype) if x.dtype.kind == "f" else numbers
            )
        return self._tried(label, inputs)

    def _drawn_example(self) -> Sample:
        ports = self.model.inputs
        lengths = _LENGTHS if any(None in x.shape[1:] for x in ports) else [1]
        draws: list[Callable[[list[int]], np.ndarray]] = [self.random.standard_normal, self.random.random]
        for length, draw in itertools.product(lengths, draws):
            shapes: list[list[int]] = [
                [(length if axis else 1) if n is None else n for axis, n in enumerate(x.shape)] for x in ports
            ]
            inputs = [
                np.asarray(draw(shape) if "float" in x.dtype else self.random.integers(2, size=shape)).astype(x.dtype)
                for x, shape in zip(ports, shapes, strict=True)
            ]
            if sample := self._tried("the example", inputs):
                return self._with_wider_ids(sample)
        raise TransplantError(
            "The model runs on none of the inputs that were drawn. Give an example: `example_inputs`, or --inputs."
        )

    def _with_wider_ids(self, sample: Sample) -> Sample:
        for place, x in enumerate(sample.inputs):
            for limit in (
                () if x.dtype.kind not in "iu" else (np.iinfo(x.dtype).max,) if x.itemsize == 1 else _ID_LIMITS
            ):
                ids = np.asarray(self.random.integers(limit, size=x.shape), x.dtype)
                if wider := self._tried(sample.label, [*sample.inputs[:place], ids, *sample.inputs[place + 1 :]]):
                    sample = wider
                    break
        return sample


class _KerasNoise(Noise):
    """Runs a Keras model again with each layer's result shaken. It cannot see the choices inside its layers."""

    def __init__(self, model: keras.Model, sample: Sample, includes_flips: bool) -> None:
        super().__init__()
        self.model, self.sample, self.includes_flips = model, sample, includes_flips
        self._seeds = itertools.count()

    def usual_and_rerun(self) -> list[tuple[np.ndarray, np.ndarray]]:
        try:
            with full_precision(), fed_draws():
                outputs = self._call(self.model)([self._shaken(tf.constant(x)) for x in self.sample.inputs])
        except tf.errors.OpError:
            return []
        return list(zip(self.sample.expected, map(np.asarray, keras.tree.flatten(outputs)), strict=True))

    def _call(self, layer: keras.Layer) -> Callable[..., object]:
        if isinstance(layer, keras.Model) and calls_in(layer):
            return lambda inputs, **_: run_layers(layer, inputs, self._call)
        return lambda *args, **kwargs: keras.tree.map_structure(self._shaken, layer(*args, **kwargs))

    def _shaken(self, tensor: tf.Tensor) -> tf.Tensor:
        if getattr(tensor, "dtype", None) != tf.float32 or not np.size(tensor):
            return tensor
        array = np.asarray(tensor)
        return tf.constant(shaken(array, next(self._seeds), floor=float(np.median(magnitudes(array)))))
