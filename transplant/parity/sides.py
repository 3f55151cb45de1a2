"""Looks for inputs that take each branch both ways, so that the check sees all of the model."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch

from transplant.errors import SpecError, TransplantError
from transplant.ir import Node
from transplant.parity import measure
from transplant.parity.oracle import Oracle
from transplant.reference import samples
from transplant.reference.sample import Origin, Sample
from transplant.reference.samples import Tensors
from transplant.registry.control import IF
from transplant.spec.model import axis_bounds, axis_sizes

Side = tuple[Node, bool]
_CHANGES: list[Callable[[torch.Tensor], torch.Tensor]] = [
    *(lambda x, factor=factor: x * factor for factor in (0.01, 30, 0, -1, 0.3, 3, 1000, 1e-5)),  # type: ignore[misc]
    torch.abs,
    lambda x: -x.abs(),
    lambda x: x + 10,
    lambda x: x - 10,
]
_MAX_ITERATIONS = 2_000  # an input that we made up may keep a loop going for ever
_MAX_NUMBERS = 2e8  # that all layers compute in all tries together; four tries are always made


class Sides:
    def __init__(self, oracle: Oracle) -> None:
        self.oracle, self.program = oracle, oracle.program
        branches = [node for node in self.program.all_nodes if node.bodies]
        self.missing = [(node, side) for node in branches for side in (True, False)[: 1 + (node.form is IF)]]
        for sample in oracle.samples if self.missing else ():
            self._strike(self._taken_by(sample.inputs))

    def offer(self, sample: Sample) -> None:
        """Adds it to the oracle's samples, if it takes a new side and PyTorch's own rounding is small there."""
        taken = self._taken_by(sample.inputs) if self.missing else set()
        new = [side for side in self.missing if side in taken]
        is_finite = all(np.isfinite(output).all() for output in sample.expected)
        if new and is_finite and max(self.oracle.noise(sample)) < measure.TOLERANCE:
            sample.label = f"inputs for {_described(new[0])}"
            self.oracle.samples.append(sample)
            self._strike(set(new))

    def search(self) -> list[str]:
        """Returns notes."""
        if not self.missing:
            return []
        numbers = sum(np.prod(value.example) for node in self.program.all_nodes for value in node.outputs)
        for inputs in itertools.islice(self._candidates(), max(4, int(_MAX_NUMBERS / (numbers + 1)))):
            if not self.missing:
                break
            if self._taken_by(inputs).intersection(self.missing):
                with contextlib.suppress(SpecError):
                    self.offer(Sample("", inputs, self.oracle.run(inputs), Origin.DRAWN))
        unreached = list(dict.fromkeys(map(_described, self.missing)))
        advice = "It is converted, but not checked: pass inputs that do with --inputs."
        return [f"No input that was tried takes {side}. {advice}" for side in unreached]

    def _strike(self, taken: set[Side]) -> None:
        self.missing = [side for side in self.missing if side not in taken]

    def _taken_by(self, inputs: Tensors) -> set[Side]:
        program, usual = self.program, self.program.most_iterations
        program.reached, program.most_iterations = set(), _MAX_ITERATIONS
        try:
            self.oracle.run_spec(inputs)
            return program.reached
        except TransplantError:
            return set()
        finally:
            program.most_iterations = usual

    def _candidates(self) -> Iterator[Tensors]:
        example, inputs = self.oracle.samples[0].inputs, self.oracle.inputs
        floats = [place for place, x in enumerate(example) if x.is_floating_point()]
        for places in [floats] * bool(floats) + [[place] for place in floats] * (len(floats) > 1):
            for change in _CHANGES:
                yield [change(x) if place in places else x for place, x in enumerate(example)]
        whole = [place for place, x in enumerate(example) if place not in floats and x.numel() and not x.is_complex()]
        for place in whole:
            for number in (example[place].min(), example[place].max(), 0, 1):
                yield [torch.full_like(x, number) if own == place else x for own, x in enumerate(example)]
        sizes, bounds = axis_sizes(inputs), axis_bounds(inputs)
        least = [{**sizes, axis: size} for axis in sizes for size in (1, 2, 3) if bounds[axis].allow(size)]
        for other in [*samples.other_sizes(inputs), *least, *[sizes] * 8]:
            shapes = samples.shapes_at(inputs, other)
            yield [samples.draw_like(x, shape, self.oracle.generator) for x, shape in zip(example, shapes, strict=True)]


def _described(side: Side) -> str:
    node, is_true = side
    which = "the body of the loop" if node.form is not IF else f"the {str(is_true).lower()} side of the condition"
    return f"{which} at {node.where}"
