"""Looks up a key made of dynamic sizes in a dict that outlives the call, such as a cache of sampling grids.

    key = str(x.shape)
    if key not in grids:
        grids[key] = make_grid(x.shape)
    return grids[key]

A second call of this code, at sizes with other expressions, has a key that equals the first for some inputs only. So
the trace forks on that. Two things let it go on without a branch:

1. Where the keys are equal, the new key is stored too, as a *twin* with the same value. Both arms then leave the same
   keys, and can be merged. Each write and each removal reaches all equal keys, so no lookup can tell twins apart.
2. The merge tries to prove that the new value equals the old one wherever the keys are equal (`equivalence`). If it
   succeeds, only the arm that computes the value is kept. If not, the branch stays, and is right as well.

Twins do add to the dict's length. But the length of a dict that outlives the call depends on the earlier calls, so a
model whose results depend on it has state, which `capture/state/` finds. A dict that the model clears gets no twins.
"""

import itertools
from collections.abc import Iterator

import sympy
from torch import Tensor

from transplant._support.trees import leaves
from transplant.capture.control.path_explorer import PathExplorer
from transplant.capture.control.symbolic.numbers import expression_of


class MemoDict:
    """Reads and writes such a dict by keys that may hold symbolic numbers, also inside a text."""

    def __init__(self, explorer: PathExplorer, entries: dict[object, object]) -> None:
        self._explorer = explorer
        self._entries = entries

    def find(self, key: object) -> bool:
        """Return whether the dict has an equal key. If so, Python's own lookup of this key works from now on."""
        equality = self._explorer.texts.equality
        # A key that is equal for all inputs needs no fork, wherever it stands in the dict.
        certain = (stored for stored in self._entries if expression_of(equality(key, stored)) is sympy.true)
        for stored in itertools.chain(certain, self._equal_keys(key)):
            self._entries[key] = self._entries[stored]
            return True
        return False

    def store(self, key: object, value: object) -> None:
        """Run `entries[key] = value`."""
        for equal_key in [*self._equal_keys(key), key]:
            self._entries[equal_key] = value

    def remove_twins(self, key: object) -> None:
        """Leave this key as the only one that equals it, if there is any, so that Python can remove it."""
        if self.find(key):
            value = self._entries[key]
            for stored in list(self._equal_keys(key)):
                del self._entries[stored]
            self._entries[key] = value

    def _equal_keys(self, key: object) -> Iterator[object]:
        """Yield the stored keys that equal this one on the current path. Each open comparison forks once."""
        for stored, value in list(self._entries.items()):
            are_equal = self._explorer.texts.equality(key, stored)
            if not isinstance(are_equal, bool):
                self._explorer.key_comparisons[expression_of(are_equal)] += leaves(value, Tensor)
            if self._explorer.branch_on(are_equal):
                yield stored
