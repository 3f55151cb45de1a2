"""Runs code that was written for a GPU on the CPU, whether or not the machine has a GPU.

    x.cuda()                            ->      x
    torch.ones(3, device="cuda:0")      ->      torch.ones(3, device="cpu")
    x.type(torch.cuda.HalfTensor)       ->      x.type(torch.HalfTensor)

A function mode rewrites the arguments of PyTorch's operators, and a few patches cover the calls that no mode sees.
`cuda_on_cpu` applies them while the user's file is imported and its model is built. From then on, the prepared module's
`CudaRedirection` applies them to every eager run and every trace.

Questions get true answers: `x.is_cuda` is False, and `torch.cuda.is_available()` depends on the machine. So a model
that has both a CUDA kernel and plain PyTorch code takes the plain code. The results can then differ from those on a GPU
in two ways. The model may compute something else when `x.is_cuda` is True. Or it may rely on `x.cuda()` being a copy.
`parity/capture_checks/cuda_results.py` tests for both, with `CudaRedirection.imitating_gpu`.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, has_torch_function

from transplant._support.patches import Patch, assigned, patched, patched_all, redirected
from transplant._support.torch_private import DeviceContext, load_torchscript
from transplant.capture import locations
from transplant.registry.values import Arguments

Key = TypeVar("Key")

_CPU = torch.device("cpu")
_FIRST_GPU = torch.device("cuda", 0)
_TYPE_PREFIX = "torch.cuda."
_TYPE_NAMES = [
    f"{kind}Tensor" for kind in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
]
# These modules have a fast path, which they leave under any function mode. For an encoder, that changes the results.
_FAST_PATH_CLASSES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
# What each of a tensor's properties and methods gives on a GPU.
_ANSWERS_ON_GPU = {
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.device.__get__: _FIRST_GPU,
    Tensor.get_device: 0,
}

_running_mode: ContextVar["_CudaMode | None"] = ContextVar("the CUDA mode of this thread", default=None)
# The user's files that asked for CUDA inside `cuda_on_cpu`, each with the first line that did.
_requests_by_file: dict[str, str] = {}


@contextlib.contextmanager
def cuda_on_cpu() -> Iterator[None]:
    """Keep the user's code on the CPU while it is imported, builds a model, or loads weights into one.

    The files that ask for CUDA are remembered, because the finished model does not show that it was meant for a GPU.
    """

    def record_request() -> None:
        for frame, line in traceback.walk_stack(sys._getframe()):
            file = frame.f_code.co_filename
            if locations.is_user_file(file):
                _requests_by_file.setdefault(file, locations.describe([(file, line)]))
                return

    with _installed(_CudaMode(record_request)):
        yield


class CudaRedirection:
    """Keeps one model's code on the CPU, and records whether the model is meant for a GPU.

    Attributes:
        reason: Completes the sentence "The model ...", as with "lives on a GPU". It is empty for a model for the CPU.
        device_tests: The lines that have asked where a tensor is, during `imitating_gpu`.
    """

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.device_tests: list[str] = []
        self._imitates_gpu = False

    @classmethod
    def for_model(cls, functions: Iterable[object], is_on_gpu: bool) -> "CudaRedirection":
        """Make the redirection for a model that can reach these functions, and may have tensors on a GPU."""
        if is_on_gpu:
            return cls("is on a GPU")
        files = (function.__code__.co_filename for function in functions if isinstance(function, FunctionType))
        return cls(next((_asks_for_cuda(_requests_by_file[file]) for file in files if file in _requests_by_file), ""))

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which to run the model's code."""
        if self._imitates_gpu:
            return _installed(_GpuImitation(self._record_request, self.device_tests))
        return _installed(_CudaMode(self._record_request))

    @contextlib.contextmanager
    def imitating_gpu(self) -> Iterator[None]:
        """Let the runs inside the block look to the model as on a GPU. They still compute on the CPU."""
        self._imitates_gpu = True
        try:
            yield
        finally:
            self._imitates_gpu = False

    def _record_request(self) -> None:
        self.reason = self.reason or _asks_for_cuda(locations.here())


def _asks_for_cuda(location: str) -> str:
    return f"asks for CUDA{locations.at(location)}"


def _is_cuda_device(value: object) -> bool:
    """Return whether a value that is given as a device names a GPU. A plain number does too."""
    if isinstance(value, torch.device):
        return bool(value.type == "cuda")
    return type(value) is int or (isinstance(value, str) and value.partition(":")[0] == "cuda")


def _cpu_tensor_type(value: object) -> type[Tensor] | None:
    """Return `torch.FloatTensor` for `torch.cuda.FloatTensor` or its name, and so on. Anything else gives None."""
    if isinstance(value, type):
        value = _PORTABLE_TYPES_BY_ID.get(id(value), value).__name__
    if isinstance(value, str) and value.startswith(_TYPE_PREFIX):
        return getattr(torch, value.removeprefix(_TYPE_PREFIX), None)
    return None


