"""Imports what the user names: a `source` model or a plug-in. Nothing else in a spec or a checkpoint is ever run."""

import copy
import importlib
import importlib.util
import operator
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from transplant import registry
from transplant.errors import SpecError, TransplantError, did_you_mean, first_line
from transplant.spec.model import Source

if TYPE_CHECKING:
    from torch import nn

_CONSTRUCTOR_SEED = 0


class NotFound(SpecError):
    """The file, the module or the name that the user gave cannot be imported here."""


def import_named(name: str, folder: Path) -> ModuleType:
    """A file, relative to `folder`, or a module's dotted name."""
    is_file = name.endswith(".py")
    path = (folder / name).resolve()
    if is_file and not path.is_file():
        raise NotFound(f"There is no file {folder / name}.")
    # As when a script runs: the file's neighbours, and the project that it lies in, can be imported.
    for entry in (folder.resolve(), *([path.parent] if is_file else [])):
        add_to_import_path(entry)
    try:
        return _import_file(path) if is_file else importlib.import_module(name)
    except (Exception, SystemExit) as problem:
        raise NotFound(f"Cannot import {name}: {type(problem).__name__}: {first_line(problem)}") from problem


def add_to_import_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_file(path: Path) -> ModuleType:
    for module in list(sys.modules.values()):
        if vars(module).get("__file__") == str(path) if isinstance(module, ModuleType) else False:
            return module
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    if len(parts) > 1 and parts[0] not in sys.modules:  # its relative imports need its package
        sys.path.insert(0, str(root))
        return importlib.import_module(".".join(parts))
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        name += "_"
    found = importlib.util.spec_from_file_location(name, path)
    assert found
    assert found.loader
    sys.modules[name] = module = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def load_plugins(names: Iterable[str], folder: Path) -> None:
    registry.forms()  # first, so that a clash is blamed on the plug-in
    for name in names:
        import_named(name, folder)


def find(source: Source, folder: Path) -> Callable[..., object]:
    """The class, the function or the model that `source` names."""
    location, _, name = source.model.rpartition(":")
    module = import_named(location, folder)
    try:
        return operator.attrgetter(name)(module)  # type: ignore[no-any-return]
    except AttributeError as problem:
        raise NotFound(f"{location} has no '{name}'.{did_you_mean(name, dir(module))}") from problem


def instantiate(source: Source, folder: Path) -> "nn.Module":
    """Builds the model with a fixed seed, so that what no checkpoint replaces is the same in every command."""
    import torch

    found = find(source, folder)
    if isinstance(found, torch.nn.Module) and not source.args:
        return found
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(_CONSTRUCTOR_SEED)
            model = found(**copy.deepcopy(source.args))
    except Exception as problem:
        raise SpecError(
            f"{source.model} cannot be built with the arguments {source.args}: {first_line(problem)}"
        ) from problem
    if not isinstance(model, torch.nn.Module):
        raise TransplantError(f"{source.model} gives a {type(model).__name__}, not a torch.nn.Module.")
    return model
