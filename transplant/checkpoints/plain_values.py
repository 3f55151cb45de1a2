"""Rebuilds what a state_dict holds beside tensors, such as a module's extra state, without running code."""

from collections import OrderedDict

import torch

from transplant.checkpoints.pickled_arrays import as_array, as_scalar
from transplant.checkpoints.pickled_tensors import DTYPES, as_tensor
from transplant.checkpoints.pickles import Inert, entries

_CONTAINERS = {
    "torch.Size": torch.Size,
    **{f"{module}.{kind.__name__}": kind for module in ("builtins", "__builtin__") for kind in (set, frozenset)},
}


class NeedsCode(Exception):
    """The value holds an object that only its own class can rebuild. The argument is the name of that class."""


def plain_value(node: object) -> object:
    """Returns the numbers, texts, tensors and arrays that `node` stands for, in their lists, tuples, sets and dicts.

    What a trusted pickle has really loaded is returned unchanged.
    """
    rebuilt: dict[int, object] = {}  # A part that is shared many times is rebuilt once.

    def rebuild(part: object) -> object:
        if id(part) not in rebuilt:
            rebuilt[id(part)] = rebuild_new(part)
        return rebuilt[id(part)]

    def rebuild_new(part: object) -> object:
        match part:
            case dict() if type(part) is dict:
                return {rebuild(key): rebuild(value) for key, value in part.items()}
            case list() | tuple() if type(part) in (list, tuple):
                return type(part)(map(rebuild, part))
            case Inert(name="collections.OrderedDict"):
                return OrderedDict((rebuild(key), rebuild(value)) for key, value in entries(part).items())
            case Inert(name=name, args=(list() | tuple() as items,)) if name in _CONTAINERS:
                return _CONTAINERS[name](map(rebuild, items))
            case Inert():
                return _leaf(part)
        return part

    return rebuild(node)


def _leaf(node: Inert) -> object:
    if (tensor := as_tensor(node)) is not None:
        return tensor
    if (array := as_array(node)) is not None:
        return array.numpy()
    if (scalar := as_scalar(node)) is not None:
        return scalar
    match node:
        case Inert(name="_codecs.encode", args=(str(text), "latin1")):  # Pickle's protocol 2 writes bytes this way.
            return text.encode("latin-1")
        case Inert(name=name, args=None) if name in DTYPES:
            return DTYPES[name]
    raise NeedsCode(node.name)
