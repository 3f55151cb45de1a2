"""Imports the Python code that the user names: a model's class, or a plug-in with mappings.

Nothing else in a config or a checkpoint is ever run. A name is either a file, such as `nets/model.py`, or a module,
such as `torchvision.models`. PyTorch is imported only by `instantiate`.
"""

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


class UserCodeNotFound(SpecError):
    """The file, the module or the name that the user gave cannot be imported here."""


def import_user_module(name: str, folder: Path) -> ModuleType:
    """Imports a .py file, whose path is relative to `folder`, or a module by its dotted name."""
    is_file = name.endswith(".py")
    path = (folder / name).resolve()
    if is_file and not path.is_file():
        raise UserCodeNotFound(f"There is no file {folder / name}.")
    # As when a script runs, the code can import the project that it lies in, and the files beside it.
    add_to_import_path(folder.resolve())
    if is_file:
        add_to_import_path(path.parent)
    try:
        return _import_file(path) if is_file else importlib.import_module(name)
    except (Exception, SystemExit) as problem:
        raise UserCodeNotFound(f"Cannot import {name}: {type(problem).__name__}: {first_line(problem)}") from problem


def add_to_import_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_file(path: Path) -> ModuleType:
    """Imports the file at this absolute path, at most once. A file inside a package is imported with that package."""
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == str(path):
            return module
    root = path.parent
    dotted_name = [path.stem]
    while (root / "__init__.py").is_file():
        dotted_name.insert(0, root.name)
        root = root.parent
    if len(dotted_name) > 1 and dotted_name[0] not in sys.modules:  # Its relative imports need its package.
        sys.path.insert(0, str(root))
        return importlib.import_module(".".join(dotted_name))
    return _import_lone_file(path)


def _import_lone_file(path: Path) -> ModuleType:
    """Runs a file as a top-level module, under a name that no imported module has."""
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        name += "_"
    module_spec = importlib.util.spec_from_file_location(name, path)
    assert module_spec
    assert module_spec.loader
    module = importlib.util.module_from_spec(module_spec)
    sys.modules[name] = module
    try:
        module_spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def load_plugins(names: Iterable[str], folder: Path) -> None:
    """Imports each plug-in, which registers its mappings as a side effect."""
    registry.all_aliases()  # The built-in mappings are loaded first, so that a clash of names is blamed on the plug-in.
    for name in names:
        import_user_module(name, folder)


def find_model(source: Source, folder: Path) -> Callable[..., object]:
    """Imports and returns the class, the function or the model object that `source` names, as in "model.py:Net"."""
    location, _, name = source.model.rpartition(":")
    module = import_user_module(location, folder)
    try:
        return operator.attrgetter(name)(module)  # type: ignore[no-any-return]
    except AttributeError as problem:
        raise UserCodeNotFound(f"{location} has no '{name}'.{did_you_mean(name, dir(module))}") from problem


def instantiate(source: Source, folder: Path) -> "nn.Module":
    """Builds the model with a fixed seed, so that what no checkpoint replaces is the same in every command."""
    import torch

    found = find_model(source, folder)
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
