"""The table of formats, and what is common to writing and loading all of them."""

import importlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import cast

from transplant._support.quiet import quiet
from transplant._support.stages import stage
from transplant._support.types import Model
from transplant.errors import TransplantError
from transplant.export.formats.requests import OFFSET_LIMIT, check_options
from transplant.export.options import DEVICES, SERVING, Names, Options, Signature
from transplant.export.runner import RunFunction, Runner, cause, fits, names_of

FLAGS = {
    "target": "--target",
    "io_dtype": "--io-dtype",
    "keep_float": "--keep-float",
    "min_runtime": "--min-runtime",
    "labels": "--labels",
    "allow_flex": "--allow-flex",
    "static_shapes": "--static",
    "quantize": "--quantize",
    "int32": "--int32",
    "state": "--stateful",
}
# HDF5 and TensorFlow do not raise OSError for these.
_DISK_TROUBLE = "No space left|quota exceeded|File too large|Permission denied|Read-only file system|Input/output error"


class Naming(Enum):
    """The pattern of the names that a format can hold, beyond those that Keras can."""

    KERAS = ""
    NODES = r"(?!layers/)[A-Za-z0-9.][A-Za-z0-9_.\-]*(/[A-Za-z0-9_.\-]+)*"
    SIGNATURE = r"[^\0\ud800-\udfff]+"  # in which an output may be named like an input


@dataclass(frozen=True)
class Format:
    """`module` is imported late, for `write(path, *signatures)` and `load(path, names, key)`."""

    name: str
    suffix: str
    module: str
    options: tuple[str, ...] = ()
    size_limit: int | None = None
    naming: Naming = Naming.KERAS

    @property
    def is_keras(self) -> bool:
        return self.naming is Naming.KERAS

    @property
    def is_folder(self) -> bool:
        return not self.suffix

    def names(self, model: Model, wanted: Names | None) -> Names:
        """Those of a file's inputs and outputs: the wanted ones where the format can hold them, else the model's."""
        own = names_of(model)
        if not wanted or not (pattern := self.naming.value):
            return own
        taken = [] if self.naming is Naming.SIGNATURE else wanted.inputs

        def chosen(names: list[str], fallbacks: list[str], taken: list[str]) -> list[str]:
            pairs = zip(names, fallbacks, strict=True)
            return [name if re.fullmatch(pattern, name) and name not in taken else other for name, other in pairs]

        return Names(chosen(wanted.inputs, own.inputs, []), chosen(wanted.outputs, own.outputs, taken))


FORMATS = (
    Format("Keras", ".keras", "transplant.export.formats.keras_file"),
    Format("HDF5", ".h5", "transplant.export.formats.keras_file"),
    Format("Python source", ".py", "transplant.export.python.file"),
    Format("TFLite", ".tflite", "transplant.export.formats.tflite", tuple(FLAGS), naming=Naming.SIGNATURE),
    Format("C array", ".cc", "transplant.export.formats.c_array", tuple(FLAGS), naming=Naming.SIGNATURE),
    Format(
        "frozen graph",
        ".pb",
        "transplant.export.formats.frozen_graph",
        ("static_shapes", "int32"),
        OFFSET_LIMIT,
        naming=Naming.NODES,
    ),
    Format(
        "SavedModel",
        "",
        "transplant.export.formats.saved_model",
        ("static_shapes", "int32", "state", "target"),
        naming=Naming.SIGNATURE,
    ),
)


def format_of(path: str | os.PathLike[str]) -> Format:
    suffix = Path(path).suffix
    for known in FORMATS:
        if known.suffix == suffix:
            return known
    raise TransplantError(f"Cannot tell a format from the suffix '{suffix}' of '{path}'. Use {_listed(FORMATS)}.")


