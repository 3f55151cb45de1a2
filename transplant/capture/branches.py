"""A Python condition on a size is captured down one side. This runs the other side, and refuses where it differs."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import sympy

from transplant.capture import places
from transplant.capture.capturing import Captured
from transplant.capture.exporting import Guard
from transplant.errors import UnsupportedError
from transplant.parity import samples
from transplant.parity.oracle import Oracle
from transplant.parity.samples import Sample, Sizes
from transplant.spec.model import axis_bounds, axis_sizes

_TRIES_FOR_SHAPE_RULES = 6  # in all: the conditions of PyTorch's own shape rules rarely change the graph
_LARGEST_TRY = 2**22  # input elements, or four times the example's


def check_branches(captured: Captured, oracle: Oracle) -> None:
    _Branches(captured, oracle).check()


class _Branches:
    def __init__(self, captured: Captured, oracle: Oracle) -> None:
        self.captured, self.oracle, self.inputs = captured, oracle, captured.spec.inputs
        self.sizes, self.bounds = axis_sizes(self.inputs), axis_bounds(self.inputs)
        self.tried: set[tuple[int, ...]] = set()

    def check(self) -> None:
        guards = self.captured.exported.guards
        for guard in (it for it in guards if it.is_users):
            for sizes in self.breaking(guard, scan=True):
                if self.is_too_large(sizes):
                    raise self.refusal(guard.place, guard, sizes, "takes another path, which is too large to try")
                self.compare(sizes, guard)
        # Export assumes that no dynamic size is 1, and records no condition for it.
        for axis in self.sizes:
            if self.bounds[axis].allow(1):
                self.compare({**self.sizes, axis: 1}, None)
        budget = len(self.tried) + _TRIES_FOR_SHAPE_RULES
        for guard in (it for it in guards if not it.is_users):
            sizes = next(self.breaking(guard, scan=False), {})
            if sizes and len(self.tried) < budget and not self.is_too_large(sizes):
                self.compare(sizes, guard)

    def breaking(self, guard: Guard, scan: bool) -> Iterator[Sizes]:
        """Sizes within the user's bounds at which the condition fails: the nearest, then rounder ones."""
        axes = self.captured.exported.axes
        numbers = {abs(int(it)) + step for it in guard.condition.atoms(sympy.Integer) for step in (-1, 0, 1)}
        for axis in sorted({axes[it] for it in guard.condition.free_symbols if it in axes}):
            size, unit = self.sizes[axis], self.bounds[axis].multiple_of
            wanted = {size - unit, size + unit, size // 2, size * 2, *numbers, *self.sizes.values()}
            if scan:
                wanted |= {*range(1, 1025), *(size * 2**power for power in range(16)), self.bounds[axis].max or size}
            allowed = sorted((it for it in wanted if self.bounds[axis].allow(it)), key=lambda it: (abs(it - size), it))
            fails = functools.cache(lambda it, axis=axis: self.fails(guard, {**self.sizes, axis: it}))
            rounds = (next((it for it in allowed if it % step == 0 and fails(it)), None) for step in (1, 2, 8, 32))
            yield from ({**self.sizes, axis: it} for it in rounds if it)

    def fails(self, guard: Guard, sizes: Sizes) -> bool:
        numbers = {symbol: sympy.Integer(sizes[axis]) for symbol, axis in self.captured.exported.axes.items()}
        try:
            return guard.condition.xreplace(numbers) is sympy.false
        except (ArithmeticError, AssertionError, TypeError, ValueError):
            return False

    def is_too_large(self, sizes: Sizes) -> bool:
        def elements(sizes: Sizes) -> int:
            return sum(map(math.prod, samples.shapes_at(self.inputs, sizes)))

        return elements(sizes) > max(_LARGEST_TRY, 4 * elements(self.sizes))

    def compare(self, sizes: Sizes, guard: Guard | None) -> None:
        """Raises where PyTorch runs at these sizes, and the spec gives something else than the model."""
        if (key := tuple(sizes.values())) not in self.tried:
            self.tried.add(key)
            sample = self.oracle.samples[0] if sizes == self.sizes else self.oracle.draw("", sizes)
            if sample and not (agrees := self.oracle.spec_agrees(sample)):
                fork = self.fork(sample, guard)
                if fork or agrees is False:  # on the same path, an error is no wrong result
                    place = fork or (guard.place if guard else next(iter(self.captured.squeezes), ""))
                    raise self.refusal(place, guard, sizes, "gives other results than the captured graph")

    def fork(self, sample: Sample, guard: Guard | None) -> str:
        """Where the model's code takes another path for this sample, if it does."""
        if guard and guard.is_users:
            return guard.place
        traced = {axis: max(size, 2) for axis, size in self.sizes.items()}
        example = list(map(samples.tiled, self.oracle.samples[0].inputs, samples.shapes_at(self.inputs, traced)))
        return places.first_fork(lambda: self.oracle.run(example), lambda: self.oracle.run(sample.inputs))

    def refusal(self, place: str, guard: Guard | None, sizes: Sizes, outcome: str) -> UnsupportedError:
        moved: Any = {axis: size for axis, size in sizes.items() if size != self.sizes[axis]} or sizes
        axis = next(iter(moved))
        holds_below = guard and guard.is_users and not self.fails(guard, {**sizes, axis: moved[axis] - 1})
        most = moved[axis] - 1 if holds_below else self.sizes[axis]
        limit = f"max: {most}" if moved[axis] > self.sizes[axis] else f"min: {moved[axis] + 1}"
        return UnsupportedError(
            f"The model depends on a dynamic size{place and f' at {place}'}: with '{axis}' at {moved[axis]} "
            f"it {outcome}. Give that axis a number, or bound it to the sizes that you use "
            f"(min, max, multiple_of), as in axes: {{{axis}: {{{limit}}}}}."
        )
