"""Chooses a checkpoint's set of weights, and the prefixes to strip from it, by their fit with the model's keys."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from transplant.checkpoints.bundles import Tensors
from transplant.checkpoints.messages import counted, listed, printable
from transplant.checkpoints.reparametrized import whole_key
from transplant.checkpoints.storage import same_values
from transplant.checkpoints.weights import Weights
from transplant.errors import CheckpointError

# Wrappers can stand anywhere in a key. People also call their own layers `module`, but never the others.
_WRAPPERS = {"module", "_module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_ALSO_LAYER_NAMES = {"module", "_module"}
_MAX_PREFIX_DEPTH = 32


def is_counter(key: str) -> bool:
    """Batch norm's step count: no output depends on it, and old files lack it."""
    return key.rpartition(".")[2] == "num_batches_tracked"


def without_wrappers(key: str) -> str:
    *owners, last = key.split(".")
    return ".".join([*(part for part in owners if part not in _WRAPPERS), last])


def _plain(key: str) -> str:
    """The same for all spellings of a key."""
    return whole_key(without_wrappers(key))


def _prefixes(key: str) -> Iterator[str]:
    parts = key.split(".", _MAX_PREFIX_DEPTH)
    return ("".join(part + "." for part in parts[:depth]) for depth in range(len(parts)))


@dataclass(frozen=True)
class _Choice:
    set_name: str
    prefix: str
    tensors: Tensors
    fit: int

    @property
    def key(self) -> str:
        """What to pass as `key` to get this choice."""
        return f"{self.set_name}.{self.prefix}".strip(".")


class _Model:
    """What the wanted keys tell about the model's names."""

    def __init__(self, wanted: Collection[str]) -> None:
        self.keys = set(map(whole_key, wanted))
        self.plain_keys = {_plain(key) for key in wanted if not is_counter(key)}
        self.owners = {key[: end + 1] for key in wanted for end, letter in enumerate(key) if letter == "."}

    def choices(self, set_name: str, tensors: Tensors, fallback: str) -> list[_Choice]:
        """The prefixes under which most wanted keys are found in one set."""
        found: dict[str, set[str]] = defaultdict(set)
        exact: Counter[str] = Counter()
        for key in tensors:
            for prefix in _prefixes(key):
                if (rest := _plain(key[len(prefix) :])) in self.plain_keys:
                    found[prefix].add(rest)
                    exact[prefix] += whole_key(key[len(prefix) :]) in self.keys
        fit = max(map(len, found.values()), default=0)
        # `net.` and `net.module.` are one choice, in the form that leaves the keys as the model spells them.
        forms: dict[str, list[str]] = defaultdict(list)
        for prefix in found:
            if len(found[prefix]) == fit:
                forms[_plain(prefix)].append(prefix)
        best = [max(prefixes, key=exact.__getitem__) for prefixes in forms.values()] or [fallback]
        # Keys that fit as they stand are the model's own. Whatever else the set holds is then reported as unused.
        return [_Choice(set_name, prefix, tensors, fit) for prefix in ([""] if "" in best else best)]

    def names(self, choice: _Choice) -> dict[str, str]:
        """The file's key for each model key."""
        rests = {key: key[len(choice.prefix) :] for key in choice.tensors if key.startswith(choice.prefix)}
        # A `module` is a wrapper if a wanted key lies behind it, or, with nothing to go by, if all keys do.
        proven = {
            place
            for rest in rests.values()
            if _plain(rest) in self.plain_keys
            for place in _prefixes(rest)
            if place[:-1].rpartition(".")[2] in _ALSO_LAYER_NAMES
        }
        if not self.plain_keys:
            shared = shared_prefix(rests.values())
            proven = {place for place in _prefixes(shared) if not _plain(place)}
        names: dict[str, str] = {}
        taken = set(rests.values())
        for key, rest in rests.items():
            name = self._unwrapped(rest, proven)
            names[rest if name in taken else name] = key  # on a clash it keeps its wrapper, and shows as unused
            taken.add(name)
        return names

    def _unwrapped(self, key: str, proven: Collection[str]) -> str:
        *owners, last = key.split(".", _MAX_PREFIX_DEPTH)
        name = place = ""
        for part in owners:
            place += part + "."
            is_wrapper = place in proven if part in _ALSO_LAYER_NAMES else part in _WRAPPERS
            if not is_wrapper or f"{name}{part}." in self.owners:
                name += part + "."
        return name + last


def renamed(stored: Iterable[str], names: Mapping[str, str]) -> dict[str, str]:
    """The model's key for each of `stored` that belongs to the model, though it is not a tensor's.

    `names` holds the file's key for each of the model's tensors. It shows where the file keeps each module.
    """
    modules = {"": ""} if all(without_wrappers(key) == without_wrappers(name) for name, key in names.items()) else {}
    for name, key in names.items():
        for own in _prefixes(name):
            if key.endswith(rest := name[len(own) :]):
                modules.setdefault(key.removesuffix(rest), own)
    found = {}
    for key in stored:
        if owners := [prefix for prefix in _prefixes(key) if prefix in modules]:
            found[key] = modules[owners[-1]] + key[len(owners[-1]) :]
    return found


