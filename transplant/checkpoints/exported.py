"""Exported programs (.pt2), loaded without torch.export.load, which unpickles and runs what the archive holds."""

import json
import logging
import zipfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import torch

from transplant._support import torch_private
from transplant.checkpoints.archive import Archive
from transplant.checkpoints.bundles import Tensors
from transplant.checkpoints.formats import CheckpointFormat, recognise
from transplant.checkpoints.messages import Refusal, explained, listed, printable
from transplant.checkpoints.pickled_tensors import as_tensor
from transplant.checkpoints.pickles import Inert, entries
from transplant.checkpoints.storage import Unreadable, flat, mapped, private_copy, strided
from transplant.checkpoints.torch_files import load_zip
from transplant.checkpoints.vetting import NeedsTrust, check_text, vet
from transplant.errors import CheckpointError, first_line

_OLD_PROGRAM = "serialized_exported_program.json"  # up to PyTorch 2.7
_PROGRAM_RECORDS = ("archive_format", _OLD_PROGRAM)
_OLD_RECORDS = {
    "weights": "serialized_state_dict.pt",
    "constants": "serialized_constants.pt",
    "sample_inputs": "serialized_example_inputs.pt",
}
_MAX_INPUT_PARTS = 100_000


def holds_program(archive: Archive) -> bool:
    return any(name in archive for name in _PROGRAM_RECORDS)


def is_exported_program(path: Path) -> bool:
    """False also for a file that cannot be read: `read` says why."""
    with suppress(CheckpointError), explained(path), zipfile.ZipFile(path) as archive:
        return any(name.rpartition("/")[2] in _PROGRAM_RECORDS for name in archive.namelist())
    return False


def read_state(archive: Archive) -> Tensors:
    return _tensors(archive, "weights")


def read_exported_program(path: Path, trust_pickle: bool = False) -> "torch.export.ExportedProgram":
    """The program, on the CPU. With `trust_pickle`, one that cannot be made safe is left to torch.export.load."""
    path = Path(path)
    with explained(path), private_copy(path) as copy:
        if recognise(copy) is not CheckpointFormat.ZIP or not holds_program(archive := Archive(mapped(copy))):
            raise Refusal("is not an exported program. Write one with torch.export.save, or give a config as well.")
        try:
            return _load_safely(archive)
        except NeedsTrust:
            if not trust_pickle:
                raise
        return _load_trusted(copy)


def _load_trusted(path: Path) -> "torch.export.ExportedProgram":
    # PyTorch logs a traceback whenever it falls back to unpickling, which is just what was asked for.
    log = logging.getLogger("torch._export.serde.serialize")
    was_disabled, log.disabled = log.disabled, True
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as problem:
        raise _unloadable(problem) from problem
    finally:
        log.disabled = was_disabled


def _load_safely(archive: Archive) -> "torch.export.ExportedProgram":
    schema, serialize = torch_private.serialization()
    record = _OLD_PROGRAM if _OLD_PROGRAM in archive else f"models/{_model_name(archive)}.json"
    program = serialize._dict_to_dataclass(schema.ExportedProgram, json.loads(archive.text(record)))
    vet(program)
    state, constants = _tensors(archive, "weights"), _tensors(archive, "constants")
    for spec in program.graph_module.signature.input_specs:
        if spec.type == "parameter":
            tensor = state[spec.parameter.parameter_name]
            trainable = program.graph_module.graph.tensor_values[spec.parameter.arg.name].requires_grad
            state[spec.parameter.parameter_name] = torch.nn.Parameter(tensor, requires_grad=trainable)
    for key in (*state, *constants):
        check_text(key)
    example = _example(_saved(archive, _pickle_record(archive, "sample_inputs")), [])
    if not isinstance(example, tuple | None):  # anything else would be taken for a pickle to load
        raise ValueError("its example inputs are not a tuple")
    try:
        return serialize.ExportedProgramDeserializer().deserialize(program, state, constants, example)
    except Exception as problem:
        raise _unloadable(problem) from problem


def _unloadable(problem: BaseException) -> Refusal:
    return Refusal(
        f"cannot be loaded by PyTorch {torch.__version__}: {printable(first_line(problem.__cause__ or problem))}. "
        "It is damaged or from another version: export it again with this one."
    )


def _model_name(archive: Archive) -> str:
    names = [name[7:-5] for name in archive.members if name.startswith("models/") and name.endswith(".json")]
    if not names:
        raise Refusal("holds no exported program, at most compiled code. Save the program with torch.export.save.")
    if len(names) > 1 and "model" not in names:
        raise Refusal(f"holds several programs: {listed(names)}. Save the one to convert with torch.export.save.")
    return "model" if "model" in names else names[0]


def _pickle_record(archive: Archive, part: str) -> str:
    return _OLD_RECORDS[part] if _OLD_PROGRAM in archive else f"data/{part}/{_model_name(archive)}.pt"


def _saved(archive: Archive, record: str) -> object:
    """A record that is itself a file from torch.save, as inert data."""
    data = archive.record(record)
    return load_zip(Archive(bytearray(data))) if len(data) else None


def _tensors(archive: Archive, part: str) -> Tensors:
    if (record := _pickle_record(archive, part)) in archive:  # up to PyTorch 2.8
        return {key: _tensor(key, value) for key, value in entries(_saved(archive, record)).items()}
    dtypes = torch_private.stored_dtypes()
    tensors = {}
    config = json.loads(archive.text(f"data/{part}/{_model_name(archive)}_{part}_config.json"))["config"]
    for key, payload in config.items():
        record, meta = f"data/{part}/{payload['path_name']}", payload["tensor_meta"]
        if payload["use_pickle"]:
            tensors[key] = _tensor(key, meta and _saved(archive, record))
            continue
        shape, strides = ([number["as_int"] for number in meta[field]] for field in ("sizes", "strides"))
        values = flat(archive.record(record), dtypes[meta["dtype"]])
        if not len(values) and 0 not in shape:
            raise Unreadable("meta", listed([key]))
        tensors[key] = strided(values, meta["storage_offset"]["as_int"], shape, strides)
    return tensors


def _tensor(key: str, value: object) -> torch.Tensor:
    tensor = as_tensor(value)
    if tensor is None:
        raise NeedsTrust("a pickled object as the constant", key)
    return tensor


def _example(node: object, visited: list[object]) -> object:
    visited.append(node)
    if len(visited) > _MAX_INPUT_PARTS:
        raise ValueError("its example inputs hold one another without end")
    if isinstance(node, str):
        check_text(node)
    if isinstance(node, str | int | float | None):
        return node
    if isinstance(node, list | tuple):
        return type(node)(_example(part, visited) for part in node)
    if isinstance(node, dict) or getattr(node, "name", "") == "collections.OrderedDict":
        kind = dict if isinstance(node, dict) else OrderedDict
        return kind((_example(key, visited), _example(value, visited)) for key, value in entries(node).items())
    tensor = as_tensor(node)
    if tensor is None:
        raise NeedsTrust("an example input of the class", node.name if isinstance(node, Inert) else type(node).__name__)
    return tensor