class _CudaMode(TorchFunctionMode):
    """Replaces each CUDA device and CUDA tensor type in the arguments of a PyTorch call by the CPU's.

    Attributes:
        on_request: Is called for each replacement.
    """

    def __init__(self, on_request: Callable[[], None]) -> None:
        super().__init__()
        self.on_request = on_request

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Arguments | None = None
    ) -> object:
        kwargs = kwargs or {}
        # The model may test `self.device.type`, so a device is replaced only where it is used.
        if func is torch.device:
            return func("cuda", *args) if args and type(args[0]) is int else func(*args, **kwargs)
        if func is Tensor.pin_memory:
            return args[0]
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if func is Tensor.cuda:
            self.on_request()
            if "memory_format" in kwargs:
                return self._moved(args[0], Tensor.to(args[0], memory_format=kwargs["memory_format"]))
            return self._moved(args[0], args[0])
        replace = _replace_tensor_type if func is Tensor.type else _replace_devices
        replaced = replace(func, args, kwargs)
        if replaced is None:
            return func(*args, **kwargs)
        self.on_request()
        return self._moved(args[0] if args else None, func(*replaced[0], **replaced[1]))

    def _moved(self, source: object, result: object) -> object:
        """Return the result of a call that was meant to move `source` to another device."""
        return result


class _GpuImitation(_CudaMode):
    """Tells the user's code that every tensor is on a GPU, and makes a copy for every move between devices.

    That is the opposite extreme of `_CudaMode`, for which no tensor is on a GPU and no move makes a copy.
    """

    def __init__(self, on_request: Callable[[], None], device_tests: list[str]) -> None:
        super().__init__(on_request)
        self._device_tests = device_tests

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Arguments | None = None
    ) -> object:
        result = super().__torch_function__(func, types, args, kwargs)
        is_type_name = func is Tensor.type and isinstance(result, str)
        if (is_type_name or func in _ANSWERS_ON_GPU) and locations.calling_user_frame():
            self._device_tests.append(locations.here())
            return str(result).replace("torch.", _TYPE_PREFIX) if is_type_name else _ANSWERS_ON_GPU[func]
        return self._moved(args[0], result) if func is Tensor.cpu else result

    def _moved(self, source: object, result: object) -> object:
        return result.clone() if result is source and isinstance(result, Tensor) else result


def _replace_devices(
    func: Callable[..., object], args: Sequence[object], kwargs: Arguments
) -> tuple[Sequence[object], Arguments] | None:
    """Return a call's arguments with the CPU in place of each CUDA device, or None if they hold no such device."""
    # Among the positional arguments, only `to` takes a text or a number for a device. `Module.to` calls the parser.
    position = 1 if func is Tensor.to else 0 if getattr(func, "__name__", "") == "_parse_to" else None
    found = [
        index
        for index, value in enumerate(args)
        if (index == position or isinstance(value, torch.device)) and _is_cuda_device(value)
    ]
    if _is_cuda_device(kwargs.get("device")):
        kwargs = {**kwargs, "device": _CPU}
    elif not found:
        return None
    return [_CPU if index in found else value for index, value in enumerate(args)], kwargs


def _replace_tensor_type(
    func: Callable[..., object], args: Sequence[object], kwargs: Arguments
) -> tuple[Sequence[object], Arguments] | None:
    """Return the arguments of `Tensor.type` with the CPU's type in place of a CUDA type, or None if there is none."""
    tensor_type = _cpu_tensor_type(args[1] if len(args) > 1 else kwargs.get("dtype"))
    return None if tensor_type is None else ([args[0], tensor_type], {})


class _PortableTensorType(type):
    """The metaclass of the replacement for a type such as `torch.cuda.FloatTensor`, whose calls no mode sees.

    The replacement builds CPU tensors on a thread that runs the model's code. Anywhere else it acts like the original,
    so the user's file may keep it, as with `Tensor = torch.cuda.FloatTensor`. Its name is all that `Tensor.type` reads.
    """

    original: type[Tensor]

    @locations.relay
    def __call__(cls, *args: object, **kwargs: object) -> Tensor:
        mode = _running_mode.get()
        if mode is None:
            return cls.original(*args, **kwargs)
        mode.on_request()
        if not args or isinstance(args[0], torch.Size) or all(isinstance(n, int | torch.SymInt) for n in args):
            return torch.zeros(*args or [0], dtype=cls.dtype)  # PyTorch would leave this memory uninitialized.
        (data,) = args
        return data if isinstance(data, Tensor) else torch.tensor(data, dtype=cls.dtype)

    def __getattr__(cls, name: str) -> object:
        return getattr(cls.original, name)

    def __instancecheck__(cls, instance: object) -> bool:
        if isinstance(_running_mode.get(), _GpuImitation):
            return isinstance(instance, Tensor) and instance.dtype == cls.dtype
        return isinstance(instance, cls.original)


