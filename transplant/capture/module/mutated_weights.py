"""Lets export trace a model that overwrites one of its weights on each call.

A masked convolution is an example: it runs `self.weight.data *= self.mask` and then convolves. Export forbids a write
to a parameter, and does not see anything that is done to `.data`. So the model is given a clone of the weight, and the
write becomes an ordinary operator on that clone. The captured graph then computes the masked weight on every call.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from transplant._support.torch_private import is_exporting
from transplant.registry.values import Arguments


@contextlib.contextmanager
def cloned_weights(model: nn.Module, keys: Collection[str]) -> Iterator[None]:
    """Replace these parameters and tensor attributes of the model by clones, which a traced call may write to.

    The originals are not put back here, so use this inside `PreparedModule.rolled_back`.
    """
    clone_once = functools.cache(Tensor.clone)  # Tied weights must stay one tensor.
    clones = []
    for key in keys:
        path, _, name = key.rpartition(".")
        module = model.get_submodule(path)
        namespace = module._parameters if name in module._parameters else vars(module)
        namespace[name] = clone_once(namespace[name])
        clones.append(namespace[name])
    with data_writes_traced(clones):
        yield


def data_writes_traced(tensors: list[Tensor]) -> contextlib.AbstractContextManager[object]:
    """Return a context in which export records writes to the `.data` of these tensors. It is idle in eager runs."""
    return _DataAttributeMode(tensors) if tensors and is_exporting() else contextlib.nullcontext()


class _DataAttributeMode(TorchFunctionMode):
    """Rewrites uses of `.data` on some tensors to uses of the tensors themselves, which export can see.

    `w.data.mul_(m)` becomes `w.mul_(m)`, and `w.data = x` becomes `w.copy_(x)`.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.tensors = tensors

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Tensor] = (), kwargs: Arguments | None = None
    ) -> object:
        """Handle the getter and the setter of `.data` for the chosen tensors, and pass every other call on."""
        is_data_access = getattr(func, "__self__", None) is Tensor.data
        if not is_data_access or not any(args[0] is tensor for tensor in self.tensors):
            return func(*args, **kwargs or {})
        # `w.data *= m` ends by assigning `w.data` to itself, which needs no copy.
        if func.__name__ == "__get__" or args[0] is args[1]:
            return args[0]
        return args[0].copy_(args[1])
