"""A conversion from files."""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transplant._support.stamps import CHECKPOINT_SUFFIXES, is_shard
from transplant.errors import CheckpointError, TransplantError
from transplant.pipeline.attempts import Attempts, built_methods
from transplant.pipeline.sources import user_code
from transplant.pipeline.sources.hub.repository import Repository, is_pretrained
from transplant.registry.layout import Layout
from transplant.spec.digest import architecture_digest
from transplant.spec.expand import expand
from transplant.spec.inputs import with_sizes
from transplant.spec.model import Cut
from transplant.spec.parse import read_spec

if TYPE_CHECKING:
    from transplant.parity.plan import Plan, ValidationInputs
    from transplant.pipeline.result import Bundle
    from transplant.pipeline.sources.hub.loading import Pretrained

_PRETRAINED = "hf:NAME, timm:NAME or a downloaded model's folder, without a config"


@dataclass
class Job:
    """A conversion from files."""

    checkpoint: Path
    config: Path | None
    key: str | None = None
    trust_pickle: bool = False
    inputs: list[Path] = field(default_factory=list)
    references: list[Path] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    seed: int = 0
    described_inputs: list[dict[str, Any]] = field(default_factory=list)  # for a whole pickled model
    cut: Cut = field(default_factory=Cut)
    trust_remote_code: bool = False
    plugins: list[str] = field(default_factory=list)
    tolerance: float | None = None
    text_only: bool = False

    def __post_init__(self) -> None:
        self._versions = _checkpoint_versions(self.checkpoint)
        self._code = [Path(name) for name in self.plugins if name.endswith(".py")]
        user_code.load_plugins(self.plugins, Path())

    def check_unchanged(self) -> None:
        """The weights were read at the start. After a change they may be old ones, or those of two epochs."""
        now = _checkpoint_versions(self.checkpoint)
        if changed := [path for path, version in self._versions.items() if now.get(path) != version]:
            raise CheckpointError(
                f"{changed[0]} changed during the conversion, as when training saves it again. Convert a copy of it."
            )

    @property
    def is_pretrained(self) -> bool:
        return self.config is None and is_pretrained(self.checkpoint)

    @property
    def files(self) -> list[Path]:
        own = [*self._versions, *self._code, *[self.checkpoint / "config.json"] * self.is_pretrained]
        return [self.checkpoint, *own, *([self.config] if self.config else []), *self.inputs, *self.references]

    def attempts(self) -> Iterable[Callable[[], "Plan"]]:
        """Reads and checks the config at once; the slow work waits until an attempt is called."""
        if self.is_pretrained:
            return map(self._with_files, self._of_pretrained())
        if self.trust_remote_code or self.text_only:
            flag = "--text-only" if self.text_only else "--trust-remote-code"
            raise TransplantError(f"{flag} is for {_PRETRAINED}. Drop it.")
        if self.config is None:
            return [self._with_files(attempt) for attempt in self._without_config()]
        if self.described_inputs:
            raise TransplantError("--input describes the inputs of a model without a config. This config has its own.")
        shipped = shipped_config(self.config.name)
        by_name = len(self.config.parts) == 1 and not self.config.is_file() and shipped.is_file()
        spec = read_spec(shipped if by_name else self.config)
        named = [*spec.plugins, *(source.location for source in (spec.source, spec.captured_from) if source)]
        self._code += [spec.folder / name for name in named if name.endswith(".py")]
        user_code.load_plugins(spec.plugins, spec.folder)
        sized = replace(spec, inputs=with_sizes(spec.inputs, self.sizes))
        graph = expand(sized) if spec.layers or not spec.source else None
        is_as_captured = spec.captured_from is not None and spec.captured_from.digest == architecture_digest(spec)

        def plan() -> "Plan":
            from transplant.pipeline.sources.config import Config, plan_config

            config = Config(sized, graph, is_as_captured)
            return plan_config(self.checkpoint, config, self.key, self.trust_pickle, self._evidence(), self.cut)

        return [self._with_files(plan)]

    def generator(self) -> "Bundle":
        """The steps of generation, built and not yet checked. They take what transformers' processors give."""
        if not self.is_pretrained:
            raise TransplantError(f"--generate is for {_PRETRAINED}.")
        if self.inputs or self.references or self.sizes or self.described_inputs or self.cut != Cut():
            raise TransplantError("--generate sets the inputs and outputs: drop the options that name or size them.")
        source = self._pretrained(generates=True)
        from transplant.pipeline.result import Bundle
        from transplant.pipeline.sources.hub import generation

        methods, metadata = generation.methods(source, self._evidence()), generation.metadata(source)
        attempts = {name: map(self._with_files, own) for name, own in methods.items()}
        return Bundle(built_methods(attempts, Layout.TORCH), metadata, self.check_unchanged)

    def _pretrained(self, generates: bool = False) -> "Pretrained":
        if self.key is not None or self.trust_pickle:
            raise TransplantError(f"--key and --trust-pickle do not apply to {_PRETRAINED}. Drop them.")
        from transplant.pipeline.sources.hub.loading import load
        from transplant.pipeline.sources.hub.modalities import leave_out_media

        source = load(Repository(self.checkpoint, self.trust_remote_code), generates)
        if self.text_only:
            leave_out_media(source)
        return source

    def _of_pretrained(self) -> Attempts:
        if self.text_only and self.described_inputs:
            raise TransplantError("--input already says which inputs the model gets. Drop --text-only.")
        source = self._pretrained()
        from transplant.pipeline.sources.checkpoint import plan_model
        from transplant.pipeline.sources.hub import example

        if not self.described_inputs:
            return example.attempts(source, self.sizes, self._evidence(), self.cut)
        model = example.prepare(source).model
        return example.accounted(
            source, [lambda: plan_model(model, self.described_inputs, self.sizes, self._evidence(), self.cut)]
        )

    def _without_config(self) -> Iterable[Callable[[], "Plan"]]:
        from transplant import checkpoints
        from transplant.pipeline.sources import checkpoint as from_files

        if checkpoints.is_exported_program(self.checkpoint):
            if self.sizes or self.described_inputs or self.key is not None:
                raise TransplantError(
                    "An exported program has its own inputs and weights: drop --size, --input and --key."
                )
            return from_files.exported_attempts(self.checkpoint, self.trust_pickle, self._evidence(), self.cut)
        model = from_files.pickled_model(self.checkpoint, self.key, self.trust_pickle)
        if not self.described_inputs:
            raise TransplantError(
                f"{self.checkpoint} is a whole model. Give its inputs, as in --input batch,3,224,224."
            )
        return [lambda: from_files.plan_model(model, self.described_inputs, self.sizes, self._evidence(), self.cut)]

    def _evidence(self) -> "ValidationInputs":
        from transplant.parity.plan import ValidationInputs

        return ValidationInputs(self.inputs, self.references, self.seed, self.tolerance)

    def _with_files(self, attempt: Callable[[], "Plan"]) -> Callable[[], "Plan"]:
        return lambda: replace(attempt(), files=self.files)


def _checkpoint_versions(path: Path) -> dict[Path, tuple[int, int]]:
    """The size and time of each file that holds weights. Shards lie in the folder, or beside their index."""
    has_shards = os.path.isdir(path) or path.suffix == ".json" or is_shard(path)
    folder = path if os.path.isdir(path) else path.parent
    versions = {}
    for file in [file for file in folder.glob("*") if file.suffix in CHECKPOINT_SUFFIXES] if has_shards else [path]:
        with contextlib.suppress(OSError, ValueError):  # reading it says what is wrong
            versions[file] = file.stat().st_size, file.stat().st_mtime_ns
    return versions


def shipped_config(name: str) -> Path:
    """Looked up late: the serving distribution has none."""
    return Path(str(resources.files("transplant.configs")), f"{name.removesuffix('.yaml')}.yaml")
