"""Finds the state in a transformers cache object, and rebuilds the object around plain tensors of fixed shapes.

Two caches of the same model, after texts of different lengths, show what each attribute is:

| Attribute | Example | In a step it is |
|---|---|---|
| the keys and values of an attention layer | `layers[0].keys` | an input with one slot for each position |
| another tensor of one shape | `layers[0].conv_states[0]` | an input, which counts as zeros at position 0 |
| another tensor that grows | `compressed_states` of sparse attention | the same, padded to its size in a full cache |
| the length of the text | `cumulative_length` | computed from `input_pos` |
| anything that is equal in both | `has_previous_state` | a constant |
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import cache_utils

from transplant.capture.trace.custom_ops import define
from transplant.errors import UnsupportedError
from transplant.reference.slice_update import update_slice

CachePath = tuple[str | int, ...]  # the attribute names, keys and indices that lead from a cache to something in it
StateTensors = dict[str, Tensor]
# Keys are stored as (1, heads, width, positions), and values as (1, heads, positions, width). Each is then the second
# operand of a plain matrix product, which is the only form that a GPU multiplies without a transposed copy.
_KEYS, _VALUES = "keys", "values"
_PREFIXES = {_KEYS: "kv_cache_k", _VALUES: "kv_cache_v"}
_OTHER_PREFIX = "kv_cache_c"
_CONVOLUTION_STATES = "conv_states"
_COMPRESSED_STATES = "compressed_states"
_UPDATE_SLICE = define(
    "update_slice",
    update_slice,
    lambda input, *_: torch.empty_like(input),
    default="Tensor input, Tensor values, Tensor start, int dim",
)


class FilledCache(NamedTuple):
    """A cache object that transformers has made, and the number of tokens that it has read."""

    cache: object
    length: int


class StateSlot(NamedTuple):
    """One tensor of the state.

    Attributes:
        name: The name of its input.
        shape: The shape of that input.
        dtype: Its dtype inside the cache object. The input is always float, as LiteRT-LM requires.
        sequence_axis: The axis of the positions, or None for recurrent state.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    sequence_axis: int | None


def _map_leaves(tree: Any, replace: Callable[[CachePath, Any], object], path: CachePath = ()) -> Any:
    """Returns a copy of a cache object, with `replace(path, leaf)` in place of each tensor, number or other leaf."""
    if type(tree) is dict:
        return {key: _map_leaves(item, replace, (*path, key)) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_map_leaves(item, replace, (*path, index)) for index, item in enumerate(tree))
    is_leaf = isinstance(tree, Tensor | nn.Module | transformers.PreTrainedConfig | Mapping) or callable(tree)
    if is_leaf or not hasattr(tree, "__dict__"):
        return replace(path, tree)
    duplicate = copy.copy(tree)
    vars(duplicate).update(_map_leaves(vars(tree), replace, path))
    return duplicate


def _leaves(tree: object) -> dict[CachePath, Any]:
    found: dict[CachePath, Any] = {}
    _map_leaves(tree, found.setdefault)
    return found


def _at(tree: Any, path: CachePath) -> Any:
    for key in path:
        tree = tree[key] if type(tree) in (dict, list, tuple) else getattr(tree, str(key))
    return tree


def _dotted(path: CachePath) -> str:
    return ".".join(map(str, path))


def _is_count(leaf: object, length: int) -> bool:
    """Returns whether a leaf is an integer, or a tensor of one integer, that equals this length."""
    if isinstance(leaf, Tensor):
        return leaf.numel() == 1 and not leaf.is_floating_point() and leaf.item() == length
    return type(leaf) is int and leaf == length


