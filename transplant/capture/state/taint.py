"""Follows where numbers go while a model really runs."""

from collections.abc import Iterable, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from transplant._support import torch_private
from transplant._support.torch_private import OperatorWatch, OpOverload
from transplant._support.trees import leaves
from transplant.capture.module.prepared import written_by

Marks = frozenset[str]
_OVERWRITING = ("aten::copy_", "aten::fill_", "aten::zero_")


class Flow(OperatorWatch):
    """What is computed from marked memory takes its marks. `in_python` holds those that became Python numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.marks = WeakIdKeyDictionary()
        self.in_python: set[str] = set()

    def mark(self, tensor: torch.Tensor, marks: Iterable[str]) -> None:
        self.marks[_memory(tensor)] = frozenset(marks)

    def of(self, things: object) -> Marks:
        return frozenset().union(*(self.marks.get(_memory(tensor), ()) for tensor in leaves(things, torch.Tensor)))

    def on_call(self, func: OpOverload, args: Sequence[torch.Tensor], kwargs: dict[str, object]) -> object:
        name = torch_private.name_of(func)
        is_overwritten = name in _OVERWRITING and args[0].nbytes == _memory(args[0]).nbytes()
        reads_only_a_shape = name.endswith("_like") or name.startswith("aten::new_")
        only_writes_statistics = name == "aten::native_batch_norm" and args[5]
        marks = self.of([args[is_overwritten or reads_only_a_shape : 3 if only_writes_statistics else None], kwargs])
        result = func(*args, **kwargs)
        if isinstance(result, int | float | complex):
            self.in_python |= marks
        # A view, such as `weight.expand_as(x)`, changes nothing in the memory that it shares.
        given = {id(_memory(tensor)): _memory(tensor) for tensor in leaves([args, kwargs], torch.Tensor)}
        made = [tensor for tensor in leaves(result, torch.Tensor) if id(_memory(tensor)) not in given]
        # The schema says that this operator writes its observer's range, but it does so only while the observer is on.
        is_idle = name == "aten::_fused_moving_avg_obs_fq_helper" and not args[1]
        for tensor in made if is_idle else [*made, *written_by(func, args, kwargs)]:
            self.mark(tensor, marks if is_overwritten else marks | self.of(tensor))
        return result


def _memory(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor
