"""PyTorch's private names, which any version may move. Nothing else imports them."""

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, ModuleType
from typing import cast

import torch
from torch import _numpy as torch_numpy
from torch._C import DisableTorchFunction, FunctionSchema, parse_schema
from torch._decomp import decomposition_table, decompositions
from torch._export.verifier import Verifier
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, is_fake, unset_fake_temporarily
from torch.fx.experimental import proxy_tensor, recording, sym_node, symbolic_shapes
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode, get_proxy_slot
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    ShapeGuard,
    free_unbacked_symbols,
    statically_known_true,
)
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.modules.dropout import _DropoutNd as DropoutBase
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from transplant._support.patches import patched, patched_all

weight_norm = torch._weight_norm
set_grad_enabled = torch._C._set_grad_enabled
symbolic_log2 = torch._sym_log2

is_left_aligned = torch._nested_tensor_from_mask_left_aligned

# A question about a symbolic number passes through these files on its way to the shape environment.
SYMBOLIC_NUMBER_FILES = {module.__file__ for module in (torch, recording, sym_node, symbolic_shapes)}


class OperatorWatch(TorchDispatchMode):
    """Its `on_call` runs each of PyTorch's operators, in place of PyTorch."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):  # torch 2.8 wants a rule for each
            for operator in torch._ops._higher_order_ops.values():
                operator.python_key_table[type(self)] = lambda mode, *args, _own=operator, **kwargs: mode.on_call(
                    _own, args, kwargs
                )

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        return self.on_call(func, args, kwargs or {})


def schema_of(operator: object) -> FunctionSchema:
    """None for what is no operator, such as `operator.getitem` or a higher-order one."""
    return cast(FunctionSchema, getattr(operator, "_schema", None))


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor whose memory a view shares."""
    return tensor._base


def tell_item(tensor: torch.Tensor, number: torch.SymInt) -> None:
    """Tells export what a traced scalar holds, which it would take for data."""
    tensor.item_memo = number


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write to the tensor or to a view of it."""
    return int(tensor._version)


def memory_of(tensor: torch.Tensor) -> int:
    """Equal for a traced tensor and its views."""
    with DisableTorchFunction():
        return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


@functools.lru_cache(16384)
def is_from_values(expression: object) -> bool:
    """Whether a symbolic number depends on what a tensor holds, and not only on the inputs' sizes."""
    return bool(free_unbacked_symbols(expression))


def evaluated(expression: object, numbers: dict[object, int]) -> object:
    """One of export's expressions, for these values of its symbols. Substituting them in sympy is far slower."""
    code = _as_python(expression)
    return eval(code, {"math": math, "torch": torch}, {str(symbol): number for symbol, number in numbers.items()})


@functools.lru_cache(1024)
def _as_python(expression: object) -> CodeType:
    return compile(PythonPrinter().doprint(expression), "<condition>", "eval")


def without_tensor_meta() -> contextlib.AbstractContextManager[object]:
    """Export asks each result for its memory format, which nothing reads. With dynamic sizes, that takes long."""
    return patched(proxy_tensor, "_extract_tensor_metadata", lambda *_, **__: None)


def divisions_by_a_zero_hint() -> contextlib.AbstractContextManager[object]:
    """Export also computes each size for the example. On a side that the example does not take, a divisor may be 0."""

    def tolerant(divide: Callable[[SymNode, SymNode], SymNode]) -> Callable[[SymNode, SymNode], SymNode]:
        def method(dividend: SymNode, divisor: SymNode) -> SymNode:
            hint = divisor._hint
            if hint != 0 or divisor.expr.is_number:
                return divide(dividend, divisor)
            divisor._hint = type(hint)(1)
            try:
                return divide(dividend, divisor)
            finally:
                divisor._hint = hint

        return method

    names = ("_int_floordiv", "_mod", "_int_truediv", "_float_truediv")
    return patched_all((SymNode, name, tolerant(getattr(SymNode, name))) for name in names)


def logarithms_allowed() -> contextlib.AbstractContextManager[object]:
    """Export traces the logarithm of a size, but its own verifier does not know that function."""
    allowed = Verifier.allowed_op_types
    return patched(Verifier, "allowed_op_types", lambda verifier: (*allowed(verifier), type(symbolic_log2)))


