"""Checks a set of weights against what the model needs: no tensor may be missing, unused, misshapen or non-finite.

It runs after `Checkpoint.select`, which has put the tensors under the model's own keys.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from transplant.checkpoints.messages import counted, listed, printable
from transplant.checkpoints.selection import is_batch_norm_counter
from transplant.checkpoints.weights import Weights
from transplant.errors import CheckpointError, did_you_mean

_MAX_LISTED_KEYS = 12  # This limits each section of the error message.
_LAYER_TENSORS = ("weight", "running_mean", "running_var", "bias")


@dataclass(frozen=True)
class Expected:
    """A tensor that the model reads.

    Attributes:
        shape: The shape that it must have, or None for any.
        where: The place in the config that needs it, for messages.
        may_be_infinite: Whether infinities are allowed, as in a mask. NaN never is.
    """

    shape: tuple[int, ...] | None
    where: str = ""
    may_be_infinite: bool = False


class WeightsDoNotFit(CheckpointError):
    """The checkpoint's tensors are not those that the model needs. The message has advice for a user with a config.

    Attributes:
        findings: The lines that say what differs.
        is_another_model: Whether the model's layers are not those that the checkpoint was saved from.
        ignorable: One unused key that no layer seems to need, if there is any.
        only_lacks_tensors: Whether all that the checkpoint holds is fine.
    """

    def __init__(
        self, findings: list[str], is_another_model: bool, ignorable: str | None, only_lacks_tensors: bool
    ) -> None:
        self.findings = findings
        self.is_another_model = is_another_model
        self.ignorable = ignorable
        self.only_lacks_tensors = only_lacks_tensors
        advice = (
            "Run `transplant inspect` on this file, and compare its keys with the config's layer names and arguments."
        )
        super().__init__(self.with_advice(advice, "`ignore: [{!r}]` in the config"))

    def with_advice(self, about_the_model: str, how_to_ignore: str) -> str:
        """Return the findings with the advice that applies. `how_to_ignore` has a place for the key."""
        lines = list(self.findings)
        if self.is_another_model:
            lines.append(about_the_model)
        if self.ignorable:
            lines.append(
                "If the model does not need the unused tensors, skip them with "
                f"{how_to_ignore.format(self.ignorable)}. You can use * as a wildcard."
            )
        return "\n".join(lines)


def account(weights: Weights, expected: Mapping[str, Expected], ignore: Collection[str] = ()) -> list[str]:
    """Check that the weights are exactly what the model needs, and return notes for the report.

    Args:
        weights: The checkpoint's tensors, under the model's keys.
        expected: The tensors that the model reads, by key.
        ignore: Patterns of keys that may stay unused. They match with or without the file's prefix.

    Raises:
        CheckpointError: The weights do not fit. The one message lists every mismatch.
    """
    needed = {key: need for key, need in expected.items() if not is_batch_norm_counter(key)}
    present = {key: need for key, need in needed.items() if key in weights}
    missing = [key for key in needed if key not in present]
    misshapen = [
        key for key, need in present.items() if need.shape is not None and tuple(need.shape) != weights.shapes[key]
    ]
    value_problems = {key: _non_finite_values(weights, key, need) for key, need in present.items()}
    non_finite = {key: text for key, text in value_problems.items() if text}
    alias_count, spare = _unread_keys(weights, present)
    names = {stored: (stored, key, *weights.sparse_part_keys(key)) for stored, key in spare.items()}
    matches = {pattern: {stored for stored in spare if matches_pattern(pattern, *names[stored])} for pattern in ignore}
    ignored = set().union(*matches.values())
    unused = {stored: key for stored, key in spare.items() if stored not in ignored}
    if missing or unused or misshapen or non_finite:
        raise _mismatch_error(weights, needed, missing, unused, misshapen, non_finite)
    notes = []
    if alias_count:
        notes.append(f"Skipped {counted(alias_count, 'key')} for tensors that are already loaded under another key.")
    if ignored:
        notes.append(
            f"Ignored {counted(len(ignored), 'tensor')} that the model does not use: {listed(sorted(ignored), 3)}."
        )
    idle_patterns = [pattern for pattern, found in matches.items() if not found]
    if idle_patterns:
        notes.append(f"No unused tensor matches {listed(idle_patterns)} in `ignore`.")
    return notes


def _mismatch_error(
    weights: Weights,
    needed: Mapping[str, Expected],
    missing: list[str],
    unused: dict[str, str],
    misshapen: list[str],
    non_finite: dict[str, str],
) -> WeightsDoNotFit:
    """Return the error, whose message has a section for each kind of mismatch and then advice.

    `unused` maps the file's keys to the model's, and `non_finite` maps keys to descriptions of their values.
    """

    def location(key: str) -> str:
        return f" [{needed[key].where}]" if needed[key].where else ""

    def shapes(key: str) -> str:
        return f": the file has {weights.shapes[key]}, the model needs {tuple(needed[key].shape or ())}{location(key)}"

    def hint(key: str) -> str:
        """Suggest the same tensor of the layer that seems to be renamed, or else a key that is spelled alike."""
        own = (other for other in unused.values() if renamed.get(_layer_of(other)) == _layer_of(key))
        same = next((other for other in own if _tensor_of(other) == _tensor_of(key)), None)
        return f" Did you mean {listed([same])}?" if same else near.hint(key)

    renamed = _renamed_layers(weights, needed, missing, unused.values())
    near = _NearMatches(list(unused.values()) if missing else [])
    which_set = f" (the weights under {listed([weights.set_name])})" if weights.set_name else ""
    lines = [
        f"{weights.origin}{which_set} does not fit the model.",
        *_section("Missing from the file", missing, lambda key: location(key) + hint(key)),
        *_section("Not used by the model", list(unused), lambda _: ""),
        *_section("Of the wrong shape", misshapen, shapes),
        *_section("Not finite", list(non_finite), lambda key: f": {non_finite[key]}{location(key)}"),
    ]
    lines += [
        f"The file's {listed([theirs])} has the tensors that the model's {listed([ours])} lacks. The layer "
        "may have been renamed."
        for theirs, ours in list(renamed.items())[:_MAX_LISTED_KEYS]
    ]
    # A weight that a layer is waiting for, or that belongs to one of the model's layers, must not be left out.
    layers = {_layer_of(key) for key in needed}
    of_a_layer = [key for key in unused.values() if _layer_of(key) in layers and _tensor_of(key) in _LAYER_TENSORS]
    if of_a_layer:
        lines.append(f"{listed(of_a_layer, 3)}: the model has that layer, but with another type or other arguments.")
    ignorable = [key for key in unused.values() if _layer_of(key) not in renamed and key not in of_a_layer]
    if any(stored in weights.outside for stored in unused):
        lines.append("To take only the tensors under one prefix, pass it as --key.")
    if non_finite:
        lines.append("Values that are not finite usually mean that training diverged: use an earlier checkpoint.")
    return WeightsDoNotFit(
        lines,
        is_another_model=bool(missing or misshapen or of_a_layer),
        ignorable=printable(_pattern_to_ignore(ignorable, {*needed, *unused.values()})) if ignorable else None,
        only_lacks_tensors=not (unused or misshapen or non_finite),
    )


def _pattern_to_ignore(ignorable: list[str], all_keys: set[str]) -> str:
    """Return a pattern for the outermost submodule around the first key whose tensors can all be ignored.

    If there is no such submodule, or it has only that tensor, the result is the key itself.
    """
    parts = ignorable[0].split(".")
    others = all_keys.difference(ignorable)
    for depth in range(1, len(parts)):
        prefix = ".".join(parts[:depth]) + "."
        if not any(key.startswith(prefix) for key in others) and any(key.startswith(prefix) for key in ignorable[1:]):
            return prefix + "*"
    return ignorable[0]


def _layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def _tensor_of(key: str) -> str:
    return key.rpartition(".")[2]


def _renamed_layers(
    weights: Weights, needed: Mapping[str, Expected], missing: Iterable[str], unused: Iterable[str]
) -> dict[str, str]:
    """Map each layer of the file that has an unused tensor to a layer of the model that lacks just such a tensor.

    The tensors must have the same name within their layers, and the same shape where the model knows it already.
    """
    waiting: dict[tuple[str, tuple[int, ...] | None], list[str]] = defaultdict(list)
    for key in missing:
        waiting[_tensor_of(key), needed[key].shape].append(_layer_of(key))
    renamed: dict[str, str] = {}
    for key in unused:
        candidates = waiting[_tensor_of(key), weights.shapes.get(key)] or waiting[_tensor_of(key), None]
        if candidates and _layer_of(key) not in renamed:
            # Layers come in the same order on both sides as a rule. The last candidate stays for any further layers.
            renamed[_layer_of(key)] = candidates.pop(0) if len(candidates) > 1 else candidates[0]
    return renamed


class _UnreadKey(NamedTuple):
    """A key of the file that the model does not read."""

    file_key: str
    model_key: str
    same_tensor: str | None  # A key of the `Weights` that is the same tensor, if there is one.


def _unread_keys(weights: Weights, used_keys: Collection[str]) -> tuple[int, dict[str, str]]:
    """Find the file's keys that the model does not read.

    Returns:
        How many of them are only aliases of tensors that it does read. And the others, as a mapping from the
        file's key to the key without the prefix.
    """
    read = {source for key in used_keys for source in weights.sources(key)}
    used_tensors = {weights.canonical(key) for key in (*read, *used_keys)}
    unread = [_UnreadKey(stored, key, key) for key, stored in weights.stored.items() if key not in read]
    unread += [_UnreadKey(stored, stored, same_tensor) for stored, same_tensor in weights.outside.items()]
    unread = [key for key in unread if not is_batch_norm_counter(key.file_key)]
    spare = {
        key.file_key: key.model_key
        for key in unread
        if key.same_tensor is None or weights.canonical(key.same_tensor) not in used_tensors
    }
    return len(unread) - len(spare), spare


def matches_pattern(pattern: str, *names: str) -> bool:
    """Return whether any of the names equals the pattern, or matches it as a shell pattern such as `aux.*`."""
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def _non_finite_values(weights: Weights, key: str, need: Expected) -> str:
    """Describe a tensor's NaNs and forbidden infinities, or why it cannot be read. Return "" if it is fine."""
    try:
        tensor = weights[key]
    except CheckpointError as problem:
        return str(problem)
    # A finite sum settles the usual case without a temporary of the tensor's size.
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.sum().isfinite():
        return ""
    counts = {"NaN": int(tensor.isnan().sum()), "infinite": 0 if need.may_be_infinite else int(tensor.isinf().sum())}
    found = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    return f"{found} of {counted(tensor.numel(), 'value')}" if found else ""


def _section(title: str, keys: Sequence[str], detail: Callable[[str], str]) -> list[str]:
    """Return a title and a line for each of the first keys, or no lines if there are no keys."""
    if not keys:
        return []
    lines = [f"{title} ({len(keys):,}):"]
    lines += [f"  {printable(key)}{detail(key)}" for key in keys[:_MAX_LISTED_KEYS]]
    if len(keys) > _MAX_LISTED_KEYS:
        lines.append(f"  ... and {len(keys) - _MAX_LISTED_KEYS:,} more")
    return lines


class _NearMatches:
    """Suggests which unused key was meant by a missing one.

    difflib is too slow for thousands of keys, so it sees only the ten whose trigrams differ least.
    """

    def __init__(self, keys: list[str]) -> None:
        self._trigrams = {name: _trigrams(name) for name in map(printable, keys)}

    def hint(self, key: str) -> str:
        wanted = _trigrams(key)
        closest = heapq.nsmallest(10, self._trigrams, key=lambda name: len(wanted ^ self._trigrams[name]))
        return did_you_mean(key, closest)


def _trigrams(key: str) -> set[str]:
    """Return all substrings of three letters."""
    padded = f" {key.lower()} "
    return {padded[start : start + 3] for start in range(len(key))}
