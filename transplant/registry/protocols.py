"""The types of what an `aten_form` rewrite and a mapping's `sample` function are given.

They are protocols, so that mappings need not import their implementations: capture's (`capture/lower/`), which needs
PyTorch, and the tests' sampler.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Protocol, TypeAlias

from transplant.registry.values import Arguments

if TYPE_CHECKING:
    from sympy import Expr
    from torch import Tensor


class Traced(Protocol):
    """A tensor while the model is captured. A dynamic length in its shape is a sympy expression."""

    dtype: str
    shape: "list[int | Expr]"


class Call(Protocol):
    """One call of an ATen operator.

    Attributes:
        name: The operator's name, without its namespace and overload.
        arguments: The call's arguments by name.
        result: The tensor that it returns.
    """

    name: str
    arguments: Arguments
    result: Traced

    def uses(self, index: int) -> bool:
        """Returns whether the model reads the operator's result at this position."""


# What a rewrite returns: a spec type and its arguments; or one of the tensors, if the call computes nothing; or None,
# which leaves the call to PyTorch's decomposition.
Rewritten: TypeAlias = tuple[str, Mapping[str, object]] | Traced | None


class Sampler(Protocol):
    """Draws random arguments for the test that every mapping gets.

    Attributes:
        name: Which of the mapping's names is tested.
        rank: The N of a name such as ConvNd, and 2 for any other name.
        length: A number that the test takes from a dynamic axis.
        x: A batch of images with `rank` spatial axes.
        functional: `torch.nn.functional`, which a file of mappings must not import itself.
    """

    name: str
    rank: int
    length: int
    x: "Tensor"
    functional: ModuleType

    def noise(self, *shape: int) -> "Tensor":
        """Returns normally distributed floats."""

    def integers(self, limit: int, *shape: int) -> "Tensor":
        """Returns integers from 0 to `limit - 1`."""

    def mask(self, *shape: int) -> "Tensor":
        """Returns bools. Without a shape, they have the shape of `x`."""