def quick_batch_norms() -> contextlib.AbstractContextManager[object]:
    """Export records a batch norm whole, but finds its shape by a dozen steps: a tenth of a ResNet's conversion."""
    whole = decompositions.native_batch_norm_helper

    def shapes(input: torch.Tensor, *others: object) -> object:
        _, _, mean, variance, is_training, *_ = others
        if is_training or not is_fake(input) or type(input.shape[1]) is not int:
            return whole(input, *others)
        return input.clone(), input.new_empty(0), input.new_empty(0), mean, variance

    return patched(decompositions, "native_batch_norm_helper", shapes)


def module_calls() -> Callable[[], None]:
    """Gives what puts export's list of running modules back, which an exception leaves too long."""
    tracer = get_proxy_mode().tracer
    kept = [(held, dict(held)) for held in (tracer.module_stack, tracer.num_calls)]

    def restore() -> None:
        for held, contents in kept:
            held.clear()
            held.update(contents)

    return restore


@functools.cache
def control_flow() -> dict[object, str]:
    """PyTorch's own branch and loops, as models call them and as exported programs hold them."""
    scan, each = (importlib.import_module(f"torch._higher_order_ops.{name}") for name in ("scan", "map"))
    operators = torch.ops.higher_order
    return {
        **dict.fromkeys((torch.cond, operators.cond), "cond"),
        **dict.fromkeys((torch.while_loop, operators.while_loop), "while_loop"),
        scan.scan: "scan",
        each.map: "mapped",
        operators.scan: "flat_scan",
        operators.map_impl: "flat_map",
    }


def name_of(operator: object) -> str:
    return str(schema.name) if (schema := schema_of(operator)) else ""


@contextlib.contextmanager
def outside_export() -> Iterator[None]:
    """Computes with real tensors, while export traces fake ones."""
    with unset_fake_temporarily(), _disable_current_modes(), DisableTorchFunction():
        yield


def serialization() -> tuple[ModuleType, ModuleType]:
    """The schema of a .pt2 file, and its reader. They take a second, which other checkpoints need not pay."""
    return importlib.import_module("torch._export.serde.schema"), importlib.import_module(
        "torch._export.serde.serialize"
    )


def stored_dtypes() -> dict[int, torch.dtype]:
    """By their numbers in a .pt2 file."""
    return dict(serialization()[1]._SERIALIZE_TO_TORCH_DTYPE)


def unguarded(program: torch.export.ExportedProgram) -> torch.nn.Module:
    """Its module, without the checks of the inputs that a newer torch adds."""
    return program.module(check_guards=False) if hasattr(program, "_guards_code") else program.module()


def is_exporting() -> bool:
    """Whether torch.export is tracing. During a capture, the public function gives the model another answer."""
    return bool(torch.compiler._is_exporting_flag)


def is_compiling() -> bool:
    return bool(torch.compiler._is_compiling_flag)


@contextlib.contextmanager
def untraced(environment: ShapeEnv) -> Iterator[None]:
    """Runs operators on fake tensors for their shapes alone. They leave no node in the graph."""
    environment.fake_tensor_cache.clear()  # A cached result would skip the shape rule, in here or afterwards.
    try:
        with disable_proxy_modes_tracing(), environment.ignore_fresh_unbacked_symbols():
            yield
    finally:
        environment.fake_tensor_cache.clear()


def node_of(tensor: torch.Tensor) -> torch.fx.Node | None:
    """The node that has made a tensor, in the graph that is being traced. None for a constant."""
    slot = get_proxy_slot(tensor, get_proxy_mode().tracer, None)
    return slot.proxy.node if slot else None


def traced_graph() -> torch.fx.Graph:
    """The graph that export is building now."""
    return get_proxy_mode().tracer.graph


def constant_text(node: torch.fx.Node) -> str:
    """The numbers of a constant in the graph that is being traced."""
    constant = functools.reduce(getattr, node.target.split("."), get_proxy_mode().tracer.root)
    with outside_export():
        return str(constant.tolist()) if torch.is_tensor(constant) and not is_fake(constant) else str(node.target)
