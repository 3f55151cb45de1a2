"""Where outputs may go, and writing them whole or not at all."""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from transplant._support.signals import unwinding_before_exit
from transplant.errors import TransplantError, first_line

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def text_of(content: bytes, errors: str = "strict") -> str:
    """UTF-8, -16 or -32, with or without a byte order mark."""
    return content.decode(json.detect_encoding(content), errors)


def seen_from(folder: Path, file: str) -> str:
    """A path for a config, which any system can read. Between two drives of Windows there is no relative one."""
    is_near = Path(file).absolute().drive == folder.absolute().drive
    return Path(os.path.relpath(file, folder) if is_near else os.path.abspath(file)).as_posix()


def check_destinations(outputs: Sequence[Path], inputs: Sequence[Path], folder_ok: Callable[[Path], bool]) -> None:
    """Refuses outputs that cannot be written or would destroy something. `folder_ok` says which are folders."""
    earlier: dict[Path, Path] = {}
    for output in outputs:
        try:
            place = _real(output)
            for other_place, other in earlier.items():
                if place == other_place:
                    raise TransplantError(f"{output} is given twice as an output. Name each output once.")
                if place.is_relative_to(other_place) or other_place.is_relative_to(place):
                    raise TransplantError(f"Of {output} and {other}, one lies inside the other. Put them side by side.")
            earlier[place] = output
            _check_spares(output, inputs)
            _check_parent(output)
            _check_replaceable(output, folder_ok(output))
        except (OSError, ValueError) as problem:
            raise TransplantError(f"Cannot write {output}: {_reason(problem)}. Choose another path.") from problem


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _reason(problem: Exception) -> str:
    return getattr(problem, "strerror", None) or first_line(problem)


def _check_spares(output: Path, inputs: Sequence[Path]) -> None:
    for source in inputs:
        if _real(output) == _real(source) or (output.exists() and source.exists() and output.samefile(source)):
            raise TransplantError(f"The output {output} is the input {source}. Choose another output path.")
        if any(place.is_relative_to(_real(output)) for place in (_real(source), _real(source.parent))):
            raise TransplantError(f"The output {output} holds the input {source}. Choose another output path.")


def _check_parent(output: Path) -> None:
    if output.name in ("", ".."):
        raise TransplantError(f"The output {output} has no name. Name a file or a new folder, such as model.keras.")
    for folder in (output.parent, _real(output).parent):
        if not folder.is_dir():
            raise TransplantError(f"Cannot write {output}: there is no folder {folder}. Create it first.")
    # Only a real attempt sees access lists, read-only mounts and names that are too long.
    with tempfile.TemporaryDirectory(prefix=".transplant-", dir=output.parent) as trial:
        Path(trial, output.name).touch()


def _check_replaceable(output: Path, by_folder: bool) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        if by_folder:
            raise TransplantError(f"{output} is a file, but this output is a folder. Remove it or choose another path.")
        if not output.is_file():
            raise TransplantError(f"{output} is a device or a pipe, not a file. Choose another output path.")
    elif not by_folder:
        raise TransplantError(f"{output} is a folder, but this output is a file. Remove it or choose another path.")
    elif any(output.iterdir()) and not any((output / name).is_file() for name in _SAVED_MODEL_FILES):
        raise TransplantError(
            f"{output} is a folder that is not a SavedModel, so it is not replaced. "
            f"Name a new folder, or a file such as {output / 'model.keras'}."
        )


_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_SAVED_MODEL_PARTS = (*_SAVED_MODEL_FILES, "fingerprint.pb", "keras_metadata.pb", "variables.index", "variables.data-*")


@dataclass(frozen=True)
class _Move:
    new: Path | None  # None where the old one only goes
    final: Path
    backup: Path