_PORTABLE_TYPES = {
    name: _PortableTensorType(_TYPE_PREFIX + name, (), {"original": getattr(torch.cuda, name)}) for name in _TYPE_NAMES
}
_PORTABLE_TYPES_BY_ID: dict[int, type] = {id(portable.original): portable for portable in _PORTABLE_TYPES.values()}


def with_portable_tensor_types(contents: dict[Key, object]) -> dict[Key, object] | None:
    """Return a container's contents with each CUDA tensor type replaced, or None if they hold no such type.

    A model that was built before the conversion may hold one, as after `self.Tensor = torch.cuda.FloatTensor`.
    """
    if _PORTABLE_TYPES_BY_ID.keys().isdisjoint(map(id, contents.values())):
        return None
    return {key: _PORTABLE_TYPES_BY_ID.get(id(value), value) for key, value in contents.items()}


@contextlib.contextmanager
def _installed(mode: _CudaMode) -> Iterator[None]:
    """Enter the mode, with the patches for the calls that it cannot see."""
    is_only_mode = not has_torch_function((None,))
    with contextlib.ExitStack() as stack:
        stack.callback(_running_mode.reset, _running_mode.set(mode))
        for name, portable in _PORTABLE_TYPES.items():
            stack.enter_context(assigned(torch.cuda, name, portable))
        for function in (torch.cuda.set_device, torch.cuda.synchronize):
            stack.enter_context(redirected(function, lambda device=None: None))
        stack.enter_context(redirected(torch.cuda.current_device, lambda: 0))
        stack.enter_context(patched_all(_device_patches(mode.on_request)))
        if is_only_mode:
            stack.enter_context(patched_all(_patches_that_hide_the_mode()))
        stack.enter_context(mode)
        yield


def _device_patches(on_request: Callable[[], None]) -> list[Patch]:
    """List the patches for the functions that move modules, load files, and select a device or a default type."""
    restore_storage = torch.serialization.default_restore_location
    select_gpu = torch.cuda.device.__init__
    set_up_context = DeviceContext.__init__  # `with torch.device(...)` makes such a context.
    set_default_device = torch.set_default_device
    set_default_type = torch.set_default_tensor_type

    def without_cuda(device: object, replacement: object) -> object:
        if not _is_cuda_device(device):
            return device
        on_request()
        return replacement

    def set_default_device_without_cuda(device: object) -> None:
        chosen = without_cuda(device, None)
        # In PyTorch 2.8, `get_default_device` fails after a call with None, so a needless one is left out.
        if chosen is not None or device is None or not torch.empty(0).is_cpu:
            set_default_device(chosen)

    def set_default_cpu_type(tensor_type: object) -> None:
        cpu_type = _cpu_tensor_type(tensor_type)
        if cpu_type:
            on_request()
        set_default_type(cpu_type or tensor_type)

    def restore_on_cpu(storage: object, location: str) -> object:
        return restore_storage(storage, "cpu" if _is_cuda_device(location) else location)

    def load_script_on_cpu(f: object, map_location: object = None, *args: object, **kwargs: object) -> object:
        return load_torchscript(f, "cpu", *args, **kwargs)

    patches: list[Patch] = [
        (nn.Module, "cuda", lambda module, device=None: module.to("cuda")),  # A trace skips `to` if it changes nothing.
        (torch.UntypedStorage, "cuda", lambda storage, device=None, non_blocking=False: storage),
        (torch.serialization, "default_restore_location", restore_on_cpu),
        (torch.cuda.device, "__init__", lambda context, device: select_gpu(context, -1)),  # -1 selects nothing.
        (DeviceContext, "__init__", lambda context, device: set_up_context(context, without_cuda(device, _CPU))),
        (torch, "set_default_device", set_default_device_without_cuda),
        (torch, "set_default_tensor_type", set_default_cpu_type),
    ]
    if hasattr(torch.jit, "load"):  # PyTorch 2.16 has removed it.
        patches.append((torch.jit, "load", load_script_on_cpu))
    return patches


def _patches_that_hide_the_mode() -> list[Patch]:
    """List the patches for the code of PyTorch that acts differently under any function mode.

    Besides the fast paths, that is autograd. It would hand its call to the mode, and a mode is off inside its own
    handler. So a `backward` of the user's would run without it.
    """

    def has_subclass(values: Iterable[object]) -> bool:
        return any(isinstance(x, Tensor) and type(x) not in (Tensor, nn.Parameter) for x in values)

    def with_fast_path(forward: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(forward)
        def call(*args: object, **kwargs: object) -> object:
            with patched(torch.overrides, "has_torch_function", has_subclass):
                return forward(*args, **kwargs)

        return call

    fast_paths = [(cls, "forward", with_fast_path(cls.forward)) for cls in _FAST_PATH_CLASSES]
    return [*fast_paths, (torch.autograd, "has_torch_function", has_subclass)]