def check_request(path: str | os.PathLike[str], options: Options, weight_bytes: int) -> None:
    """Refuses, before any slow work, what the format cannot honour. `weight_bytes` counts the weights as float32."""
    wanted = format_of(path)
    for option, flag in FLAGS.items():
        is_given = getattr(options, option) not in (None, False) and (option != "keep_float" or options.keep_float)
        if is_given and option not in wanted.options:
            able = [known for known in FORMATS if option in known.options]
            raise TransplantError(f"{flag} does not apply to '{Path(path).name}'. Drop it, or use {_listed(able)}.")
    if options.target in DEVICES and wanted.is_folder:
        raise TransplantError(f"--target {options.target} does not apply to '{Path(path).name}'. Use .tflite or .cc.")
    check_options(options, weight_bytes)
    if wanted.size_limit is not None and weight_bytes > wanted.size_limit:
        unlimited = [known for known in FORMATS if known.size_limit is None]
        raise TransplantError(
            f"A {wanted.suffix} file holds at most {wanted.size_limit / 2**30:.0f} GB, and the weights take "
            f"{weight_bytes / 2**30:.2f} GB. Use {_listed(unlimited)}."
        )


def write(model: Model, path: str | os.PathLike[str], options: Options = Options()) -> list[str]:  # noqa: B008 (frozen)
    """Writes the model at exactly this path, and returns lines for the report."""
    return write_signatures({SERVING: (model, options)}, path)[SERVING]


def write_signatures(parts: Mapping[str, tuple[Model, Options]], path: str | os.PathLike[str]) -> dict[str, list[str]]:
    kind, signatures = format_of(path), []
    for key, (model, options) in parts.items():
        check_request(path, options, weight_bytes=0)
        declared = [tuple(x.shape) for x in model.inputs]
        if options.static_shapes is not None and not fits(options.static_shapes, declared):
            raise TransplantError(f"The static shapes {list(options.static_shapes)} do not fit the inputs, {declared}.")
        signatures.append(Signature(key, model, options, kind.names(model, options.names)))
    with stage(f"writing '{Path(path).name}'"), quiet():
        try:
            lines = importlib.import_module(kind.module).write(Path(path), *signatures)
        except Exception as problem:
            if isinstance(problem, OSError) or re.search(_DISK_TROUBLE, str(problem)):
                raise TransplantError(f"Cannot write '{Path(path).name}': {cause(problem)}") from problem
            raise
    return {
        key: [*own, *renamings(options.names or names, names)]
        for (key, _, options, names), own in zip(signatures, lines, strict=True)
    }


def check_signatures(path: str | os.PathLike[str]) -> None:
    if format_of(path).naming is not Naming.SIGNATURE or format_of(path).suffix == ".cc":
        able = [known for known in FORMATS if known.naming is Naming.SIGNATURE and known.suffix != ".cc"]
        raise TransplantError(
            f"'{Path(path).name}' cannot hold several signatures. Use {_listed(able)}, or save each method on its own."
        )


def blame(model: Model, path: Path, options: Options, is_right: Callable[[RunFunction], bool]) -> str:
    """Which step of writing that format makes the model wrong."""
    from transplant.export import pipelines

    with quiet():
        return pipelines.blame(
            model, options, importlib.import_module(format_of(path).module).pipeline(options), is_right
        )


def renamings(wanted: Names, given: Names) -> list[str]:
    return [
        f"The {role} '{name}' is named '{other}' here, where its own name is not allowed or is taken."
        for role, names, others in zip(("input", "output"), wanted, given, strict=True)
        for name, other in zip(names, others, strict=True)
        if name != other
    ]


def load(
    path: str | os.PathLike[str], input_names: Sequence[str], output_names: Sequence[str], key: str = SERVING
) -> Runner:
    """Loads a file with its own runtime. The names give the order of the runner's inputs and outputs."""
    module = format_of(path).module
    if not Path(path).exists():
        raise TransplantError(f"Cannot load '{path}': it does not exist.")
    try:
        with quiet():
            return cast(
                Runner,
                importlib.import_module(module).load(Path(path), Names(list(input_names), list(output_names)), key),
            )
    except TransplantError:
        raise
    except Exception as problem:
        raise TransplantError(f"Cannot load '{Path(path).name}': {cause(problem)}") from problem


def _listed(formats: Sequence[Format]) -> str:
    *others, last = (known.suffix or f"no suffix (a {known.name} folder)" for known in formats)
    return f"{', '.join(others)} or {last}" if others else last
