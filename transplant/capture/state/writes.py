"""Records what a traced call writes into the model, on any of its paths.

A real run shows only the writes that its inputs cause. A write on every 50th call, or after a loud frame, shows here.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from transplant._support.torch_private import memory_of
from transplant._support.trees import leaves
from transplant.capture import locations
from transplant.capture.module.reachability import (
    ArrayContainer,
    Contents,
    MutableContainer,
    Reachable,
    SequenceContainer,
    Snapshot,
)
from transplant.capture.overrides.random_numbers import GENERATORS, state_of, unsupported_draw
from transplant.capture.state.lifted import MISSING
from transplant.errors import UnsupportedError
from transplant.registry.values import Arguments

_SIGNS = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_WRITING_METHODS = {"__setitem__", *(f"__i{sign}__" for sign in _SIGNS)}
_HARMLESS = ("requires_grad_", "detach_", "share_memory_")


def written_by_call(func: Callable[..., object], args: Sequence[object], kwargs: Arguments) -> Iterator[Tensor]:
    """The tensors that a call of one of PyTorch's functions writes in place."""
    name = getattr(func, "__name__", "").partition(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _HARMLESS
    if is_in_place or name in _WRITING_METHODS or func == Tensor.data.__set__ or kwargs.get("inplace"):
        yield from leaves([*args, *kwargs.values()][0], Tensor)
    yield from leaves(kwargs.get("out"), Tensor)


@dataclass(frozen=True)
class Write:
    """What one path leaves in one place of the model.

    Attributes:
        path: The name of the place, such as "encoder.peak".
        key: The place within the holder. None stands for all of a list, a deque, a set or an array.
        conditions: Those of the branches that the path is still inside when the call ends.
    """

    path: str
    holder: MutableContainer
    key: object
    before: object
    after: object
    conditions: tuple[Tensor, ...]

    @property
    def is_in_place(self) -> bool:
        return self.before is self.after


class WriteLog:
    def __init__(self, open_conditions: Callable[[], list[Tensor]], possibly_written: Callable[[], set[int]]) -> None:
        self.open_conditions, self.possibly_written = open_conditions, possibly_written
        self.writes: list[Write] = []
        self.watch = _InPlaceWatch()

    @contextlib.contextmanager
    def recording(self, model: object) -> Iterator[None]:
        """Compares the model after the block with the model before it. A path that raises leaves nothing."""
        reach = Reachable(model)
        snapshot = Snapshot([*reach.containers, *ArrayContainer.of(reach)])
        generators = [(generator, state_of(generator)) for generator in reach.instances(GENERATORS)]
        yield
        for generator, state in generators:
            if state_of(generator) != state:
                raise unsupported_draw(f"a {type(generator).__name__} of its own")
        conditions = tuple(self.open_conditions())
        for holder in snapshot.changed():
            self.writes += _differences(holder, snapshot.contents[holder], conditions, self.watch.is_same)
        written = self.watch.memories | self.possibly_written()
        for holder, contents in snapshot.contents.items():
            for key, thing in contents.items():
                if any(memory_of(tensor) in written for tensor in _held_tensors(thing)):
                    self.writes.append(Write(holder.path_of(key), holder, key, thing, thing, conditions))


def _held_tensors(thing: object) -> Iterator[Tensor]:
    """A tuple is no holder, so its tensors count as those of the place that holds it."""
    if isinstance(thing, Tensor):
        yield thing
    elif type(thing) is tuple:
        for item in thing:
            yield from _held_tensors(item)


def _differences(
    holder: MutableContainer,
    before: Contents,
    conditions: tuple[Tensor, ...],
    is_same: Callable[[object, object], bool],
) -> Iterator[Write]:
    after = holder.read()
    if isinstance(holder, ArrayContainer) or (isinstance(holder, SequenceContainer) and len(before) != len(after)):
        yield Write(holder.path, holder, None, before, after, conditions)
        return
    for key in {**before, **after}:
        old, new = before.get(key, MISSING), after.get(key, MISSING)
        if not is_same(old, new):
            yield Write(holder.path_of(key), holder, key, old, new, conditions)


class _InPlaceWatch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.memories: set[int] = set()
        self._trains: dict[int, bool] = {}  # by the memory of a running mean: whether a batch norm updates it
        # Pairs of a tensor and the result of a cast that changes nothing. In a real run, they are one object.
        self._idle_casts: list[tuple[Tensor, Tensor]] = []

    def is_same(self, old: object, new: object) -> bool:
        """Whether storing `new` in the place of `old` changes nothing, as in `self.table = self.table.to(x.device)`."""
        if isinstance(old, Tensor):
            return old is new or any(old is source and new is result for source, result in self._idle_casts)
        if old is new or type(old) is not type(new):
            return old is new
        if isinstance(old, list | tuple) and isinstance(new, list | tuple):
            return len(old) == len(new) and all(map(self.is_same, old, new))
        return isinstance(old, int | float | str) and old == new

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Arguments | None = None
    ) -> object:
        kwargs = kwargs or {}
        self.memories.update(map(memory_of, written_by_call(func, args, kwargs)))
        if func is functional.batch_norm:
            given = inspect.signature(func).bind(*args, **kwargs).arguments
            if given["running_mean"] is not None:
                self._check_statistics(memory_of(given["running_mean"]), bool(given.get("training")))
        result = func(*args, **kwargs)
        if func is Tensor.to and isinstance(source := args[0], Tensor) and isinstance(result, Tensor):
            asks_for_a_copy = kwargs.get("copy") or any(argument is True for argument in args)
            if result.dtype == source.dtype and not asks_for_a_copy and "memory_format" not in kwargs:
                self._idle_casts.append((source, result))
        return result

    def _check_statistics(self, memory: int, is_training: bool) -> None:
        if self._trains.setdefault(memory, is_training) != is_training:
            raise UnsupportedError(
                f"The model updates a batch norm's statistics, and also normalizes by them, at {locations.here()}. "
                "Keep the layer in eval mode, or update the statistics with tensor operators of your own.",
            )
