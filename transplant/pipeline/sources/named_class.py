"""Makes a plan from a checkpoint and a class that the command line names, as in `convert model.pth net.py:Net`.

The checkpoint is loaded into the class, which is then captured and serves as the reference. That is what a config with
only a `source` does. Here the flags take the place of the config, so the errors name flags.
"""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from transplant import checkpoints
from transplant._support.notes import Note, NoteKind
from transplant.checkpoints.accounting import WeightsDoNotFit
from transplant.errors import CheckpointError
from transplant.parity.plan import Plan, ValidationInputs
from transplant.pipeline.sources import user_code
from transplant.pipeline.sources.captured_from import capture_class, record_class
from transplant.pipeline.sources.described import DescribedCall, plan_model
from transplant.pipeline.sources.model_class import ClassLoader
from transplant.spec.model import Cut, Source, Spec

_log = logging.getLogger("transplant")


@dataclass(frozen=True)
class NamedClass:
    """A model's class with what the command line says about it.

    Attributes:
        ignore: Patterns of the checkpoint's tensors that the class need not take.
    """

    source: Source
    described: DescribedCall
    ignore: Sequence[str]
    cut: Cut

    def plan(self, path: Path, key: str | None, trust_pickle: bool, validation: ValidationInputs) -> Plan:
        """Loads the checkpoint at `path` into the class, and captures it."""
        _log.info("Reading %s", path.name)  # `restore` reads its new checkpoint from a temporary folder.
        instantiate = functools.partial(user_code.instantiate, self.source, Path())
        loader = ClassLoader(instantiate, self.source.model, checkpoints.read(path, trust_pickle), key, {}, self.ignore)
        try:
            model, notes = self._load(loader)
        except WeightsDoNotFit as problem:
            advice = "Check that --arg gives the class the arguments that it was trained with."
            raise CheckpointError(problem.with_advice(advice, "--ignore {!r}")) from problem
        plan = plan_model(model, self.described, validation, self.cut)
        plan.notes[:0] = notes
        return plan

    def config_for(self, plan: Plan) -> tuple[Spec, list[Note]]:
        """Returns the config that `--save-config` writes for this plan, and notes about it."""
        if self.cut.outputs:  # A spec that is cut short does not describe the class, and so cannot record it.
            spec, _ = capture_class(self.source, self._capture_whole)
            notes = [
                Note(
                    NoteKind.SOURCE,
                    "The config describes the whole model. Pass --outputs again when you convert with it.",
                )
            ]
        else:
            spec, notes = record_class(plan.spec, self.source, self._capture_whole)
        return replace(spec, ignore=list(dict.fromkeys([*spec.ignore, *self.ignore]))), notes

    def _load(self, loader: ClassLoader) -> tuple[nn.Module, list[Note]]:
        """Loads the checkpoint, which may lack tensors that affect no output, such as those of a head for training."""
        try:
            return loader.load()
        except WeightsDoNotFit as problem:
            if not problem.only_lacks_tensors:
                raise
            _log.info("Checking whether the model uses the tensors that the checkpoint lacks")
            untrained, _ = capture_class(self.source, self._capture_whole)
        return replace(loader, unused=untrained.ignore).load()

    def _capture_whole(self, model: nn.Module) -> Plan:
        return plan_model(model, self.described, ValidationInputs(), Cut(nested=self.cut.nested))
