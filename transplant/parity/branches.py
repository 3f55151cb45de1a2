"""Runs the model and its graph at sizes where a condition of the trace does not hold, and refuses a difference.

This is a test of capture, and no part of its argument: nothing is left out of a graph because it has passed here.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace

from transplant.capture.capture import Captured
from transplant.capture.state.infer import streaming
from transplant.capture.state.lifted import MoreState, StateRequest
from transplant.capture.trace.export import Exported, Guard
from transplant.errors import InvalidInputs, TransplantError, UnsupportedError
from transplant.parity.conditions import breaking, fails, is_threshold
from transplant.parity.following import first_fork
from transplant.parity.oracle import Oracle
from transplant.reference import samples
from transplant.reference.sample import Sample
from transplant.reference.samples import Sizes, Tensors
from transplant.reference.torch_forms import to_numpy
from transplant.spec.model import Bounds, axis_bounds, axis_sizes

_TRIES_FOR_SHAPE_RULES = 6  # in all: the conditions of PyTorch's own shape rules rarely change the graph


class OtherPath(UnsupportedError):
    """At `sizes` the model is not the captured graph."""

    def __init__(self, message: str, sizes: Sizes, may_be_a_slice: bool) -> None:
        super().__init__(message)
        self.sizes, self.may_be_a_slice = sizes, may_be_a_slice


def check_branches(captured: Captured, oracle: Oracle, offer: Callable[[Sample], None]) -> None:
    """Refuses a difference within the bounds. Where there is one beyond them, the spec is made to enforce them."""
    inputs = captured.spec.inputs
    _Branches(captured, oracle, axis_bounds(inputs), offer).check()
    bounds = axis_bounds(inputs)
    if not (bounded := [axis for axis, limits in bounds.items() if str(limits) and not limits.enforce]):
        return
    # Bounds that only matter together, as for `h > 64 and w > 64`, show when all are lifted at once.
    lifted = set(bounded)
    while lifted:
        try:
            _Branches(captured, oracle, bounds | dict.fromkeys(lifted, Bounds()), None).check()
            return
        except OtherPath as path:
            broken = {axis for axis in lifted if not bounds[axis].allow(path.sizes[axis])} or set(lifted)
        lifted -= broken
        for described in inputs.values():
            described.axes |= {axis: replace(bounds[axis], enforce=True) for axis in broken & set(described.axes)}


def check_samples(oracle: Oracle) -> None:
    """A side that could not be traced has become a run-time check. It must not stop inputs that PyTorch takes."""
    for sample in oracle.samples[1:] if any(node.type == "require" for node in oracle.program.all_nodes) else ():
        try:
            oracle.run_spec(sample.inputs)
        except InvalidInputs as problem:
            raise UnsupportedError(f"The model cannot be traced for {sample.label}: {problem}") from problem


class _Branches:
    def __init__(
        self, captured: Captured, oracle: Oracle, bounds: Mapping[str, Bounds], offer: Callable[[Sample], None] | None
    ) -> None:
        """`offer` gets each sample on which the graph is right. There is none for sizes beyond the bounds."""
        self.captured, self.oracle, self.inputs = captured, oracle, captured.spec.inputs
        self.sizes, self.bounds, self.is_beyond = axis_sizes(self.inputs), bounds, offer is None
        self.offer = offer
        self.tried: set[tuple[int, ...]] = set()

    def check(self) -> None:
        self.check_pinned_ones()
        trace = self.captured.exported
        is_the_examples = all(trace.sizes[axis] in (size, max(size, 2)) for axis, size in self.sizes.items())
        start = self.sizes if is_the_examples else trace.sizes
        for guard in (guard for guard in trace.guards if guard.is_users):
            for sizes in breaking(trace, guard, start, self.bounds):
                if samples.is_small(self.inputs, sizes):
                    self.compare(sizes, trace, guard)
        # Export's shape rules assume that no dynamic size is 1, and record no condition for it.
        for axis in self.sizes:
            if self.bounds[axis].allow(1):
                self.compare({**start, axis: 1}, trace, None)
        budget = len(self.tried) + _TRIES_FOR_SHAPE_RULES
        # A threshold, such as the end of a table that is sliced, is likelier to change a size than an equation is.
        rules = [guard for guard in trace.guards if not guard.is_users]
        for guard in sorted(rules, key=lambda guard: not is_threshold(guard)):
            sizes = next(breaking(trace, guard, self.sizes, self.bounds), {}) if len(self.tried) < budget else {}
            if sizes and samples.is_small(self.inputs, sizes):
                self.compare(sizes, trace, guard)

    def check_pinned_ones(self) -> None:
        """Export also takes an inner size of 1 for a fixed one, such as that of a small example's last feature map."""
        trace = self.captured.exported
        rules = (guard for guard in trace.guards if not guard.is_users)
        pins = [guard for guard in rules if guard.condition.is_Equality and 1 in guard.condition.args]
        for sample in self.oracle.samples[1:] if pins and not self.is_beyond else ():
            sizes = samples.sizes_of(self.inputs, sample.inputs)
            if (broken := [pin for pin in pins if fails(trace, pin, sizes)]) and not self.oracle.spec_agrees(sample):
                raise self.refusal(broken[0].place, trace, broken[0], sizes, "is not the captured graph")

    def compare(self, sizes: Sizes, trace: Exported, guard: Guard | None) -> None:
        """Raises where PyTorch runs at these sizes, and the spec gives something else than the model."""
        if (key := tuple(sizes.values())) in self.tried:
            return
        self.tried.add(key)
        is_users = guard is not None and guard.is_users
        sample = self.oracle.samples[0] if sizes == self.sizes else self.oracle.draw("", sizes)
        if sample is None:
            if self.is_beyond and guard and is_users and self.only_the_spec_runs(sizes):
                raise self.refusal(guard.place, trace, guard, sizes, "fails")
        elif not (agrees := self.oracle.spec_agrees(sample)):
            fork = guard.place if guard and is_users else self.fork(sample.inputs)
            if fork or agrees is False:  # on the same path, an error is no wrong result
                place = fork or (guard.place if guard else next(iter(self.captured.squeezes), ""))
                raise self.refusal(place, trace, guard, sizes, "gives other results than the captured graph")
        elif self.offer and sample is not self.oracle.samples[0]:
            self.check_caches(sample)
            self.offer(sample)

    def check_caches(self, sample: Sample) -> None:
        """A table that a call at other sizes leaves behind is no cache if it changes the example's result."""
        flat, written = self.oracle.original, self.captured.exported.written
        if not flat or flat.lifted_state or not written:
            return
        example = self.oracle.samples[0]
        with contextlib.suppress(RuntimeError, ValueError, LookupError, AssertionError), streaming(flat) as call:
            for inputs in (sample.inputs, example.inputs):
                results = call(list(map(samples.preprocess, self.inputs.values(), inputs)))
            if not self.oracle.agrees(example, list(map(to_numpy, results))):
                raise MoreState(StateRequest(paths=frozenset(written)), min(written))

    def only_the_spec_runs(self, sizes: Sizes) -> bool:
        if all(limits.allow(sizes[axis]) for axis, limits in axis_bounds(self.inputs).items()):
            return False
        with contextlib.suppress(TransplantError):
            return bool(self.oracle.run_spec(self.example_at(sizes)))
        return False

    def example_at(self, sizes: Sizes) -> Tensors:
        return list(map(samples.tiled, self.oracle.samples[0].inputs, samples.shapes_at(self.inputs, sizes)))

    def run_as_traced(self) -> None:
        with contextlib.suppress(TransplantError):
            self.oracle.run(self.example_at(self.captured.exported.sizes))

    def fork(self, inputs: Tensors) -> str:
        """Where the model's code takes another path for these inputs, if it does."""
        return first_fork(self.run_as_traced, lambda: self.oracle.run(inputs))

    def refusal(self, place: str, trace: Exported, guard: Guard | None, sizes: Sizes, outcome: str) -> OtherPath:
        moved = {axis: size for axis, size in sizes.items() if size != self.sizes[axis]} or sizes
        axis = next((axis for axis in moved if sizes[axis] != trace.sizes[axis]), next(iter(moved)))
        holds_below = guard and guard.is_users and not fails(trace, guard, {**sizes, axis: moved[axis] - 1})
        most = moved[axis] - 1 if holds_below else self.sizes[axis]
        limit = f"max: {most}" if moved[axis] > self.sizes[axis] else f"min: {moved[axis] + 1}"
        where = " and ".join(f"'{name}' at {size}" for name, size in moved.items())
        # No bound can leave out the example's own size.
        advice = (
            f", or bound it to the sizes that you use (min, max, multiple_of), as in axes: {{{axis}: {{{limit}}}}}"
            if sizes != self.sizes
            else ""
        )
        return OtherPath(
            f"The model depends on a dynamic size{place and f' at {place}'}: with {where} it {outcome}. "
            f"Give '{axis}' a number{advice}.",
            sizes,
            self.captured.exported.has_guessed_slices,
        )
