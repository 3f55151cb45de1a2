"""Implements `transplant restore`: writes a tuned Keras model's weights as a checkpoint that the original class loads.

The config is built once more, which shows which weight rule filled each variable. `tuning/inverse.py` runs those rules
in reverse. The new checkpoint is then converted like any other, and is kept only if it matches the tuned model.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from transplant import export
from transplant._support.files import staging
from transplant._support.notes import Note, NoteKind
from transplant.build.builder import build
from transplant.checkpoints.messages import counted
from transplant.errors import TransplantError
from transplant.parity.metrics import measure
from transplant.parity.plan import Plan
from transplant.parity.references.torch_reference import to_keras_inputs
from transplant.pipeline.attempts import build_first_accepted
from transplant.pipeline.job import Job
from transplant.pipeline.restore.checkpoint import OriginalCheckpoint, write_state_dict
from transplant.pipeline.sources.keras_model import in_full_precision
from transplant.registry.layout import Layout
from transplant.tuning.inverse import changed_tensors
from transplant.tuning.variables import MatchedVariable, leaf_layers, match_variables, merge_lora_adapters

_log = logging.getLogger("transplant")


class _TunedModel(NamedTuple):
    """The user's tuned model, matched with a build of its config.

    Attributes:
        layout: The layout of that build.
        example: The example's inputs in that layout.
        differing_layers: How many layer names only one of the two models has.
    """

    runner: export.Runner
    layout: Layout
    variables: list[MatchedVariable]
    example: list[np.ndarray]
    differing_layers: int


def restore(job: Job, plan: Plan, tuned_path: Path, output: Path, verbose: bool) -> str:
    """Writes `output` if PyTorch with those weights matches the tuned model, and returns the report as text.

    Args:
        job: The original checkpoint and its config.
        plan: The plan of that job.
        verbose: Whether the report is the full one, and not the summary.
    """
    _log.info("Reading %s", tuned_path)
    tuned = _load_and_match(plan, tuned_path)
    original = OriginalCheckpoint(job, plan)
    with in_full_precision(tuned.runner.model), staging() as stage:
        outputs_before_rounding = tuned.runner(tuned.example)
        changed = changed_tensors(tuned.variables, original.round_to_stored)
        _log.info("Writing %s", output)
        staged = stage(output)
        write_state_dict(original.make_state_dict(changed), staged)
        validator = build_first_accepted(replace(job, checkpoint=staged, key=original.key).attempts(), tuned.layout)
        validator.report.oracle += f". PyTorch used the weights of {output}"
        validator.check_runner(tuned.runner, str(tuned_path))
        if original.narrow_dtypes:
            error = max(map(measure.relative_error, outputs_before_rounding, tuned.runner(tuned.example)))
            text = (
                f"The tuned weights are rounded to {' and '.join(sorted(original.narrow_dtypes))}, as in the original "
                "checkpoint. The check used the rounded weights. Rounding changes the example's outputs by "
                f"{error:.1e}."
            )
            validator.report.model_notes.append(Note(NoteKind.WEIGHTS, text))
    changed_keys = {key for tensor in changed for key in original.file_keys_of(tensor)}
    total = counted(len(original.tensors), "tensor")
    return f"{validator.report.to_text(verbose)}\nWrote {output}: {len(changed_keys)} of {total} changed."


def _load_and_match(plan: Plan, tuned_path: Path) -> _TunedModel:
    """Loads the tuned model, and finds the layout that it was converted with by building the config in each.

    Shapes cannot tell the layout of a square tensor. The layouts differ in their transposes, so among the builds whose
    variables fit, the one whose layer names are most like the tuned model's wins.
    """
    runner = None
    candidates = []
    problems = []
    for layout in Layout:
        (fresh,) = build([plan.build_input], layout)
        if runner is None:
            runner = export.load(tuned_path, [x.name for x in fresh.model.inputs], list(fresh.model.output_names))
            merge_lora_adapters(runner.model)
        try:
            variables = match_variables(fresh, runner.model)
        except TransplantError as problem:
            problems.append(str(problem))
            continue
        input_shapes = [tuple(x.shape) for x in fresh.model.inputs]
        if runner.input_shapes != input_shapes:
            problems.append(f"It takes inputs of shape {runner.input_shapes}, but the config has {input_shapes}.")
            continue
        built_names = {layer.name for layer in leaf_layers(fresh.model)}
        tuned_names = {layer.name for layer in leaf_layers(runner.model)}
        example = to_keras_inputs(fresh, plan.ground_truth.example.inputs)
        candidates.append(_TunedModel(runner, layout, variables, example, len(built_names ^ tuned_names)))
        if built_names == tuned_names:
            break
    if not candidates:
        raise TransplantError(
            f"{tuned_path} is not this config's model. {problems[0]} Pass the config and the checkpoint that it was "
            "converted from. Layers that you added or replaced cannot be restored, because the original model does "
            "not have them."
        )
    return min(candidates, key=lambda candidate: candidate.differing_layers)
