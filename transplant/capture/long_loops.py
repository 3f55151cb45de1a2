"""Finds the model's long loops during the eager runs, so that the trace can keep them as loops.

A trace unrolls a loop whose count is constant. For 512 steps, that gives thousands of layers, and takes minutes. Such a
loop shows in an eager run as one call into PyTorch that is repeated from the same stack:

    for _ in range(512):                    for layer in self.layers:
        x = self.cell(x)                        x = layer(x)

    The calls inside `cell` repeat.         Each iteration reads new weights, so this is no loop to keep.

What is found here only chooses which loops the interpreter tries to keep. It decides nothing about their meaning.
"""

import ast
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType, FrameType

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from transplant._support.trees import leaves
from transplant.capture import locations
from transplant.capture.attempt import LONG_LOOP_ITERATIONS
from transplant.capture.control.python.source_text import lines_compiled_to
from transplant.capture.locations import Location
from transplant.registry.values import Arguments

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp)


class LongLoopFinder(TorchFunctionMode):
    """Watches the eager calls of a model that are made inside this context.

    A call site counts as repeated once it has run `LONG_LOOP_ITERATIONS` times in one call of the model, and the model
    has read no new parameter meanwhile. All loops around that site are reported, since nested short loops add up too.
    """

    def __init__(self) -> None:
        super().__init__()
        self._model_frame: FrameType | None = None  # The outermost frame of the call that is being counted.
        self._parameter_ids: set[int] = set()
        self._repeats: Counter[Hashable] = Counter()
        self._repeated_lines: set[tuple[CodeType, Location]] = set()

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Arguments | None = None
    ) -> object:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor | tuple) or func is Tensor.__setitem__:
            self._count_call([args, kwargs])
        return result

    def __exit__(self, *exception: object) -> None:
        self._model_frame = None  # It would keep the model's activations in memory.
        super().__exit__(*exception)

    def _count_call(self, arguments: object) -> None:
        """Count one call into PyTorch under its stack, and record the user's lines in that stack if it is repeated."""
        frames = list(locations.running_frames())
        if not frames:
            return
        if frames[-1] is not self._model_frame:
            self._model_frame = frames[-1]
            self._parameter_ids.clear()
            self._repeats.clear()
        parameter_ids = set(map(id, leaves(arguments, nn.Parameter)))
        if not parameter_ids <= self._parameter_ids:
            self._parameter_ids |= parameter_ids
            self._repeats.clear()
        site = tuple((id(frame.f_code), frame.f_lasti) for frame in frames)
        self._repeats[site] += 1
        if self._repeats[site] == LONG_LOOP_ITERATIONS:
            for frame in frames:
                if locations.is_user_file(frame.f_code.co_filename):
                    self._repeated_lines.add((frame.f_code, (frame.f_code.co_filename, frame.f_lineno)))

    def loops(self) -> frozenset[Location]:
        """Return the file and the first line of each loop or comprehension around a repeated call."""
        found = set()
        for code in {code for code, _ in self._repeated_lines}:
            lines = [location for other, location in self._repeated_lines if other is code]
            for first, last in _loops_in(code):
                found |= {(file, first) for file, line in lines if first <= line <= last}
        return frozenset(found)


def _loops_in(code: CodeType) -> Iterator[tuple[int, int]]:
    """Yield the first and the last line of each loop from this code's first line on. Code without source has none."""
    for node in ast.walk(ast.parse("".join(lines_compiled_to(code) or ()))):
        if isinstance(node, _LOOPS) and node.lineno >= code.co_firstlineno:
            yield node.lineno, node.end_lineno or node.lineno
