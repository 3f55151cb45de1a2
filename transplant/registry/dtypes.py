"""PyTorch's type promotion, on the names of dtypes. TensorFlow does not promote, so build functions cast explicitly."""

from typing import Literal, NamedTuple, get_args

from transplant.registry.sizes import Size
from transplant.registry.values import Value

DType = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip
DTYPES: tuple[str, ...] = get_args(DType)
DTYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
# TensorFlow and XNNPACK add along the last axis in many lanes at once. Such a float32 sum, as in a matrix product,
# stays accurate up to this many terms.
MAX_FLOAT32_TERMS = 2**13
_KINDS = ("bool", "int", "float", "complex")
_PYTHON_DTYPES = {bool: "bool", int: "int64", float: "float32", complex: "complex64"}
# Two dtypes promote to the later one in `DTYPES`, except these pairs, where neither can hold all values of the other.
_SPECIAL_PROMOTIONS = {
    ("uint8", "int8"): "int16",
    ("float16", "bfloat16"): "float32",
    ("float64", "complex64"): "complex128",
}


class _RankedDType(NamedTuple):
    """An operand's dtype, and its priority in promotion: 2 for a tensor with axes, 1 for a 0-d one, 0 for a number."""

    dtype: str
    priority: int


def kind_of(dtype: str) -> str:
    """Returns "bool", "int", "float" or "complex"."""
    return next(kind for kind in _KINDS if kind in dtype)


def _promote_pair(one: str, other: str) -> str:
    narrow, wide = sorted((one, other), key=DTYPES.index)
    return _SPECIAL_PROMOTIONS.get((narrow, wide), wide)


def _rank_operand(operand: Value | Size | complex) -> _RankedDType:
    if isinstance(operand, Value):
        return _RankedDType(operand.dtype, 2 if operand.rank else 1)
    if isinstance(operand, Size):
        return _RankedDType("float32" if operand.is_float else "int64", 0)
    return _RankedDType(_PYTHON_DTYPES[type(operand)], 0)


def result_type(*operands: Value | Size | complex | None) -> str:
    """Returns the dtype of an element-wise operation on these operands, like `torch.result_type`. None is skipped.

    Tensors with axes outrank 0-d tensors, which outrank numbers. An outranked operand counts only if it is of a higher
    kind. So an int8 vector plus 1000 is int8, but an int8 vector plus 0.5 is float32.
    """
    ranked = [_rank_operand(operand) for operand in operands if operand is not None]
    ranked.sort(key=lambda operand: -operand.priority)
    result, result_priority = ranked[0]
    for dtype, priority in ranked[1:]:
        is_higher_kind = _KINDS.index(kind_of(dtype)) > _KINDS.index(kind_of(result))
        if priority == result_priority or is_higher_kind:
            result = _promote_pair(result, dtype)
            result_priority = priority
    return result


def to_floating(dtype: str) -> str:
    """Returns the dtype that functions such as `sin` and true division give for an input of that dtype."""
    return dtype if kind_of(dtype) in ("float", "complex") else "float32"
