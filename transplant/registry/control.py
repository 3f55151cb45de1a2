"""The entries for `If` and `While`, the two node types that hold other layers.

They have no build function: `reference/program.py` runs them, and `build/control.py` builds them. The functions here
are never called. Their signatures only give the arguments that a spec may write.
"""

from collections.abc import Callable

from transplant.registry.entries import Alias, Mapping
from transplant.registry.layout import any_order
from transplant.registry.values import Value


def _if_schema(ctx: object, condition: Value, select: bool = False) -> None:
    """With `select`, both arms are computed and the condition picks the results, so these must have equal shapes."""


def _while_schema(ctx: object, condition: Value, carried: list[Value]) -> None:
    """The body takes the carried tensors. It returns the next condition, and then their next values."""


def _control_entry(name: str, schema: Callable[..., None]) -> Alias:
    return Alias(name, Mapping(schema, any_order), is_module=False, target=None)


IF = _control_entry("If", _if_schema)
WHILE = _control_entry("While", _while_schema)
BODY_KEYS = {"If": ("then", "else"), "While": ("body",)}  # The keys under which a config writes the bodies.
