"""Rebuilds pickled tensors from their inert form (see `pickles`).

PyTorch pickles a tensor as a call such as `_rebuild_tensor_v2(storage, offset, shape, strides, ...)`. This module
recognizes those calls by name and builds the view itself, after `storage` has checked the sizes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from transplant.checkpoints.pickles import InertObject, entries_of
from transplant.checkpoints.storage import UnreadableTensor, plain_tensor, strided_view, tensor_from_bytes

DTYPES = {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_STORAGE_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Untyped": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}
_SPARSE_LAYOUTS = {str(layout): layout for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)}
_UNREADABLE_KINDS = {
    "torch._utils._rebuild_qtensor": "quantized",
    "torch._utils._rebuild_sparse_csr_tensor": "sparse",
    "torch._utils._rebuild_meta_tensor_no_storage": "meta",
    "torch.nn.parameter.UninitializedParameter": "meta",
    "torch._utils._rebuild_nested_tensor": "nested",
    "torch._utils._rebuild_wrapper_subclass": "wrapped",
    "torch._utils._rebuild_device_tensor_from_numpy": "wrapped",
}


@dataclass(eq=False)
class LazyStorage:
    """A storage in the file. It is read only when a tensor is built on it, so an optimizer's state never is."""

    dtype: torch.dtype
    read: Callable[[], memoryview]
    _values: dict[torch.dtype, torch.Tensor] = field(default_factory=dict)

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        """Return the whole storage as a vector. It is cached, so that tensors that shared memory still do."""
        if dtype not in self._values:
            self._values[dtype] = tensor_from_bytes(self.read(), dtype)
        return self._values[dtype]


def storage_dtype(storage_class: InertObject) -> torch.dtype:
    """Return the dtype of a pickled storage class, such as `torch.FloatStorage`."""
    name = storage_class.name.rpartition(".")[2].removesuffix("Storage")
    if name.startswith(("QInt", "QUInt")):  # Quantized tensors are never built, so only the item size matters.
        return torch.int32 if name == "QInt32" else torch.uint8
    return _STORAGE_DTYPES[name]


def as_tensor(node: object) -> torch.Tensor | None:
    """Return a real or an inert tensor as a plain tensor, and None for anything else.

    An inert tensor is built on the CPU, whichever device it was saved from.

    Raises:
        UnreadableTensor: It is of a kind that holds no plain values, such as meta or quantized.
    """
    if isinstance(node, torch.Tensor):
        return plain_tensor(node)
    if not isinstance(node, InertObject) or node.args is None:
        return None
    args = node.args
    match node.name:
        case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
            return _rebuild(args, None, args[6:])
        case "torch._utils._rebuild_tensor_v3":
            return _rebuild(args, DTYPES[args[6].name], args[7:])
        case (
            "torch._utils._rebuild_parameter"
            | "torch._utils._rebuild_parameter_with_state"
            | "torch._utils._rebuild_device_tensor_from_cpu_tensor"
        ):
            return as_tensor(args[0])
        case "torch.nn.parameter.Parameter" | "torch.autograd.variable.Variable":  # These predate PyTorch 0.4.
            return as_tensor((node.state or args)[0])
        case "torch._tensor._rebuild_from_type" | "torch._tensor._rebuild_from_type_v2":
            # A subclass of Tensor is pickled as (rebuilding function, class, the function's arguments, state).
            return as_tensor(InertObject(args[0].name, args[2]))
        case "torch._utils._rebuild_sparse_tensor":
            return _rebuild_sparse(*args)
        case name if name in _UNREADABLE_KINDS:
            raise UnreadableTensor(_UNREADABLE_KINDS[name])
    return None


def _rebuild_sparse(layout: InertObject, data: tuple[Any, ...]) -> torch.Tensor:
    """Build a sparse tensor from the arguments of `_rebuild_sparse_tensor`. PyTorch checks that its indices fit."""
    name = (layout.args or [""])[0]
    if name not in _SPARSE_LAYOUTS:
        raise UnreadableTensor("sparse")
    count = 2 if name == "torch.sparse_coo" else 3  # The tensors are followed by the shape.
    parts = [as_tensor(part) for part in data[:count]]
    shape = data[count].args[0] if isinstance(data[count], InertObject) else data[count]
    if name == "torch.sparse_coo":
        is_coalesced = len(data) > 3 and data[3] is True
        return torch.sparse_coo_tensor(*parts, shape, is_coalesced=is_coalesced, check_invariants=True)
    layout_of_name = _SPARSE_LAYOUTS[name]
    return plain_tensor(torch.sparse_compressed_tensor(*parts, shape, layout=layout_of_name, check_invariants=True))


def _rebuild(args: tuple[Any, ...], dtype: torch.dtype | None, metadata: tuple[object, ...]) -> torch.Tensor:
    """Build a tensor from the arguments of a `_rebuild_tensor` call.

    `dtype` overrides the storage's. `metadata` is empty, or holds the flags of a lazily conjugated or negated view.
    """
    storage, offset, shape, strides = args[:4]
    if isinstance(storage, InertObject):  # pickle.dump wrote it, and `load_pickle` has put the storage here.
        storage = storage.state
    tensor = plain_tensor(strided_view(storage.values(dtype or storage.dtype), offset, shape, strides))
    flags = entries_of(metadata[0]) if metadata else {}
    tensor = tensor.conj_physical() if flags.get("conj") else tensor
    return tensor.neg() if flags.get("neg") else tensor
