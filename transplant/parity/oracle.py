"""What a converted model is compared with, and on which inputs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from transplant._support.patches import warnings_ignored
from transplant.capture.module.flatten import FlatModule
from transplant.errors import SpecError, TransplantError, first_line
from transplant.parity import measure
from transplant.parity.rounding import Rounding
from transplant.reference import samples
from transplant.reference.program import Mode, Program
from transplant.reference.sample import Origin, Sample, outputs_without_numbers
from transplant.reference.samples import Sizes, Tensors
from transplant.reference.torch_forms import dtype_name, to_numpy
from transplant.spec.model import Input, axis_sizes

_MAX_FLOAT32_LOSS = 1e-3  # beyond this, a float64 model needs its precision
# Tried on the example's floats when an output holds no number to compare, as after the logarithm of signed noise.
_RESCUES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "made finite": lambda x: x.nan_to_num(1, 2, -2),
    "made positive": torch.abs,
    "squeezed into (0, 1)": torch.sigmoid,
    "scaled down": lambda x: x / 100,
    "scaled up": lambda x: x * 30,
}


class Oracle:
    """The original model where there is one, else the spec run in PyTorch."""

    def __init__(
        self,
        inputs: dict[str, Input],
        program: Program,
        original: FlatModule | None,
        seed: int = 0,
        tolerance: float | None = None,
    ) -> None:
        self.tolerance = tolerance or measure.TOLERANCE
        self.inputs, self.program, self.original = inputs, program, original
        self.generator = torch.Generator().manual_seed(seed)
        self.samples: list[Sample] = []
        self.notes: list[str] = []
        self._noise: dict[Sample, list[float]] = {}
        self._rounding: dict[tuple[Sample, bool], Rounding] = {}

    @property
    def description(self) -> str:
        if self.original is not None:
            return "the original PyTorch model"
        if any(sample.origin is Origin.RECORDED for sample in self.samples):
            return "the outputs recorded from the original, and the spec run in PyTorch"
        return (
            "the spec run in PyTorch. That proves the transplant, not that the spec describes your model: "
            "to prove that too, pass --reference io.npz or name a 'source' in the config"
        )

    @torch.no_grad()
    def run(self, inputs: Tensors) -> list[np.ndarray]:
        if self.original is None:
            return list(self.run_spec(inputs))
        given = [
            samples.preprocess(described, x).clone() for described, x in zip(self.inputs.values(), inputs, strict=True)
        ]
        try:
            with warnings_ignored(), self.program.checking(*self.program.all_nodes):
                return [to_numpy(y) for y in self.original(*given)]
        except Exception as problem:
            shapes = ", ".join(str(list(x.shape)) for x in inputs)
            raise SpecError(f"The PyTorch model fails on inputs of shape {shapes}: {first_line(problem)}") from problem

    @torch.no_grad()
    def run_spec(self, inputs: Tensors, mode: Mode = Mode.PLAIN) -> list[np.ndarray]:
        return [to_numpy(y) for y in self.program.run(inputs, mode=mode)]

    def collect(
        self, example: Tensors, own: Sequence[Path], references: Sequence[Path], start: dict[str, torch.Tensor]
    ) -> None:
        """Runs PyTorch on the example, on the user's inputs, and on fresh ones at two sizes.

        A file that holds no state gets the `start`.
        """
        self.samples = [Sample("the example", example, self.run(example))]
        names = list(self.program.graph.outputs)
        if len(self.samples[0].expected) != len(names):
            raise SpecError(f"The model has {len(self.samples[0].expected)} outputs, but the spec has {len(names)}.")
        for path in own:
            inputs = self.typed(path, samples.read_arrays(path, self.inputs, (), start)[0])
            self.samples.append(Sample(path.name, inputs, self.run(inputs)))
        for path in references:
            inputs, recorded = samples.read_arrays(path, self.inputs, names, start)
            raw = [
                samples.preprocess(described, x, undo=True)
                for described, x in zip(self.inputs.values(), inputs, strict=True)
            ]
            self.samples.append(Sample(path.name, self.typed(path, raw), recorded, origin=Origin.RECORDED))
        sizes = axis_sizes(self.inputs)
        if fresh := self.draw("fresh inputs", sizes):
            self.samples.append(fresh)
        self._find_finite_outputs()
        self.note_weak_checks(names[: len(names) - len(start)], fresh)
        unmoved = set(sizes)
        for candidate in samples.other_sizes(self.inputs):
            moved = {axis for axis in unmoved if candidate[axis] != sizes[axis]}
            if moved and (sample := self.draw("a second size", candidate)):
                self.samples.append(sample)
                unmoved -= moved
        for axis in sorted(unmoved):
            self.notes.append(
                f"'{axis}' is checked at {sizes[axis]} only: PyTorch accepted no other size that was tried."
            )

    def _find_finite_outputs(self) -> None:
        """Adds variants of the example as samples, if they give finite numbers in an output that has had none."""
        example = self.samples[0]
        for label, change in _RESCUES.items():
            lacking = outputs_without_numbers(self.samples)
            if not lacking or not any(x.is_floating_point() for x in example.inputs):
                return
            inputs = [change(x) if x.is_floating_point() else x for x in example.inputs]
            with contextlib.suppress(SpecError):
                sample = Sample(f"the example, {label}", inputs, self.run(inputs), Origin.DRAWN)
                if outputs_without_numbers([*self.samples, sample]) != lacking:
                    self.samples.append(sample)

    def typed(self, origin: object, tensors: Tensors) -> Tensors:
        """In the dtypes that the model takes, where that loses nothing but float precision."""
        typed = []
        for (name, described), tensor in zip(self.inputs.items(), tensors, strict=True):
            typed.append(tensor.to(getattr(torch, described.dtype)))
            if not (typed[-1].is_floating_point() or typed[-1].is_complex()) and not (typed[-1] == tensor).all():
                raise TransplantError(
                    f"{origin}: '{name}' is {dtype_name(tensor.dtype)}, but the model takes {described.dtype}."
                )
        return typed

    def draw(self, label: str, sizes: Sizes) -> Sample | None:
        """A fresh sample, or None where PyTorch rejects these sizes."""
        pairs = list(zip(self.samples[0].inputs, samples.shapes_at(self.inputs, sizes), strict=True))
        attempts = [[samples.draw_like(x, shape, self.generator) for x, shape in pairs]]
        if not all(x.is_floating_point() for x, _ in pairs):  # lengths and offsets may be valid only in their order
            attempts.append(
                [
                    new if x.is_floating_point() else samples.tiled(x, shape)
                    for new, (x, shape) in zip(attempts[0], pairs, strict=True)
                ]
            )
        if any(map(samples.has_whole_columns, self.samples[0].inputs)):  # they may number the items of a smaller batch
            attempts.append([x * ~samples.whole_columns(x) if samples.has_whole_columns(x) else x for x in attempts[0]])
        for inputs in attempts:
            try:
                return Sample(label, inputs, self.run(inputs), origin=Origin.DRAWN)
            except SpecError:
                continue
        return None

    def stand_ins(self, tied: Sample, may_shrink: bool) -> Iterator[Sample]:
        """Fresh samples to try in place of one with a near-tie: of its size, then smaller."""
        sizes = samples.sizes_of(self.inputs, tied.inputs)
        for attempt in range(12):
            wanted = samples.smaller_sizes(self.inputs, sizes) if may_shrink and attempt % 2 else sizes
            if sample := self.draw("other inputs", wanted):
                sizes = wanted
                yield sample

    def noise(self, sample: Sample) -> list[float]:
        """For each output, PyTorch's float32 result against its own in float64."""
        if sample not in self._noise:
            try:
                pairs = zip(self.run_spec(sample.inputs, Mode.DOUBLE), self.run_spec(sample.inputs), strict=True)
                self._noise[sample] = [measure.error(*pair) for pair in pairs]
            except TransplantError:  # some operators have no double-precision kernel
                self._noise[sample] = [0.0] * len(sample.expected)
        return self._noise[sample]

    def tolerances(self, sample: Sample) -> list[float]:
        """For each output, how far float32 may be from a model that computes in float64."""
        return [
            max(self.tolerance, measure.NOISE_FACTOR * noise) if noise < _MAX_FLOAT32_LOSS else self.tolerance
            for noise in self.noise(sample)
        ]

    def rounding(self, sample: Sample, includes_flips: bool = False) -> Rounding:
        """The sample's rounding noise, which is kept for the next model or file that is checked on it."""
        fresh = Rounding(self.program, sample.inputs, includes_flips=includes_flips)
        return self._rounding.setdefault((sample, includes_flips), fresh)

    def judge(self, sample: Sample, expected: list[np.ndarray], got: list[np.ndarray]) -> list[measure.Verdict]:
        """Each output's verdict at the default tolerance: capture's decisions do not depend on the user's."""
        return measure.verdicts(expected, got, self.rounding(sample), measure.TOLERANCE)

    def agrees(self, sample: Sample, got: list[np.ndarray]) -> bool:
        if len(got) != len(sample.expected):
            return False
        return all(row.passed and not row.is_drowned for row in self.judge(sample, sample.expected, got))

    def spec_agrees(self, sample: Sample) -> bool | None:
        """Whether the spec, run in PyTorch, gives what the original gave; None where it does not run."""
        try:
            got = self.run_spec(sample.inputs)
        except TransplantError:
            return None
        if self.agrees(sample, got):
            return True
        with contextlib.suppress(TransplantError):  # a recording may be in float64, with other choices at near-ties
            return sample.origin is Origin.RECORDED and self.agrees(sample, self.run_spec(sample.inputs, Mode.DOUBLE))
        return False

    def note_weak_checks(self, names: list[str], fresh: Sample | None) -> None:
        example = self.samples[0]
        other = fresh if fresh and not all(map(torch.equal, example.inputs, fresh.inputs)) else None
        for index, name in enumerate(names):
            seen = [sample.expected[index] for sample in self.samples]
            if not any(np.isfinite(output).any() for output in seen):
                self.notes.append(f"The check proves nothing about '{name}': it holds no finite number.")
            elif not any(output.any() for output in seen):
                self.notes.append(f"The check proves nothing about '{name}': it is all zeros.")
            elif other and np.array_equal(example.expected[index], other.expected[index]):
                self.notes.append(f"The check proves little about '{name}': it does not depend on the inputs tried.")
