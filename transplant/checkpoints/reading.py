"""From a path to a `Checkpoint`."""

import pickle
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open

from transplant._support.patches import warnings_ignored
from transplant._support.state_dict_private import VERSIONS_ATTRIBUTE, Versions
from transplant.checkpoints import exported, torch_files
from transplant.checkpoints.archive import Archive
from transplant.checkpoints.bundles import Contents, Others, Tensors, is_extra_state
from transplant.checkpoints.folders import entry_file, read_shards
from transplant.checkpoints.formats import CheckpointFormat, recognise
from transplant.checkpoints.messages import Refusal, explained, listed, printable
from transplant.checkpoints.pickles import Inert, entries
from transplant.checkpoints.plain_values import NeedsCode, plain_value
from transplant.checkpoints.selection import renamed, select
from transplant.checkpoints.storage import mapped, private_copy
from transplant.checkpoints.weights import Weights
from transplant.errors import first_line

_LOADERS = {
    CheckpointFormat.LEGACY: torch_files.load_legacy,
    CheckpointFormat.TAR: torch_files.load_tar,
    CheckpointFormat.PICKLE: torch_files.load_pickle,
}


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Every candidate set of weights in a file, by its dotted key there ("" for a bare one)."""

    path: Path
    sets: dict[str, Tensors] = field(repr=False)
    modules: dict[str, torch.nn.Module] = field(default_factory=dict, repr=False)  # only from a trusted pickle
    others: dict[str, Others] = field(default_factory=dict, repr=False)  # by set

    @property
    def module(self) -> torch.nn.Module | None:
        """The whole pickled model, if there is just one. A loss or a transform beside it does not count."""
        models = [module for module in self.modules.values() if any(True for _ in module.parameters())]
        distinct = set(models or self.modules.values())
        return distinct.pop() if len(distinct) == 1 else None

    def select(self, wanted: Collection[str], key: str | None = None, transposed: Collection[str] = ()) -> Weights:
        """The set that best fits the model keys `wanted`, without wrapper prefixes. `key` picks a set or a prefix."""
        return select(self.path, self.sets, wanted, key, transposed)

    def as_stored(self, weights: Weights) -> Weights:
        """The tensors that `select` chose, under the file's own keys."""
        tensors = self.sets[weights.set_name]
        keys = [*weights.stored.values(), *weights.outside]
        return Weights({key: tensors[key] for key in keys}, origin=weights.origin, set_name=weights.set_name)

    def other_keys(self, weights: Weights) -> dict[str, str]:
        """For each entry beside these weights that is not a tensor: its key in the model, and its key in the file."""
        stored = self.others.get(weights.set_name, Others()).entries
        return {name: key for key, name in renamed(stored, weights.stored).items()}

    def extra_state_keys(self, weights: Weights) -> list[str]:
        """The model's keys of the extra state beside these weights. An entry that is None holds no state."""
        stored = self.others.get(weights.set_name, Others()).entries
        return [
            name for name, key in self.other_keys(weights).items() if is_extra_state(name) and stored[key] is not None
        ]

    def other_entries(self, weights: Weights, is_wanted: Callable[[str], bool] = bool) -> dict[str, object]:
        """Those entries, such as extra state, by their keys in the model."""
        stored = self.others.get(weights.set_name, Others()).entries
        keys = self.other_keys(weights)
        return {name: self._rebuilt(key, stored[key]) for name, key in keys.items() if is_wanted(name)}

    def versions(self, weights: Weights) -> Versions | None:
        """The versions that PyTorch saved of the modules, by their paths in the model. None if the file has none."""
        stored = self._rebuilt(VERSIONS_ATTRIBUTE, self.others.get(weights.set_name, Others()).versions)
        if not isinstance(stored, dict):
            return None
        by_prefix = {f"{path}.".removeprefix("."): version for path, version in stored.items()}
        return {name.removesuffix("."): by_prefix[key] for key, name in renamed(by_prefix, weights.stored).items()}

    def _rebuilt(self, key: str, node: object) -> object:
        with explained(self.path):
            try:
                return plain_value(node)
            except NeedsCode as problem:
                raise Refusal(
                    f"holds a {listed([str(problem)])} at {listed([key])}, which the model's class may read while it "
                    "loads. Rebuilding that runs code: if you trust the file, pass --trust-pickle."
                ) from problem