def shared_prefix(keys: Iterable[str]) -> str:
    ordered = sorted(keys) or [""]
    return max((prefix for prefix in _prefixes(ordered[0]) if ordered[-1].startswith(prefix)), key=len)


def select(
    path: Path, sets: dict[str, Tensors], wanted: Collection[str], key: str | None, transposed: Collection[str]
) -> Weights:
    model = _Model(wanted)
    choices = [choice for scope in _scopes(path, sets, key) for choice in model.choices(*scope)]
    # Where nothing fits, the largest set gives the most telling list of missing and unused keys.
    scores = [(choice.fit, 0 if choice.fit else len(choice.tensors)) for choice in choices]
    top = max(scores)
    best = [choice for choice, score in zip(choices, scores, strict=True) if score == top]
    chosen = min(best, key=lambda choice: len(choice.tensors))
    names = model.names(chosen)
    if chosen.fit or not model.plain_keys:
        _refuse_rivals(path, model, chosen, names, best)
    inside = set(names.values())
    return Weights(
        {name: chosen.tensors[stored] for name, stored in names.items()},
        transposed,
        origin=str(path),
        set_name=chosen.set_name,
        file_keys=names,
        outside={stored: tensor for stored, tensor in chosen.tensors.items() if stored not in inside},
        notes=list(_notes(sets, chosen, names)),
    )


def _scopes(path: Path, sets: dict[str, Tensors], key: str | None) -> list[tuple[str, Tensors, str]]:
    """The parts of the file that `key` leaves in the running, each with the prefix that it names there."""
    if key is None:
        return [(name, tensors, "") for name, tensors in sets.items()]
    for name in (key, key.removesuffix(".")):
        if name in sets:
            return [(name, sets[name], "")]
    scopes = []
    for name, tensors in sets.items():
        start = key.removesuffix(".") + "."
        # `key` may name a part of the bundle that holds this set, or a prefix with or without the set's name.
        for prefix in [""] if name.startswith(start) else [start.removeprefix(name + "."), start]:
            kept = {stored: tensor for stored, tensor in tensors.items() if _is_under(stored, prefix)}
            if kept:
                scopes.append((name, kept, prefix if all(stored.startswith(prefix) for stored in kept) else ""))
                break
    if not scopes:
        heads = dict.fromkeys(stored.partition(".")[0] for tensors in sets.values() for stored in tensors)
        named = [name for name in sets if name]
        raise CheckpointError(
            f"{path} has no set or prefix {listed([key])}. "
            + f"Its sets are {listed(named)}. " * bool(named)
            + f"Its keys begin with {listed(heads)}. " * bool(heads)
            + "Pass one of those as --key; `transplant inspect` shows them all."
        )
    return scopes


def _is_under(key: str, prefix: str) -> bool:
    return key.startswith(prefix) or _plain(key).startswith(prefix)


def _refuse_rivals(path: Path, model: _Model, chosen: _Choice, names: dict[str, str], best: list[_Choice]) -> None:
    def tensors(choice: _Choice, stored_keys: dict[str, str]) -> Tensors:
        return {name: choice.tensors[stored] for name, stored in stored_keys.items() if not is_counter(name)}

    def differs(choice: _Choice) -> bool:
        theirs = tensors(choice, model.names(choice))
        return ours.keys() != theirs.keys() or not all(
            ours[name] is theirs[name] or same_values(ours[name], theirs[name]) for name in ours
        )

    ours = tensors(chosen, names)
    if not any(choice is not chosen and differs(choice) for choice in best):
        return
    keys = [choice.key for choice in best]
    options = " or ".join(f"--key {shlex.quote(printable(key))}" for key in keys[:6])
    doubt = (
        f" Each has only {chosen.fit} of the model's {len(model.plain_keys)} keys, so the file may be another model's."
    )
    raise CheckpointError(
        f"{path} holds different sets of weights that fit the model equally: {listed(keys)}. Choose with {options}."
        + doubt * (chosen.fit < len(model.plain_keys))
    )


def _notes(sets: dict[str, Tensors], chosen: _Choice, names: dict[str, str]) -> Iterator[str]:
    others = [name or "(top level)" for name in sets if name != chosen.set_name]
    if chosen.set_name or others:
        where = f"under {listed([chosen.set_name])}" if chosen.set_name else "at the top level"
        yield f"Used the weights {where}{f', not those under {listed(others)}' * bool(others)}."
    stripped = shared_prefix(names.values()).removesuffix(shared_prefix(names))
    if not stripped or not all(stored == stripped + name for name, stored in names.items()):
        stripped = chosen.prefix
    if stripped:
        yield f"Stripped the prefix {listed([stripped])}."
    if unwrapped := [stored for name, stored in names.items() if stored != stripped + name]:
        yield f"Removed wrappers from {counted(len(unwrapped), 'key')}, such as {listed(unwrapped[:1])}."
