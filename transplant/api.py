"""The two entry points. They import PyTorch and TensorFlow only when they reach the step that needs them."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transplant import sources
from transplant.errors import SpecError, TransplantError, UnsupportedError
from transplant.spec.expand import expand
from transplant.spec.inputs import with_sizes
from transplant.spec.model import LAYOUTS
from transplant.spec.parse import read_spec

if TYPE_CHECKING:
    from transplant.plan import Plan
    from transplant.result import Result
    from transplant.verifier import Verifier

PathLike = str | os.PathLike[str]
SHIPPED_CONFIGS = Path(__file__).parent / "configs"
_log = logging.getLogger("transplant")


def convert(
    module: Any,
    example_inputs: Any,
    shapes: Sequence[Sequence[int | str] | None] | None = None,
    layout: str = "channels_last",
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    axes: Mapping[str, Mapping[str, int]] | None = None,
    seed: int = 0,
) -> "Result":
    """Converts a PyTorch module, and checks the result against it. The module is left as it was.

    Args:
        module: Any `torch.nn.Module`. It is converted as it behaves in eval mode.
        example_inputs: A tuple of `forward`'s arguments, which may be nested; or a dict of its keywords.
        shapes: One tuple for each input tensor, in which a string names a dynamic axis. Without it, the first axis
            is dynamic where the model allows that.
        layout: "channels_last" for image-like inputs and outputs, or "torch" to keep PyTorch's axes on all.
        example_kwargs: Keywords for `forward`, beside a tuple of positional arguments.
        axes: Bounds on dynamic axes, such as `{"height": {"min": 32, "multiple_of": 8}}`.
        seed: For the fresh inputs of the check.

    Raises:
        UnsupportedError: The model does something that cannot be reproduced exactly.
        ParityError: The Keras model gives other numbers.
    """
    from transplant.from_module import attempts
    from transplant.plan import Evidence

    _check_layout(layout)
    args, kwargs = ((), example_inputs) if isinstance(example_inputs, Mapping) else (example_inputs, {})
    args = args if isinstance(args, list | tuple) else (args,)
    ways = attempts(module, args, {**kwargs, **(example_kwargs or {})}, shapes, axes or {}, Evidence(seed=seed))
    return _checked(built(ways, layout))


def convert_checkpoint(
    checkpoint: PathLike,
    config: PathLike | None = None,
    layout: str = "channels_last",
    *,
    key: str | None = None,
    trust_pickle: bool = False,
    inputs: Sequence[PathLike] = (),
    references: Sequence[PathLike] = (),
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
) -> "Result":
    """Converts a checkpoint by its config, and checks the result.

    Args:
        checkpoint: A file or a folder of weights. No code in it runs, unless `trust_pickle` is set.
        config: A YAML spec, or the name of a shipped one. An exported program (.pt2) needs none.
        layout: As in `convert`.
        key: Which set of weights, where several fit.
        trust_pickle: Lets the checkpoint run code while it loads.
        inputs: .npz files of your own inputs to check on, in PyTorch's axes.
        references: .npz files of inputs and the outputs that the original model gave for them.
        sizes: Other example sizes for dynamic axes, such as `{"height": 360}`.
        seed: For the inputs that the check draws.
    """
    path = None if config is None else Path(config)
    job = Job(Path(checkpoint), path, key, trust_pickle, _paths(inputs), _paths(references), dict(sizes or {}), seed)
    _check_layout(layout)
    return _checked(built(job.attempts(), layout))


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

    @property
    def files(self) -> list[Path]:
        return [self.checkpoint, *([self.config] if self.config else []), *self.inputs, *self.references]

    def attempts(self) -> Iterable[Callable[[], "Plan"]]:
        """Reads and checks the config at once; the slow work waits until an attempt is called."""
        if self.config is None:
            return [self._with_files(it) for it in self._without_config()]
        if self.described_inputs:
            raise TransplantError("--input describes the inputs of a model without a config. This config has its own.")
        shipped = SHIPPED_CONFIGS / f"{self.config.name.removesuffix('.yaml')}.yaml"
        by_name = len(self.config.parts) == 1 and not self.config.is_file() and shipped.is_file()
        spec = read_spec(shipped if by_name else self.config)
        spec = replace(spec, inputs=with_sizes(spec.inputs, self.sizes))
        sources.load_plugins(spec.plugins, spec.folder)
        graph = expand(spec) if spec.layers or not spec.source else None

        def plan() -> "Plan":
            from transplant.from_files import plan_config

            return plan_config(self.checkpoint, spec, graph, self.key, self.trust_pickle, self._evidence())

        return [self._with_files(plan)]

    def _without_config(self) -> Iterable[Callable[[], "Plan"]]:
        from transplant import checkpoints, from_files

        if checkpoints.is_exported_program(self.checkpoint):
            if self.sizes or self.described_inputs or self.key is not None:
                raise TransplantError(
                    "An exported program has its own inputs and weights: drop --size, --input and --key."
                )
            return from_files.exported_attempts(self.checkpoint, self.trust_pickle, self._evidence())
        model = from_files.pickled_model(self.checkpoint, self.key, self.trust_pickle)
        if not self.described_inputs:
            raise TransplantError(
                f"{self.checkpoint} is a whole model. Give its inputs, as in --input batch,3,224,224."
            )
        return [lambda: from_files.plan_model(model, self.described_inputs, self.sizes, self._evidence())]

    def _evidence(self) -> Any:
        from transplant.plan import Evidence

        return Evidence(self.inputs, self.references, self.seed)

    def _with_files(self, attempt: Callable[[], "Plan"]) -> Callable[[], "Plan"]:
        return lambda: replace(attempt(), files=self.files)


def built(
    attempts: Iterable[Callable[[], "Plan"]], layout: str, vet: Callable[["Plan"], None] = lambda plan: None
) -> "Verifier":
    """The first attempt that is not refused, built and not yet checked. `vet` may stop it before the build."""
    refusal = None
    for attempt in attempts:
        try:
            plan = attempt()
            vet(plan)
            _log.info("Building the Keras model")
            from transplant.build.builder import build
            from transplant.verifier import Verifier

            if refusal:
                reason = " ".join(line.strip() for line in refusal.splitlines()[:2])
                plan.notes.append(f"A first axis is fixed at the example's size. {reason}")
            return Verifier(plan, build(plan.spec, plan.program, plan.weights, plan.traced, layout))
        except UnsupportedError as problem:
            refusal = str(problem)
    raise UnsupportedError(refusal)


def _checked(verifier: "Verifier") -> "Result":
    from transplant.result import Result

    verifier.check_model()
    return Result(verifier)


def _paths(given: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else [Path(it) for it in given]


def _check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise SpecError(f"layout must be 'channels_last' or 'torch', not {layout!r}.")
