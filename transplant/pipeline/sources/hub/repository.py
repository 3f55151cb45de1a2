"""Gives access to a pretrained model's files, whether they lie on the hub or in a local folder.

A file counts as absent only if the repository is known not to hold it. A download that fails is an error, because
the
libraries would go on with their defaults, and build another model.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from transplant._support.extras import import_optional
from transplant.errors import CheckpointError, TransplantError, first_line

HUB = "hf:"
TIMM = "timm:"
CONFIG = "config.json"


def is_pretrained(path: Path) -> bool:
    """Return whether a path is `hf:NAME`, `timm:NAME`, or a folder with a config.json."""
    return os.path.isfile(path / CONFIG) or path.as_posix().startswith((HUB, TIMM))


def _hub_client() -> ModuleType:
    return import_optional("huggingface_hub", "A model by its name")


def needs_remote_code(problem: Exception) -> bool:
    """Return whether transformers raised this error because the model needs code from its own repository.

    transformers raises a plain ValueError for that, so only the message, which names the missing option, can tell.
    """
    return "trust_remote_code" in str(problem)


@dataclass(frozen=True)
class Repository:
    """The files of one pretrained model.

    Attributes:
        path: A folder, `hf:NAME` or `timm:NAME`, as the user wrote it.
        trust_remote_code: Whether Python code in the repository may be downloaded and run.
    """

    path: Path
    trust_remote_code: bool = False

    @property
    def is_local(self) -> bool:
        return os.path.isdir(self.path)

    @property
    def name(self) -> str:
        """The folder, or the name without `hf:` or `timm:`."""
        return str(self.path) if self.is_local else self.path.as_posix().partition(":")[2]

    @functools.cached_property
    def folder(self) -> Path:
        """The folder that holds every file that `file` has returned. For a name, it lies in the hub's cache."""
        if self.is_local:
            return self.path
        try:
            return Path(_hub_client().hf_hub_download(self.name, CONFIG)).parent
        except _hub_client().errors.RemoteEntryNotFoundError as problem:
            raise self._missing_file_error(CONFIG) from problem
        except _hub_client().errors.LocalEntryNotFoundError as problem:
            raise self._download_error(CONFIG, problem) from problem

    @functools.cached_property
    def listing(self) -> list[str] | None:
        """The names of all the repository's files on the hub, or None for a local folder or if they are unknown.

        The list is cached on disk, so that a later run without a network still knows which files are absent.
        """
        if self.is_local:
            return None
        commit = self.folder.name
        hub = _hub_client()
        cache_file = Path(hub.constants.HF_ASSETS_CACHE, "transplant", f"{commit}-{self.name.replace('/', '--')}.json")
        try:
            names = list(hub.list_repo_files(self.name))
        except Exception:  # The client raises its HTTP library's errors. Each file is then asked for by itself.
            names = []
        with contextlib.suppress(OSError, ValueError):
            if CONFIG in names:
                cache_file.parent.mkdir(parents=True, exist_ok=True)
                cache_file.write_text(json.dumps(names), encoding="utf-8")
            else:
                names = json.loads(cache_file.read_bytes())
        return names if CONFIG in names else None

    def file(self, name: str) -> Path | None:
        """Return a file's local path, after downloading it if need be, or None if the repository does not hold it."""
        if self.is_local:
            if os.path.lexists(self.path / name) and not (self.path / name).is_file():
                raise CheckpointError(f"{self.path / name} is a broken link or a folder. Download the model again.")
            return self.path / name if (self.path / name).is_file() else None
        if self.listing is not None and name not in self.listing:
            return None
        hub = _hub_client()
        try:
            file = Path(hub.hf_hub_download(self.name, name))
        except Exception as problem:
            if self.listing is None and self._is_known_to_lack(name, problem):
                return None
            raise self._download_error(name, problem) from problem
        if file != self.folder / name:
            raise CheckpointError(f"{self.path} was updated on the hub during the download. Run the command again.")
        return file

    def required_file(self, name: str) -> Path:
        """Return a file's local path as `file` does, but raise an error if the repository does not hold it."""
        if file := self.file(name):
            return file
        raise self._missing_file_error(name)

    def settings(self, name: str, is_required: bool = False) -> Any:
        """Return the content of a JSON file. An absent file gives an empty dict, unless it `is_required`."""
        file = self.required_file(name) if is_required else self.file(name)
        try:
            return json.loads(file.read_bytes()) if file else {}
        except ValueError as problem:
            raise CheckpointError(f"{file} is not valid JSON: {problem}") from problem

    def _is_known_to_lack(self, name: str, problem: Exception) -> bool:
        """Return whether the hub has said that the file is absent, in `problem` or in an earlier, cached answer."""
        hub = _hub_client()
        remembered = hub.try_to_load_from_cache(self.name, name, revision=self.folder.name)
        is_cached_as_absent = not isinstance(remembered, str | None)  # The cache returns a sentinel for that.
        return isinstance(problem, hub.errors.RemoteEntryNotFoundError) or is_cached_as_absent

    def _missing_file_error(self, name: str) -> CheckpointError:
        advice = "Download the whole model again." if self.is_local else "Check the model's name."
        return CheckpointError(f"{self.path} lacks {name}, which the model needs. {advice}")

    def _download_error(self, name: str, problem: Exception) -> CheckpointError:
        return CheckpointError(
            f"Cannot download {name} of {self.path}: {first_line(problem.__cause__ or problem)}\n"
            "The model may depend on that file. Try again when the hub answers, or name a folder that holds the model."
        )

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turn the many kinds of error that the libraries raise for a bad file into a CheckpointError."""
        try:
            yield
        except (TransplantError, MemoryError):
            raise
        except Exception as problem:
            if needs_remote_code(problem) and not self.trust_remote_code:
                raise CheckpointError(
                    f"{self.path} runs code from its own repository. If you trust that, pass --trust-remote-code."
                ) from problem
            # The later lines of an ImportError say what to install.
            cause = " ".join(str(problem).split()) if isinstance(problem, ImportError) else first_line(problem)
            raise CheckpointError(f"Cannot load {self.path}: {type(problem).__name__}: {cause}") from problem
