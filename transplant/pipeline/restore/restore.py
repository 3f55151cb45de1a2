"""From a tuned Keras model back to a checkpoint that the original class loads."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from transplant import export
from transplant._support.files import staging
from transplant.build.builder import build
from transplant.checkpoints.messages import counted
from transplant.errors import TransplantError
from transplant.parity import measure
from transplant.parity.plan import Plan
from transplant.parity.torch_judge import keras_inputs
from transplant.pipeline import job as jobs
from transplant.pipeline.attempts import built
from transplant.pipeline.restore.checkpoint import Original, write_state
from transplant.pipeline.sources.keras_model import in_full_precision
from transplant.registry.layout import Layout
from transplant.tuning.inverse import changed_tensors
from transplant.tuning.variables import Pairs, layers_of, merge_adapters, paired

_log = logging.getLogger("transplant")


def restore(job: jobs.Job, plan: Plan, tuned: Path, output: Path) -> str:
    """Writes `output` if PyTorch with those weights matches the tuned model, and returns the report."""
    _log.info("Reading %s", tuned)
    runner, layout, pairs, example = _matched(plan, tuned)
    original = Original(job, plan)
    with in_full_precision(runner.model), staging() as stage:
        unrounded, changed = runner(example), changed_tensors(pairs, original.rounded)
        _log.info("Writing %s", output)
        write_state(original.state_dict(changed), stage(output))
        verifier = built(replace(job, checkpoint=stage(output), key=original.key).attempts(), layout)
        verifier.check_runner(runner, str(tuned))
        moved = max(map(measure.error, unrounded, runner(example))) if original.narrow_dtypes else 0.0
    if original.narrow_dtypes:
        verifier.report.notes.append(
            f"The tuned weights are rounded to {' and '.join(sorted(original.narrow_dtypes))}, as the original's are, "
            f"and were checked so. The rounding moves the example's outputs by {moved:.1e}."
        )
    count = len({key for stored in changed for key in original.keys_of(stored)})
    return f"{verifier.report}\nWrote {output}: {count} of {counted(len(original.tensors), 'tensor')} changed."


def _matched(plan: Plan, tuned: Path) -> tuple[export.Runner, Layout, Pairs, list[np.ndarray]]:
    """The tuned model, the layout that it was converted with, its variables, and the example in that layout.

    Shapes cannot tell the layout of a square tensor, so the layers decide: the layouts differ in their transposes.
    """
    runner, fitting, problems = None, [], []
    for layout in Layout:
        (built,) = build([plan.part], layout)
        runner = runner or export.load(
            tuned, [tensor.name for tensor in built.model.inputs], list(built.model.output_names)
        )
        merge_adapters(runner.model)
        try:
            pairs = paired(built, runner.model)
            if runner.input_shapes != (shapes := [tuple(tensor.shape) for tensor in built.model.inputs]):
                raise TransplantError(f"It takes inputs of shape {runner.input_shapes}, the config {shapes}.")
        except TransplantError as problem:
            problems.append(str(problem))
            continue
        unlike = {layer.name for layer in layers_of(built.model)} ^ {layer.name for layer in layers_of(runner.model)}
        fitting.append((len(unlike), (runner, layout, pairs, keras_inputs(built, plan.oracle.samples[0].inputs))))
        if not unlike:
            break
    if not fitting:
        raise TransplantError(
            f"{tuned} is not this config's model. {problems[0]} Give the config and the checkpoint that it was "
            "converted from; a layer that was added or replaced has no place in the original."
        )
    return min(fitting, key=lambda fit: fit[0])[1]
