"""A conversion from files: decides which kind of source the files are, and returns the attempts to plan it.

`convert_checkpoint`, `convert_pretrained` and the command line all make a `Job`. It refuses options that do not suit
the source, and faults in a config, before PyTorch is imported. That is why the modules in `sources/` are imported late.

| The user gives | The plan is made by |
|---|---|
| a checkpoint and a config | `sources/config.py` |
| a checkpoint and a class, such as net.py:Net | `sources/named_class.py` |
| an exported program, a TorchScript file or a whole pickled model | `sources/checkpoint.py` |
| hf:NAME, timm:NAME or a downloaded model's folder | `sources/hub/` |
"""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import resources
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from transplant._support.notes import Note, NoteKind
from transplant._support.stamps import CHECKPOINT_SUFFIXES, is_shard
from transplant.errors import CheckpointError, SpecError, TransplantError
from transplant.pipeline.attempts import PlanAttempts
from transplant.pipeline.sources import user_code
from transplant.pipeline.sources.hub.repository import Repository, is_pretrained
from transplant.registry.values import Arguments
from transplant.spec.digest import architecture_digest
from transplant.spec.expand import expand
from transplant.spec.inputs import with_sizes
from transplant.spec.model import Cut, ModelCall, Source, Spec
from transplant.spec.parse import read_spec
from transplant.spec.problems import Problems

if TYPE_CHECKING:
    from torch import nn

    from transplant.parity.plan import Plan, ValidationInputs
    from transplant.pipeline.result import Bundle
    from transplant.pipeline.sources.described import DescribedCall
    from transplant.pipeline.sources.hub.loading import Pretrained
    from transplant.pipeline.sources.named_class import NamedClass

_PRETRAINED_SOURCES = "hf:NAME, timm:NAME or a downloaded model's folder, without a config"


class _FileVersion(NamedTuple):
    """What shows that a file has been written again."""

    size: int
    modified_ns: int


