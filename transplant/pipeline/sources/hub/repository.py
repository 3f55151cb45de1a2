"""Where a pretrained model's files lie: on the hub, or in a folder.

A file counts as absent only if the repository is known not to hold it. A download that fails is an error, because the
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

from transplant._support.extras import extra
from transplant.errors import CheckpointError, TransplantError, first_line

HUB, TIMM = "hf:", "timm:"
CONFIG = "config.json"


def is_pretrained(path: Path) -> bool:
    return os.path.isfile(path / CONFIG) or path.as_posix().startswith((HUB, TIMM))


def _hub() -> ModuleType:
    return extra("huggingface_hub", "A model by its name")


@dataclass(frozen=True)
class Repository:
    path: Path  # as the user wrote it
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
            return Path(_hub().hf_hub_download(self.name, CONFIG)).parent
        except _hub().errors.RemoteEntryNotFoundError as problem:
            raise self._lacking(CONFIG) from problem
        except _hub().errors.LocalEntryNotFoundError as problem:
            raise self._failed_download(CONFIG, problem) from problem

    @functools.cached_property
    def listing(self) -> list[str] | None:
        """The names of all files on the hub. It is kept for runs without a network, and is None if it is unknown."""
        if self.is_local:
            return None
        commit, hub = self.folder.name, _hub()
        kept = Path(hub.constants.HF_ASSETS_CACHE, "transplant", f"{commit}-{self.name.replace('/', '--')}.json")
        try:
            names = list(hub.list_repo_files(self.name))
        except Exception:  # The client raises its HTTP library's errors. Each file is then asked for by itself.
            names = []
        with contextlib.suppress(OSError, ValueError):
            if CONFIG in names:
                kept.parent.mkdir(parents=True, exist_ok=True)
                kept.write_text(json.dumps(names), encoding="utf-8")
            else:
                names = json.loads(kept.read_bytes())
        return names if CONFIG in names else None

    def file(self, name: str) -> Path | None:
        """The file, which is downloaded if need be. None means that the repository does not hold it."""
        if self.is_local:
            if os.path.lexists(self.path / name) and not (self.path / name).is_file():
                raise CheckpointError(f"{self.path / name} is a broken link or a folder. Download the model again.")
            return self.path / name if (self.path / name).is_file() else None
        if self.listing is not None and name not in self.listing:
            return None
        hub = _hub()
        try:
            file = Path(hub.hf_hub_download(self.name, name))
        except Exception as problem:
            if self.listing is None and self._is_known_to_lack(name, problem):
                return None
            raise self._failed_download(name, problem) from problem
        if file != self.folder / name:
            raise CheckpointError(f"{self.path} was updated on the hub during the download. Run the command again.")
        return file

    def required_file(self, name: str) -> Path:
        if file := self.file(name):
            return file
        raise self._lacking(name)

    def settings(self, name: str, is_required: bool = False) -> Any:
        """The content of a JSON file, or an empty dict where the repository holds none."""
        file = self.required_file(name) if is_required else self.file(name)
        try:
            return json.loads(file.read_bytes()) if file else {}
        except ValueError as problem:
            raise CheckpointError(f"{file} is not valid JSON: {problem}") from problem

    def _is_known_to_lack(self, name: str, problem: Exception) -> bool:
        """Whether the hub has said so, now or in an earlier run that its cache remembers."""
        hub = _hub()
        remembered = hub.try_to_load_from_cache(self.name, name, revision=self.folder.name)
        return isinstance(problem, hub.errors.RemoteEntryNotFoundError) or not isinstance(remembered, str | None)

    def _lacking(self, name: str) -> CheckpointError:
        advice = "Download the whole model again." if self.is_local else "Check the model's name."
        return CheckpointError(f"{self.path} lacks {name}, which the model needs. {advice}")

    def _failed_download(self, name: str, problem: Exception) -> CheckpointError:
        return CheckpointError(
            f"Cannot download {name} of {self.path}: {first_line(problem.__cause__ or problem)}\n"
            "The model may depend on that file. Try again when the hub answers, or name a folder that holds the model."
        )

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """The libraries raise all kinds of errors for a file that they cannot take."""
        try:
            yield
        except (TransplantError, MemoryError):
            raise
        except Exception as problem:
            if "trust_remote_code" in str(problem) and not self.trust_remote_code:
                raise CheckpointError(
                    f"{self.path} runs code from its own repository. If you trust that, pass --trust-remote-code."
                ) from problem
            cause = " ".join(str(problem).split()) if isinstance(problem, ImportError) else first_line(problem)
            raise CheckpointError(f"Cannot load {self.path}: {type(problem).__name__}: {cause}") from problem
