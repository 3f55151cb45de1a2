"""Wraps PyTorch's private names, which any release may change. No other module imports them.

Some names are only imported here so that other modules can use them. `tests/_support/test_torch_private.py` tests
each one against the installed PyTorch.
"""

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from traceback import FrameSummary, StackSummary
from types import CodeType, ModuleType, SimpleNamespace
from typing import cast

import torch
from sympy import Basic, Symbol
from torch import _numpy as torch_numpy
from torch._C import DisableTorchFunction, FunctionSchema, parse_schema
from torch._decomp import decomposition_table, decompositions
from torch._export import utils as export_utils
from torch._export.verifier import Verifier
from torch._higher_order_ops.associative_scan import associative_scan
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
    is_fake,
    unset_fake_temporarily,
)
from torch.fx import proxy as fx_proxy
from torch.fx.experimental import proxy_tensor, recording, sym_node, symbolic_shapes
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode, get_proxy_slot
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    ShapeGuard,
    free_unbacked_symbols,
    guard_or_false,
    statically_known_true,
)
from torch.jit._serialization import load as load_torchscript  # PyTorch 2.16 has no public name for it.
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.modules.dropout import _DropoutNd as DropoutBase
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy import interp as sympy_interpreter
from torch.utils._sympy.functions import Max
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges, bound_sympy

from transplant._support.patches import Patch, copy_of, patched, patched_all

weight_norm = torch._weight_norm
batch_norm_in_eval_mode = torch.ops.aten._native_batch_norm_legit_no_training.default
set_grad_enabled = torch._C._set_grad_enabled
symbolic_log2 = torch._sym_log2
safe_softmax = torch._safe_softmax  # A row that holds only -inf gives zeros.
# Every backward pass starts in the first of these functions, and forward-mode differentiation in the second.
AUTOGRAD_ENTRIES = ((torch.autograd, "_engine_run_backward"), (torch.autograd.forward_ad, "enter_dual_level"))
# `nn.TransformerEncoder` calls this to see whether a padding mask hides only the ends of the sequences.
is_left_aligned = torch._nested_tensor_from_mask_left_aligned

# A guard on a symbolic number passes through these files on its way from the model's code to the shape environment.
SYMBOLIC_NUMBER_FILES = {module.__file__ for module in (torch, recording, sym_node, symbolic_shapes)}


class OperatorInterceptor(TorchDispatchMode):
    """A dispatch mode that intercepts every ATen operator and every higher-order operator, such as `cond`.

    A subclass defines `on_call(operator, args, kwargs)`, which runs in place of the operator and returns its
    result.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        # PyTorch 2.8 does not know the flag above, and needs a rule for each higher-order operator.
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
            for operator in torch._ops._higher_order_ops.values():
                operator.python_key_table[type(self)] = functools.partial(_dispatch_to_mode, operator)

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        return self.on_call(func, args, kwargs or {})


def _dispatch_to_mode(operator: object, mode: OperatorInterceptor, /, *args: object, **kwargs: object) -> object:
    return mode.on_call(operator, args, kwargs)


def schema_of(operator: object) -> FunctionSchema:
    """Return an operator's schema. Other callables, such as `operator.getitem` or `cond`, give None."""
    return cast(FunctionSchema, getattr(operator, "_schema", None))


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor whose memory a view shares, or None if the tensor is not a view."""
    return tensor._base


def set_item_memo(tensor: torch.Tensor, number: torch.SymInt) -> None:
    """Make `tensor.item()` of a traced scalar return `number`.

    Otherwise export would create a new data-dependent symbol, even if the scalar was computed from sizes alone.
    """
    tensor.item_memo = number


def version_of(tensor: torch.Tensor) -> int:
    """Return a tensor's version counter, which grows with each write to the tensor or to a view of it."""
    return int(tensor._version)


def storage_id(tensor: torch.Tensor) -> int:
    """Return an identifier of a tensor's storage, which a tensor shares with its views. Fake tensors have one too."""
    with DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # `vmap` and `torch.func.grad` wrap tensors.
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


@functools.lru_cache(16384)
def is_data_dependent(expression: object) -> bool:
    """Return whether a symbolic expression is data-dependent (unbacked), not a function of input sizes alone."""
    return bool(free_unbacked_symbols(expression))


def evaluate_expression(expression: object, numbers: dict[object, int]) -> object:
    """Evaluate one of export's sympy expressions for given values of its symbols.

    The expression runs as compiled Python, because sympy's substitution is far slower.
    """
    variables = {str(symbol): number for symbol, number in numbers.items()}
    return eval(_compile_expression(expression), {"math": math, "torch": torch}, variables)