@dataclass
class Job:
    """The files and options of one conversion. Most fields are the keywords of `convert_checkpoint`.

    Attributes:
        checkpoint: A file or a folder of weights, or the name of a pretrained model.
        config: A config, or in its place a class, as "file.py:Class" or "package.module:name".
        described_inputs: The `--input` descriptions, for a model that has no config.
        constructor_arguments: What the class is built with.
        call: How a model without a config is called.
        ignore: Patterns of the checkpoint's tensors that the model does not use, besides those in the config.
        preprocess: Whether a pretrained model gets the normalization of its images as its first layers.
        other_files: Further files that were read for this job.
        cut: The outputs to keep, and whether to nest sub-models.
        plugins: Files or modules to import for their mappings. They are imported when the job is made.
    """

    checkpoint: Path
    config: Path | None
    key: str | None = None
    trust_pickle: bool = False
    inputs: list[Path] = field(default_factory=list)
    references: list[Path] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    seed: int = 0
    described_inputs: list[Arguments] = field(default_factory=list)
    cut: Cut = field(default_factory=Cut)
    trust_remote_code: bool = False
    plugins: list[str] = field(default_factory=list)
    tolerance: float | None = None
    text_only: bool = False
    preprocess: bool = False
    constructor_arguments: Arguments = field(default_factory=dict)
    call: ModelCall = field(default_factory=ModelCall)
    ignore: list[str] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)

    def __post_init__(self) -> None:
        for axis, size in self.sizes.items():
            if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1:
                raise SpecError(f"--size: '{axis}' must be a whole number of at least 1, not {size!r}.")
        self.sizes = {axis: int(size) for axis, size in self.sizes.items()}
        self._versions = _read_checkpoint_versions(self.checkpoint)
        self._python_files = [Path(name) for name in self.plugins if name.endswith(".py")]
        if self.source and self.source.location.endswith(".py"):
            self._python_files.append(Path(self.source.location))
        user_code.load_plugins(self.plugins, Path())

    @property
    def source(self) -> Source | None:
        """The class that stands in the place of a config, if one does."""
        if self.config is None or not user_code.names_a_model(self.config):
            return None
        return Source(str(self.config), self.constructor_arguments, self.call)

    @property
    def is_pretrained(self) -> bool:
        return self.config is None and is_pretrained(self.checkpoint)

    @property
    def input_files(self) -> list[Path]:
        """The files that the job reads, which no output may replace. `attempts` adds those that a config names."""
        files = [self.checkpoint, *self._versions, *self._python_files]
        if self.is_pretrained:
            files.append(self.checkpoint / "config.json")
        if self.config:
            files.append(self.config)
        return [*files, *self.inputs, *self.references, *self.other_files]

    def check_unchanged(self) -> None:
        """Fails if the checkpoint was written during the job. The weights may then be old, or from two epochs."""
        current_versions = _read_checkpoint_versions(self.checkpoint)
        for path, version in self._versions.items():
            if current_versions.get(path) != version:
                raise CheckpointError(
                    f"{path} changed during the conversion, perhaps because training saved it again. Convert a copy "
                    "of the file."
                )

    def attempts(self) -> PlanAttempts:
        """Returns functions that each try to make a plan, in the order in which to call them.

        A config is read and checked at once, but its slow work waits until the attempt is called.
        """
        self._refuse_misplaced_class()
        self._refuse_flags_without_meaning()
        if self.is_pretrained:
            attempts = self._attempts_for_pretrained()
        elif self.trust_remote_code or self.text_only:
            flag = "--text-only" if self.text_only else "--trust-remote-code"
            raise TransplantError(f"{flag} is for {_PRETRAINED_SOURCES}. Drop it.")
        elif self.preprocess:
            raise TransplantError(
                f"--preprocess is for {_PRETRAINED_SOURCES}, because the files of those models describe how images "
                "are normalized. For another model, add 'preprocess' to the input in the config."
            )
        elif self.source:
            attempts = [self._attempt_for_class(self.source)]
        elif self.config is None:
            attempts = list(self._attempts_without_config())
        else:
            attempts = [self._attempt_for_config(self.config)]
        return map(self._recording_input_files, attempts)

    def config_for(self, plan: "Plan") -> tuple[Spec, list[Note]]:
        """Returns the config that `--save-config` writes for the plan of this job, and notes about it."""
        if self.source:
            spec, notes = self._named_class(self.source).config_for(plan)
        else:
            text = (
                "The config is only valid for these weights, so do not use it with another checkpoint or with "
                "`restore`. It names no class, and any value that the model computed from its weights outside "
                "`forward` is stored in it as a constant."
            )
            spec, notes = plan.spec, [Note(NoteKind.SOURCE, text)]
        given = [os.path.abspath(name) if name.endswith(".py") else name for name in self.plugins]
        return replace(spec, plugins=[*spec.plugins, *given]), notes

    def build_generation_bundle(self, context: int | None, needs_fixed_cache: bool = False) -> "Bundle":
        """Builds the methods that generate text with a pretrained model: `prefill`, `decode` and perhaps `encode`.

        They keep PyTorch's axes, so that they take what transformers' processors give. They are not validated yet.

        Args:
            context: The length of a fixed cache.
            needs_fixed_cache: Whether the cache is fixed even without `context`, at the default length.
        """
        if not self.is_pretrained:
            raise TransplantError(f"--generate is for {_PRETRAINED_SOURCES}.")
        if self.preprocess:
            raise TransplantError(
                "With --generate, the signature 'preprocess_image' already normalizes images. Drop --preprocess."
            )
        describes_call = self.described_inputs or self.call != ModelCall()
        if self.inputs or self.references or self.sizes or describes_call or self.cut != Cut():
            raise TransplantError(
                "--generate sets the inputs and outputs itself. Drop the options that describe, select or resize them."
            )
        self._refuse_flags_without_meaning()
        source = self._load_pretrained(generates=True)
        from transplant.pipeline.sources.hub.generation_bundle import build_bundle

        validation = self._validation_inputs()
        return build_bundle(
            source, context, needs_fixed_cache, validation, self._recording_input_files, self.check_unchanged
        )

    def _refuse_misplaced_class(self) -> None:
        """Refuses a class or a model's name in the place of a checkpoint, and a class that is not written as one."""
        example = "as in: transplant convert model.pth net.py:Net --input SHAPE"
        is_checkpoint = os.path.exists(self.checkpoint) or is_pretrained(self.checkpoint)
        if not is_checkpoint and user_code.names_a_model(self.checkpoint):
            raise TransplantError(f"{self.checkpoint} is a class. The checkpoint comes first, {example}")
        if self.config and not os.path.exists(self.checkpoint) and is_pretrained(self.checkpoint):
            raise TransplantError(
                f"{self.checkpoint} is the name of a pretrained model, which only `convert` takes, and only without a "
                "config. Save the model's state_dict in PyTorch, and pass that file instead. Run `transplant explain "
                "fine-tune-and-ship` to see how."
            )
        if self.config is None or self.source:
            return
        if self.config.suffix == ".py":
            raise TransplantError(f"Name the model's class too, as in {self.config}:Net.")
        if self.described_inputs and not os.path.isfile(_locate_config(self.config)):
            raise TransplantError(
                f"'{self.config}' is not a config file. To name a class, include its file or module, {example}"
            )

    def _refuse_flags_without_meaning(self) -> None:
        """Refuses the flags that describe a class and its call, where the job has none or a config describes it."""
        if self.constructor_arguments and not self.source:
            raise TransplantError(
                "--arg is for a class such as net.py:Net. With a config, put the arguments in the config, under "
                "'args' next to 'model'."
            )
        method = self.call.method if self.is_pretrained else "forward"  # The files may tell a method's inputs too.
        if self.call != ModelCall(method) and not self.described_inputs:
            raise TransplantError(
                "--constant, --recurrent and --method need --input, and a model without a config. With a config, use "
                "its keys 'constants', 'recurrent' and 'method', next to 'model'."
            )
        if self.ignore and self.config is None:
            raise TransplantError("--ignore is for a checkpoint with a class or a config. Drop it.")

    def _attempt_for_class(self, source: Source) -> Callable[[], "Plan"]:
        """Imports the class, and returns the one attempt that converts the checkpoint with it."""
        if not self.described_inputs:
            raise TransplantError(
                f"Describe each input of {source.model} with --input, as in --input batch,3,height,width."
            )
        user_code.find_model(source, Path())  # A wrong name is refused before the converter is imported.
        return lambda: self._named_class(source).plan(
            self.checkpoint, self.key, self.trust_pickle, self._validation_inputs()
        )

    def _named_class(self, source: Source) -> "NamedClass":
        from transplant.pipeline.sources.named_class import NamedClass

        return NamedClass(source, self._described_call(), self.ignore, self.cut)

    def _described_call(self) -> "DescribedCall":
        from transplant.pipeline.sources.described import DescribedCall

        return DescribedCall(self.described_inputs, self.sizes, self.call)

    def _attempt_for_config(self, config_path: Path) -> Callable[[], "Plan"]:
        """Reads and expands the config, and returns the one attempt that converts the checkpoint with it."""
        if self.described_inputs:
            raise TransplantError(
                "--input describes the inputs of a model without a config. This config has its own inputs, so drop "
                "--input."
            )
        problems = Problems()
        spec = read_spec(_locate_config(config_path), problems)
        class_locations = [source.location for source in (spec.source, spec.captured_from) if source]
        self._python_files += [spec.folder / name for name in (*spec.plugins, *class_locations) if name.endswith(".py")]
        user_code.load_plugins(spec.plugins, spec.folder)
        graph = expand(spec, problems) if spec.layers or not spec.source else None
        problems.raise_if_any()
        resized = replace(spec, inputs=with_sizes(spec.inputs, self.sizes), ignore=[*spec.ignore, *self.ignore])
        is_as_captured = spec.captured_from is not None and spec.captured_from.digest == architecture_digest(spec)

        def attempt() -> "Plan":
            from transplant.pipeline.sources.config import ExpandedConfig, plan_config

            config = ExpandedConfig(resized, graph, is_as_captured)
            validation = self._validation_inputs()
            return plan_config(self.checkpoint, config, self.key, self.trust_pickle, validation, self.cut)

        return attempt

    def _attempts_without_config(self) -> PlanAttempts:
        """Returns the attempts for an exported program, a TorchScript file or a whole pickled model."""
        from transplant import checkpoints
        from transplant.pipeline.sources.checkpoint import attempts_for_exported_program, load_whole_model

        if checkpoints.is_exported_program(self.checkpoint):
            if self.sizes or self.described_inputs or self.key is not None:
                raise TransplantError(
                    "An exported program has its own inputs and weights. Drop --size, --input and --key."
                )
            validation = self._validation_inputs()
            return attempts_for_exported_program(self.checkpoint, self.trust_pickle, validation, self.cut)
        model = load_whole_model(self.checkpoint, self.key, self.trust_pickle)
        if not self.described_inputs:
            raise TransplantError(
                f"{self.checkpoint} is a whole model. Describe its inputs, as in --input batch,3,224,224."
            )
        return [lambda: self._plan_with_described_inputs(model, self._described_call())]

    def _attempts_for_pretrained(self) -> PlanAttempts:
        if self.text_only and self.described_inputs:
            raise TransplantError("--input already says which inputs the model gets. Drop --text-only.")
        source = self._load_pretrained()
        from transplant.pipeline.sources.hub import example, pixels

        if not self.described_inputs:
            validation = self._validation_inputs()
            return example.attempts(source, self.sizes, validation, self.cut, self.call.method, self.preprocess)
        model = example.prepare(source).model
        described = self._described_call()
        if self.preprocess:
            described = replace(described, pixel_preprocessing=functools.partial(pixels.preprocessing_of, source))
        return example.with_weight_checks(source, [lambda: self._plan_with_described_inputs(model, described)])

    def _load_pretrained(self, generates: bool = False) -> "Pretrained":
        if self.key is not None or self.trust_pickle:
            raise TransplantError(f"--key and --trust-pickle do not apply to {_PRETRAINED_SOURCES}. Drop them.")
        from transplant.pipeline.sources.hub.loading import load
        from transplant.pipeline.sources.hub.modalities import leave_out_media

        source = load(Repository(self.checkpoint, self.trust_remote_code), generates)
        if self.text_only:
            leave_out_media(source)
        return source

    def _plan_with_described_inputs(self, model: "nn.Module", described: "DescribedCall") -> "Plan":
        from transplant.pipeline.sources.described import plan_model

        return plan_model(model, described, self._validation_inputs(), self.cut)

    def _validation_inputs(self) -> "ValidationInputs":
        from transplant.parity.plan import ValidationInputs

        return ValidationInputs(self.inputs, self.references, self.seed, self.tolerance)

    def _recording_input_files(self, attempt: Callable[[], "Plan"]) -> Callable[[], "Plan"]:
        """Wraps an attempt so that its plan lists the job's input files, which saving must not replace."""
        return lambda: replace(attempt(), files=self.input_files)


def _read_checkpoint_versions(path: Path) -> dict[Path, _FileVersion]:
    """Returns the version of each file that holds weights. Shards lie in the given folder, or beside their index."""
    files = [path]
    if os.path.isdir(path) or path.suffix == ".json" or is_shard(path):
        folder = path if os.path.isdir(path) else path.parent
        files = [file for file in folder.glob("*") if file.suffix in CHECKPOINT_SUFFIXES]
    versions = {}
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # Reading the file will report what is wrong with it.
            status = file.stat()
            versions[file] = _FileVersion(status.st_size, status.st_mtime_ns)
    return versions


def _locate_config(path: Path) -> Path:
    """Returns the shipped config that a bare name stands for, unless the user has a file of that name."""
    shipped = shipped_config(path.name)
    return shipped if len(path.parts) == 1 and not path.is_file() and shipped.is_file() else path


def shipped_config(name: str) -> Path:
    """Returns the path that a shipped config of this name would have.

    The folder is looked up on each call and not on import, because the serving distribution has no configs.
    """
    return Path(str(resources.files("transplant.configs")), f"{name.removesuffix('.yaml')}.yaml")