class _Stage:
    """Keeps one hidden folder beside the outputs of each parent: `new/` for them, `old/` for what they replace."""

    def __init__(self) -> None:
        self.folders: dict[Path, Path] = {}
        self.outputs: dict[Path, Path] = {}  # temporary -> final
        self.current: Path | None = None

    def add(self, final: Path) -> Path:
        self.current = final
        parent = _real(final.parent)
        if parent not in self.folders:
            self.folders[parent] = _hidden_folder(parent)
        temporary = self.folders[parent] / "new" / final.name
        self.outputs[temporary] = final
        return temporary

    def publish(self) -> None:
        moves = []
        for temporary, final in self.outputs.items():
            self.current = final
            _check_replaceable(final, temporary.is_dir())
            _flush(temporary)
            moves += [(final, move) for move in self._moves(temporary, final)]
        try:
            for self.current, move in moves:
                if os.path.lexists(move.final):
                    _set_aside(move)
                if move.new:
                    os.replace(move.new, move.final)
        except BaseException:
            self._roll_back([move for _, move in moves])
            raise

    def _moves(self, new: Path | None, final: Path) -> Iterator[_Move]:
        """A link is written through. A folder that is there gets new parts, and keeps all that is not the model's."""
        final = _real(final) if new else final
        if new and new.is_dir() and final.is_dir():
            owned = {path.name for pattern in _SAVED_MODEL_PARTS for path in final.glob(pattern)}
            parts = {path.name: path for path in new.iterdir()}
            for name in sorted(owned | set(parts)):
                yield from self._moves(parts.get(name), final / name)
            return
        self.folders[final] = folder = _hidden_folder(final.parent)  # a link may lead to another file system
        yield _Move(new and Path(shutil.move(new, folder / "new" / final.name)), final, folder / "old" / final.name)

    def _roll_back(self, moves: list[_Move]) -> None:
        """Goes by what is on the disk, since Ctrl-C may fall between any two steps."""
        stranded = []
        for move in moves:
            try:
                if move.new and not os.path.lexists(move.new):
                    os.replace(move.final, move.new)
                if os.path.lexists(move.backup):
                    os.replace(move.backup, move.final)
            except OSError:
                stranded.append(f"{move.final} could not be put back; any earlier version is in {move.backup.parent}.")
                self.folders.pop(move.final, None)
        if stranded:
            raise TransplantError(" ".join(stranded))

    def clean(self) -> None:
        for folder in self.folders.values():
            shutil.rmtree(folder, ignore_errors=True)

    def blame(self, problem: OSError) -> Path | None:
        named = Path(problem.filename) if isinstance(problem.filename, str | Path) else Path()
        return next((final for path, final in self.outputs.items() if named.is_relative_to(path)), self.current)


def _hidden_folder(parent: Path) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=".transplant-", dir=parent))
    for part in ("new", "old"):
        (folder / part).mkdir()
    return folder


def _set_aside(move: _Move) -> None:
    if move.new:
        with suppress(OSError, NotImplementedError):  # a file stays in place until its successor is there
            return os.link(move.final, move.backup)
    return os.replace(move.final, move.backup)


def _flush(written: Path) -> None:
    """Some file systems report a full disk only now."""
    for path in written.rglob("*") if written.is_dir() else [written]:
        if not path.is_dir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


@contextmanager
def staging() -> Iterator[Callable[[Path], Path]]:
    """Yields `stage`: write to `stage(path)`, and all staged paths appear together on success, or none does."""
    stage = _Stage()
    with unwinding_before_exit():
        try:
            yield stage.add
            stage.publish()
        except OSError as problem:
            raise TransplantError(
                f"Cannot write {stage.blame(problem) or 'the output'}: {_reason(problem)}. Earlier files are "
                "unchanged. Check the free space and the permissions there, or choose another path."
            ) from problem
        finally:
            stage.clean()


@contextmanager
def temporary_folder(purpose: str) -> Iterator[Path]:
    """A folder in the system's temporary folder. `purpose` says what goes there, for the error if it does not fit."""

    def unusable(problem: OSError) -> TransplantError:
        return TransplantError(
            f"The temporary folder {tempfile.tempdir or 'of this system'} cannot hold {purpose}: {_reason(problem)}. "
            "Free some space there, or set TMPDIR to another folder."
        )

    try:
        folder = tempfile.TemporaryDirectory(prefix="transplant-", ignore_cleanup_errors=True)
    except OSError as problem:
        raise unusable(problem) from problem
    try:
        with folder:
            yield Path(folder.name)
    except OSError as problem:
        if problem.errno in _NO_ROOM:
            raise unusable(problem) from problem
        raise
