"""Turns the inert notes that stand for PyTorch's tensor constructors into tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from transplant.checkpoints.pickles import Inert, entries
from transplant.checkpoints.storage import Unreadable, dense, flat, strided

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
_UNREADABLE = {
    "torch._utils._rebuild_qtensor": "quantized",
    "torch._utils._rebuild_sparse_tensor": "sparse",
    "torch._utils._rebuild_sparse_csr_tensor": "sparse",
    "torch._utils._rebuild_meta_tensor_no_storage": "meta",
    "torch.nn.parameter.UninitializedParameter": "meta",
    "torch._utils._rebuild_nested_tensor": "nested",
    "torch._utils._rebuild_wrapper_subclass": "wrapped",
    "torch._utils._rebuild_device_tensor_from_numpy": "wrapped",
}


@dataclass(eq=False)
class Storage:
    """Bytes in the file, read only if a wanted tensor lies in them: an optimizer's state never is."""

    dtype: torch.dtype
    read: Callable[[], memoryview]
    _values: dict[torch.dtype, torch.Tensor] = field(default_factory=dict)

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in self._values:
            self._values[dtype] = flat(self.read(), dtype)
        return self._values[dtype]


def storage_dtype(storage_class: Inert) -> torch.dtype:
    name = storage_class.name.rpartition(".")[2].removesuffix("Storage")
    if name.startswith(("QInt", "QUInt")):  # only its size matters: no tensor is made of it
        return torch.int32 if name == "QInt32" else torch.uint8
    return _STORAGE_DTYPES[name]


def as_tensor(node: object) -> torch.Tensor | None:
    """The tensor that a value of a checkpoint is or stands for, on the CPU wherever it was saved."""
    if isinstance(node, torch.Tensor):
        return dense(node)
    if not isinstance(node, Inert) or node.args is None:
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
        case "torch.nn.parameter.Parameter" | "torch.autograd.variable.Variable":  # before PyTorch 0.4
            return as_tensor((node.state or args)[0])
        case "torch._tensor._rebuild_from_type" | "torch._tensor._rebuild_from_type_v2":
            return as_tensor(Inert(args[0].name, args[2]))
        case name if name in _UNREADABLE:
            raise Unreadable(_UNREADABLE[name])
    return None


def _rebuild(args: tuple[Any, ...], dtype: torch.dtype | None, metadata: tuple[object, ...]) -> torch.Tensor:
    storage, offset, shape, strides = args[:4]
    if isinstance(storage, Inert):  # written by pickle.dump, see `load_pickle`
        storage = storage.state
    tensor = dense(strided(storage.values(dtype or storage.dtype), offset, shape, strides))
    flags = entries(metadata[0]) if metadata else {}
    tensor = tensor.conj_physical() if flags.get("conj") else tensor
    return tensor.neg() if flags.get("neg") else tensor