def read(path: Path, trust_pickle: bool = False) -> Checkpoint:
    """Reads a checkpoint of any form. No code from it runs, unless `trust_pickle` is set."""
    path = Path(path)
    with explained(path):
        file = entry_file(path)
    with explained(file):
        saved = (
            read_shards(file, _read_shard) if recognise(file) is CheckpointFormat.INDEX else _load(file, trust_pickle)
        )
        contents = Contents(saved)
        # An empty state_dict is a true account of a model without weights.
        if not contents.sets and not contents.modules and not _is_empty_state(saved):
            raise Refusal(
                "holds no named tensors. Save the weights with torch.save(model.state_dict(), path); a TorchScript "
                "model must not be frozen. If a class of your own packs them, and you trust the file, "
                "pass --trust-pickle."
            )
    modules = {name: _unwrapped(module) for name, module in contents.modules.items()}
    return Checkpoint(path, contents.sets or {"": {}}, modules, contents.others)


def read_script(path: Path, trust_pickle: bool) -> torch.nn.Module | None:
    """The module in a TorchScript file, or None for a file of another kind. Loading one can run code."""
    with explained(path):
        if not path.is_file() or recognise(path) is not CheckpointFormat.ZIP:
            return None
        with private_copy(path) as copy:
            if not torch_files.is_torchscript(archive := Archive(mapped(copy))):
                return None
            if not trust_pickle:
                raise Refusal(
                    "is a TorchScript file, and loading its code can run anything. If you trust it, pass "
                    "--trust-pickle and --input. Or give a config, and only its weights are read."
                )
            for name in archive.members:  # torch.jit.load verifies no checksum
                archive.record(name)
            try:
                with warnings_ignored():
                    return torch.jit.load(str(copy), map_location="cpu")
            except (RuntimeError, ValueError) as problem:
                raise Refusal(
                    f"cannot be loaded as TorchScript: {printable(first_line(problem))} If it uses operators of a "
                    "library such as torchvision, name a file that imports it with --plugin."
                ) from problem


def _is_empty_state(saved: object) -> bool:
    if isinstance(saved, Inert):
        return saved.name == "collections.OrderedDict" and not entries(saved)
    return isinstance(saved, dict) and not saved


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """DataParallel would insist on the GPUs that it was saved with."""
    return _unwrapped(module.module) if isinstance(module, torch.nn.DataParallel) else module


def _read_shard(path: Path) -> Tensors:
    with explained(path):
        if recognise(path) is CheckpointFormat.INDEX:
            raise Refusal("is listed as a shard, but is an index. Download the index and shards again.")
        return Contents(_load(path, trust_pickle=False)).sets.get("", {})


def _load(path: Path, trust_pickle: bool) -> object:
    kind = recognise(path)
    with private_copy(path) as copy:
        return _load_copy(copy, kind, trust_pickle)


def _load_copy(path: Path, kind: CheckpointFormat, trust_pickle: bool) -> object:
    if kind is CheckpointFormat.SAFETENSORS:
        with safe_open(path, framework="pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a mapping)
    if kind is not CheckpointFormat.ZIP:
        saved = _LOADERS[kind](mapped(path))
        return _unpickle(path, kind) if trust_pickle else saved
    archive = Archive(mapped(path))
    if exported.holds_program(archive):
        return exported.read_state(archive)
    saved = torch_files.load_zip(archive)
    if not trust_pickle or torch_files.is_torchscript(archive):
        return saved
    for name in archive.members:  # torch.load verifies no checksum
        archive.record(name)
    # Asked to map a compressed record, torch.load returns the compressed bytes as weights.
    compressed = any(member.compress_type for member in archive.members.values())
    return _unpickle(path, kind, mappable=not compressed)


def _unpickle(path: Path, kind: CheckpointFormat, mappable: bool = False) -> object:
    try:
        with path.open("rb") as file, warnings_ignored():
            if kind is CheckpointFormat.PICKLE:
                return pickle.load(file)
            by_name = mappable and path.suffix != ".safetensors"  # given a name, torch.load goes by its suffix
            return torch.load(path if by_name else file, map_location="cpu", weights_only=False, mmap=by_name)
    except (Exception, SystemExit) as problem:
        raise Refusal(
            f"cannot be unpickled: {printable(first_line(problem))}. Its classes must be importable under the names "
            "that they were saved with: set PYTHONPATH. Or leave out --trust-pickle and give a config: "
            "the weights are read without the classes."
        ) from problem