@functools.lru_cache(1024)
def _compile_expression(expression: object) -> CodeType:
    return compile(PythonPrinter().doprint(expression), "<condition>", "eval")


def without_tensor_meta() -> contextlib.AbstractContextManager[object]:
    """Keep export from computing each node's `tensor_meta`, which transplant does not read.

    It includes the memory format, and finding that takes long with dynamic sizes.
    """
    return patched(proxy_tensor, "_extract_tensor_metadata", lambda *_, **__: None)


def divisions_by_a_zero_hint() -> contextlib.AbstractContextManager[object]:
    """Let symbolic numbers be divided by a number whose hint, its value for the example inputs, is zero.

    Export computes a hint for every result. In an arm that the example does not take, such as that of `if n > 0`,
    the divisor's hint may be 0, which would raise ZeroDivisionError. The division then uses a hint of 1. The
    symbolic result is unchanged.
    """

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
    """Make export's verifier accept `log2` of a size, which export traces but the verifier does not know."""
    allowed = Verifier.allowed_op_types
    return patched(Verifier, "allowed_op_types", lambda verifier: (*allowed(verifier), type(symbolic_log2)))


def shape_rules_tried_first(
    rule: Callable[[OpOverload, Sequence[object], dict[str, object]], object],
) -> contextlib.AbstractContextManager[object]:
    """Try `rule(operator, args, kwargs)` for each operator on fake tensors. If it gives None, PyTorch's rule runs."""
    dispatch = FakeTensorMode.dispatch

    def try_rule(
        mode: FakeTensorMode,
        operator: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = rule(operator, args, kwargs or {})
        return dispatch(mode, operator, types, args, kwargs) if result is None else result

    return patched(FakeTensorMode, "dispatch", try_rule)


def resize_rule_tried_first(
    rule: Callable[[torch.Tensor, Sequence[int]], torch.Tensor | None],
) -> contextlib.AbstractContextManager[object]:
    """Call `rule(input, output_size)` for each linear or nearest resize. Where it gives None, PyTorch's rule runs.

    These operators are decomposed before they reach a fake tensor. The rule is left out if a trace is recording the
    parts, as it does below autograd.
    """

    def before(decomposition: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def try_rule(input: torch.Tensor, output_size: Sequence[int], *args: object, **kwargs: object) -> torch.Tensor:
            result = rule(input, output_size) if get_proxy_mode() is None else None
            return decomposition(input, output_size, *args, **kwargs) if result is None else result

        return try_rule

    names = ("_upsample_linear", "_upsample_nearest")
    return patched_all((decompositions, name, before(getattr(decompositions, name))) for name in names)


def symbolic_results_cached() -> contextlib.AbstractContextManager[object]:
    """Cache the pure functions that PyTorch's shape rules call over and over on the same expressions of sizes.

    They are the arithmetic and comparison of symbolic integers, the test for a constant, and the interval analysis of a
    subexpression. A division is left out, because its form depends on the ranges that are known so far.
    """
    results: dict[object, SymNode] = {}
    intervals: dict[object, ValueRanges] = {}
    interpret = sympy_interpreter.sympy_interp
    maybe_as_int = SymNode.maybe_as_int

    def cached(compute: Callable[[SymNode, SymNode], SymNode]) -> Callable[[SymNode, SymNode], SymNode]:
        def method(left: SymNode, right: SymNode) -> SymNode:
            # A call that the trace records comes back here for its result, with the proxy mode off.
            if not (_is_ordinary_integer(left) and _is_ordinary_integer(right)) or get_proxy_mode():
                return compute(left, right)
            key = (compute, left.shape_env, left.expr, left._hint, right.expr, right._hint)
            if key not in results:
                results[key] = compute(left, right)
            result = object.__new__(SymNode)  # The trace tells numbers apart by the identity of their nodes.
            vars(result).update(vars(results[key]))
            return result

        return method

    def interval_of(analysis: object, ranges: dict[object, object], expression: Basic, **options: object) -> object:
        if analysis is not SymPyValueRangeAnalysis or expression.is_Atom:
            return interpret(analysis, ranges, expression, **options)
        key = (expression, *map(ranges.get, symbols_of(expression)), *options.values())
        if key not in intervals:
            intervals[key] = interpret(analysis, ranges, expression, **options)
        return intervals[key]

    names = ("_add", "_sub", "_mul", "_eq", "_ne", "_lt", "_le", "_gt", "_ge", "_sym_max", "_sym_min")
    patches: list[Patch] = [(SymNode, name, cached(getattr(SymNode, name))) for name in names]
    patches.append((SymNode, "maybe_as_int", lambda node: None if symbols_of(node.expr) else maybe_as_int(node)))
    return patched_all([*patches, (sympy_interpreter, "sympy_interp", interval_of)])


def _is_ordinary_integer(node: SymNode) -> bool:
    """Return whether a node is an integer, and not the ragged size of a nested tensor, whose hint is symbolic too."""
    return type(node) is SymNode and node.pytype is int and (node._hint is None or type(node._hint) is int)


@functools.lru_cache(16384)
def symbols_of(expression: Basic) -> frozenset[Symbol]:
    """Return `expression.free_symbols` from a cache. sympy walks the whole expression each time."""
    return frozenset(expression.free_symbols)


def empty_fake(like: FakeTensor, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> FakeTensor:
    """Return a new fake tensor, in the mode and on the device of another. Call this from inside a shape rule."""
    with in_kernel_invocation_manager(like.fake_mode):
        empty = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
    return FakeTensor(like.fake_mode, empty, like.fake_device)


def stack_traces_from(frames: Callable[[], list[FrameSummary]]) -> contextlib.AbstractContextManager[object]:
    """Make export choose each node's `stack_trace` among `frames()`, which lists the outermost frame first.

    It would otherwise look up the source of every frame on the stack, of which there are hundreds.
    """
    captured = SimpleNamespace(summary=lambda: StackSummary.from_list(frames()))
    return patched(fx_proxy, "CapturedTraceback", SimpleNamespace(extract=lambda: captured))


def save_module_stack() -> Callable[[], None]:
    """Save the tracer's stack of running modules and its call counts, and return a function that restores them.

    An exception inside a module leaves that module on the stack, so later nodes would be attributed to it.
    """
    tracer = get_proxy_mode().tracer
    snapshots = [(live, dict(live)) for live in (tracer.module_stack, tracer.num_calls)]

    def restore() -> None:
        for live, contents in snapshots:
            live.clear()
            live.update(contents)

    return restore


@functools.cache
def control_flow() -> dict[object, str]:
    """Map each of PyTorch's control flow operators to the name of its plain Python implementation in `capture/`.

    The keys are the functions that models call, and the higher-order operators that exported programs hold.
    """
    scan_module = importlib.import_module("torch._higher_order_ops.scan")
    map_module = importlib.import_module("torch._higher_order_ops.map")
    operators = torch.ops.higher_order
    return {
        **dict.fromkeys((torch.cond, operators.cond), "cond"),
        **dict.fromkeys((torch.while_loop, operators.while_loop), "while_loop"),
        scan_module.scan: "scan",
        associative_scan: "associative_scan",
        map_module.map: "mapped",
        operators.scan: "flat_scan",
        operators.map_impl: "flat_map",
    }


def name_of(operator: object) -> str:
    """Return an operator's qualified name without its overload, such as "aten::add", or "" if it has no schema."""
    schema = schema_of(operator)
    return str(schema.name) if schema else ""


@contextlib.contextmanager
def outside_export() -> Iterator[None]:
    """Suspend tracing inside the block, so that operators compute on real tensors and leave no node."""
    with unset_fake_temporarily(), _disable_current_modes(), DisableTorchFunction():
        yield


class _CastsOfNumbers(OperatorInterceptor):
    """Turns the cast of a plain or symbolic number, which `vmap` makes and export cannot trace, into a new tensor."""

    def on_call(self, operator: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if operator is torch.ops.aten._to_copy.default and not isinstance(args[0], torch.Tensor):
            return torch.ops.aten.scalar_tensor(args[0], dtype=kwargs["dtype"], device="cpu")
        return operator(*args, **kwargs)


@contextlib.contextmanager
def traced_below_autograd() -> Iterator[None]:
    """Make export record the operators that reach the backend, instead of those that the model calls.

    Inside the block, the graph gets what autograd and `vmap` really run, including a backward pass. Composite operators
    such as `linear` are recorded in parts.
    """
    mode = get_proxy_mode()
    lower_mode = proxy_tensor.ProxyTorchDispatchMode(
        mode.tracer,
        mode.tracing_mode,
        _allow_fake_constant=mode._allow_fake_constant,
        _error_on_data_dependent_ops=mode._error_on_data_dependent_ops,
    )
    with (
        disable_proxy_modes_tracing(),
        lower_mode,
        _CastsOfNumbers(),
        patched(export_utils, "_maybe_find_pre_dispatch_tf_mode_for_export", lambda: None),  # It records `vmap` itself.
        torch.autograd._force_original_view_tracking(True),  # Autograd would redo a written view with `as_strided`.
    ):
        yield


def is_traced_below_autograd() -> bool:
    """Return whether a trace is running inside `traced_below_autograd`."""
    mode = get_proxy_mode()
    return mode is not None and not mode.pre_dispatch


def traced_shape_env() -> ShapeEnv:
    """Return the shape environment of the trace that is running."""
    return torch._guards.detect_fake_mode().shape_env


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """Make this thread run each function from `torch.compile` as it is written, also inside PyTorch's own operators."""
    eval_frame = importlib.import_module("torch._dynamo.eval_frame")  # It is slow to import, and only a model needs it.
    patches: list[Patch] = [(eval_frame, "_stance", eval_frame.DynamoStance("force_eager"))]
    for name in ("scan", "associative_scan"):
        patches.append((importlib.import_module(f"torch._higher_order_ops.{name}"), "_maybe_compile_and_run_fn", _scan))
    return patched_all(patches)


def _scan(run: Callable[..., object], combine_fn: functools.partial[object], *operands: object) -> object:
    """Run one of PyTorch's scans, and nest its flat results as `combine_fn` does. PyTorch leaves that to a compiler."""
    structures = [combine_fn.keywords.get("spec")]  # An associative scan of one element never calls the function.

    def combine_and_flatten(*tensors: torch.Tensor) -> list[object]:
        results, structure = pytree.tree_flatten(combine_fn(*tensors))
        structures.append(structure)
        return cast(list[object], results)

    results = run(combine_and_flatten, *operands)
    return pytree.tree_unflatten(results, structures[-1])


def serialization() -> tuple[ModuleType, ModuleType]:
    """Import and return the modules with the schema of a .pt2 file and with its deserializer.

    The import takes a second, which other kinds of checkpoint should not pay.
    """
    schema = importlib.import_module("torch._export.serde.schema")
    serialize = importlib.import_module("torch._export.serde.serialize")
    return schema, serialize


def program_from_json(content: dict[str, object]) -> object:
    """Convert the parsed JSON of a .pt2 file to the dataclasses of PyTorch's schema. No text in it is evaluated."""
    schema, serialize = serialization()
    return serialize._dict_to_dataclass(schema.ExportedProgram, content)


def stored_dtypes() -> dict[int, torch.dtype]:
    """Return PyTorch's dtypes by the numbers that stand for them in a .pt2 file."""
    return dict(serialization()[1]._SERIALIZE_TO_TORCH_DTYPE)


def module_without_guards(program: torch.export.ExportedProgram) -> torch.nn.Module:
    """Return an exported program's module, without the input guards that newer releases of PyTorch add to it."""
    return program.module(check_guards=False) if hasattr(program, "_guards_code") else program.module()


# These give the true answers while capture patches the public functions, to hide the trace from the model.
is_exporting = copy_of(torch.compiler.is_exporting)
is_compiling = copy_of(torch.compiler.is_compiling)


@contextlib.contextmanager
def untraced(environment: ShapeEnv) -> Iterator[None]:
    """Run operators on fake tensors for their shapes alone, so that they leave no node in the graph.

    The cache of the fake mode must be off. A cached result would skip the shape rule, in here or afterwards.
    """
    with disable_proxy_modes_tracing(), environment.ignore_fresh_unbacked_symbols():
        yield


def node_of(tensor: torch.Tensor) -> torch.fx.Node | None:
    """Return the node that produced a tensor in the graph that is being traced, or None for a constant."""
    slot = get_proxy_slot(tensor, get_proxy_mode().tracer, None)
    return slot.proxy.node if slot else None


def traced_graph() -> torch.fx.Graph:
    """Return the graph that export is building now."""
    return get_proxy_mode().tracer.graph


def constant_text(node: torch.fx.Node) -> str:
    """Return the values of the constant that a `get_attr` node reads, as text, so that constants can be compared.

    For anything but a real tensor, the text is the attribute's name.
    """
    constant = functools.reduce(getattr, node.target.split("."), get_proxy_mode().tracer.root)
    with outside_export():
        return str(constant.tolist()) if torch.is_tensor(constant) and not is_fake(constant) else str(node.target)