def _are_equal(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return bool(torch.equal(first, second))
    return type(first) is type(second) and (first is second or first == second)


class _FixedLayer:
    """Goes in front of the class of a cache layer, and keeps its keys and values in tensors of a fixed length.

    The layer holds every position. A model with a sliding window applies that through its own mask, which it makes
    from the lengths that the layer reports.
    """

    _layer_type = None  # With a type, transformers would register the subclass for all models.
    is_compileable = True  # Otherwise a model leaves out the mask of a single query.
    keys: Tensor
    values: Tensor
    length: Tensor  # the number of positions that are filled

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.keys = _UPDATE_SLICE(self.keys.mT, keys.mT.to(self.keys.dtype), self.length, -1).mT
        self.values = _UPDATE_SLICE(self.values, values.to(self.values.dtype), self.length, -2)
        self.length = self.length + keys.shape[-2]
        return self.keys.to(keys.dtype), self.values.to(values.dtype)

    def get_seq_length(self) -> Tensor:
        return self.length

    def get_mask_sizes(self, *_: object) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_max_length(self) -> int:
        return int(self.values.shape[-2])


class _PaddedConvolutionLayer:
    """Goes in front of the class of a cache layer, so that a short convolution's state skips a chunk's padding."""

    _layer_type = None
    conv_states: dict[int, Tensor]
    real_tokens: Tensor  # the number of the chunk's tokens that are not padding

    def update_conv_state(self, conv_states: Tensor, state_idx: int = 0, **_: object) -> Tensor:
        earlier = self.conv_states[state_idx]
        joined = torch.cat([earlier, conv_states], -1)
        self.conv_states[state_idx] = joined.index_select(-1, self.real_tokens + torch.arange(earlier.shape[-1]))
        return joined


class CacheTemplate:
    """The structure of one model's cache object, without its state.

    Args:
        short, long: Two caches of the model, after different texts of different lengths.
        context: The number of positions that the keys and values get.
        fill_cache: Returns a cache after that many tokens. It is slow, and is called only if that is needed.

    Attributes:
        slots: The tensors of the state, by their paths in the cache object.

    Raises:
        UnsupportedError: The cache holds something that fits no tensor of a fixed shape.
    """

    def __init__(
        self, short: FilledCache, long: FilledCache, context: int, fill_cache: Callable[[], FilledCache]
    ) -> None:
        self.slots: dict[CachePath, StateSlot] = {}
        self._counts: set[CachePath] = set()
        fill_cache = functools.cache(fill_cache)
        earlier_leaves = _leaves(short.cache)
        for path, leaf in _leaves(long.cache).items():
            earlier: Any = earlier_leaves.get(path)
            is_tensor = isinstance(leaf, Tensor) and isinstance(earlier, Tensor)
            if is_tensor and path[-1] in _PREFIXES and isinstance(_at(long.cache, path[:-1]), cache_utils.DynamicLayer):
                self._add_keys_or_values(path, leaf, context)
            elif _is_count(earlier, short.length) and _is_count(leaf, long.length):
                self._counts.add(path)
            elif _are_equal(earlier, leaf) and not (is_tensor and leaf.is_floating_point() and leaf.numel()):
                continue
            elif is_tensor and earlier.ndim == leaf.ndim:
                # Compressed keys may gain an entry only once in a hundred tokens.
                may_grow = earlier.shape != leaf.shape or _COMPRESSED_STATES in path
                largest = _at(fill_cache().cache, path) if may_grow else leaf
                name = f"{_OTHER_PREFIX}_{len(self._recurrent_paths)}"
                self.slots[path] = StateSlot(name, tuple(largest.shape), leaf.dtype, None)
            else:
                raise UnsupportedError(f"Its cache holds '{_dotted(path)}', which has no fixed size.")
        if not self.slots:
            raise UnsupportedError("It keeps no cache.")
        self._empty = _map_leaves(long.cache, lambda path, leaf: None if path in self.slots else leaf)
        for path in self._attention_layers:
            self._add_mixin(path, _FixedLayer)
        for path in self._convolution_layers:
            self._add_mixin(path, _PaddedConvolutionLayer)

    def _add_mixin(self, path: CachePath, mixin: type) -> None:
        """Replaces a layer of the empty cache by one whose class has the mixin in front."""
        layer = _at(self._empty, path)
        extended: object = object.__new__(type(type(layer).__name__, (mixin, type(layer)), {}))
        vars(extended).update(vars(layer))
        _at(self._empty, path[:-1])[path[-1]] = extended

    def _add_keys_or_values(self, path: CachePath, tensor: Tensor, context: int) -> None:
        *_, layer, kind = path
        *leading, _, width = tensor.shape
        name = f"{_PREFIXES[str(kind)]}_{layer}"
        if kind == _KEYS:
            self.slots[path] = StateSlot(name, (*leading, width, context), tensor.dtype, tensor.ndim - 1)
        else:
            self.slots[path] = StateSlot(name, (*leading, context, width), tensor.dtype, tensor.ndim - 2)

    @property
    def _recurrent_paths(self) -> list[CachePath]:
        return [path for path, slot in self.slots.items() if slot.sequence_axis is None]

    @property
    def _attention_layers(self) -> set[CachePath]:
        return {path[:-1] for path, slot in self.slots.items() if slot.sequence_axis is not None}

    @property
    def _convolution_layers(self) -> set[CachePath]:
        return {path[:-2] for path in self._recurrent_paths if path[-2:-1] == (_CONVOLUTION_STATES,)}

    @property
    def allows_padding(self) -> bool:
        """Whether a chunk may end in padding. A recurrent state would absorb that, unlike a convolution's window."""
        return all(
            path[:-2] in self._convolution_layers and _CONVOLUTION_STATES in path for path in self._recurrent_paths
        )

    def state_in(self, filled: FilledCache) -> StateTensors:
        """Returns the state of a cache that transformers has filled. Positions that a window has dropped get zeros."""
        state = {}
        for path, slot in self.slots.items():
            tensor = _at(filled.cache, path).float()
            if slot.sequence_axis is not None:
                free = slot.shape[slot.sequence_axis] - filled.length
                tensor = nn.functional.pad(tensor, (0, 0, filled.length - tensor.shape[-2], free))
            else:
                missing = [wanted - size for wanted, size in zip(slot.shape, tensor.shape, strict=True)]
                tensor = nn.functional.pad(tensor, [amount for size in reversed(missing) for amount in (0, size)])
            state[slot.name] = (tensor.mT if self._holds_keys(path) else tensor).clone(
                memory_format=torch.contiguous_format
            )
        return state

    def _holds_keys(self, path: CachePath) -> bool:
        return path[-1] == _KEYS and self.slots[path].sequence_axis is not None

    def run(
        self, call: Callable[[Any], Tensor], state: Mapping[str, Tensor], start: Tensor, real_tokens: Tensor
    ) -> tuple[Tensor, StateTensors]:
        """Calls a model on a cache object that holds this state. Returns the call's result, and the new state.

        A caller may give a state's input and output the same memory. So each recurrent input is read only once, by the
        product that resets it at position 0, and its output is made to depend on that product.

        Args:
            call: Takes the cache object, and updates it in place.
            start: The position of the call's first token, as a scalar.
            real_tokens: The number of the call's tokens that are not padding, as a scalar.
        """
        tensors = {path: state[slot.name] for path, slot in self.slots.items()}
        zeros = {}
        continues = (start > 0).reshape(1).float()
        for path in self._recurrent_paths:
            kept = tensors[path] * continues.to(tensors[path].dtype)
            zeros[path] = kept * 0
            tensors[path] = kept if self.slots[path].dtype.is_floating_point else kept.to(self.slots[path].dtype)

        def fill(path: CachePath, leaf: object) -> object:
            if path in self._counts:
                return start.clone()
            if path in tensors:
                return tensors[path].mT if self._holds_keys(path) else tensors[path]
            return leaf

        cache = _map_leaves(self._empty, fill)
        for path in self._attention_layers:
            _at(cache, path).length = start
        for path in self._convolution_layers:
            _at(cache, path).real_tokens = real_tokens
        result = call(cache)

        new_state = {}
        for path, slot in self.slots.items():
            tensor = _at(cache, path)
            if path in zeros:
                if tensor.shape != slot.shape:
                    raise UnsupportedError(f"Its cache holds '{_dotted(path)}', which has no fixed size.")
                tensor = tensor + zeros[path]
            new_state[slot.name] = tensor.mT if self._holds_keys(path) else tensor
        return result, new_state
