"""Implements the commands. `main` calls the function that has the command's name, and prints the text that it returns.

Each function first checks its flags and its output paths, and only then starts the slow work. That is why the modules
which import PyTorch or TensorFlow are imported inside the functions.
"""

import importlib
import json
import os
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from transplant import export as formats
from transplant._support import stamps
from transplant._support.backend import load_keras
from transplant._support.files import check_destinations
from transplant._support.trees import as_list
from transplant.cli import catalogue, manual, model_flags
from transplant.cli.reporting import report_paths, run_and_report
from transplant.errors import TransplantError
from transplant.export.options import CALIBRATED_MODES, SERVING
from transplant.export.save_options import SaveOptions
from transplant.pipeline.attempts import build_first_accepted
from transplant.pipeline.job import Job
from transplant.pipeline.saving.destinations import check_outputs, check_report_files, files_written_for
from transplant.pipeline.sources import user_code
from transplant.registry.layout import Layout
from transplant.report.report import Report
from transplant.report.text_view import label_note
from transplant.spec.model import Cut, Source
from transplant.spec.write import check_writable, constants_beside


def convert(options: Namespace) -> str:
    """Converts a checkpoint or a pretrained model, and saves the files that pass validation."""
    if options.generate:
        return _convert_for_generation(options)
    if options.context is not None:
        raise TransplantError(
            "--context sets the length of a language model's cache. Add --generate, or drop --context."
        )
    outputs = _choose_outputs(options, default="model.keras")
    for path in outputs:
        formats.check_needs_no_generation(path)
    save_options = SaveOptions.from_arguments(vars(options))
    job = _make_job(options)
    _check_outputs_early(options, save_options, outputs, job.input_files)
    if options.save_config and job.config and not job.source:
        raise TransplantError(
            "--save-config is for a model that has no config. Drop it, or name the model's class, as FILE.py:CLASS, in "
            f"place of {job.config}."
        )
    written_files = _all_files_written_for(outputs)
    if options.save_config:
        _check_config_output(options.save_config, options.force, job.source, job.input_files)
        written_files.append(options.save_config)

    def work() -> Report:
        # The outputs are checked again before the build, when the size of the weights is known.
        validator = build_first_accepted(
            job.attempts(),
            Layout(options.layout),
            options.nested,
            lambda plan: _check_outputs_early(options, save_options, outputs, job.input_files, plan.weight_bytes),
        )
        from transplant.parity.inputs.selection import is_users_sample
        from transplant.pipeline.result import save_converted

        config, notes = job.config_for(validator.plan) if options.save_config else (None, [])
        validator.report.model_notes += notes

        def before_keeping() -> None:
            job.check_unchanged()
            _choose_outputs(options, default="model.keras")  # Someone may have saved a file there in the meantime.
            if config:
                config.save(options.save_config, force=options.force)

        calibration = options.calibration or []
        if not calibration and save_options.quantize in CALIBRATED_MODES:
            # The files of --inputs and --reference serve instead.
            calibration = [sample.inputs for sample in validator.reference.samples[1:] if is_users_sample(sample)]
        save_converted(
            {SERVING: validator}, outputs, save_options, {SERVING: calibration}, before_keeping=before_keeping
        )
        return validator.report

    return run_and_report(options, work, written_files)


def _convert_for_generation(options: Namespace) -> str:
    """Converts a pretrained language model into files with the signatures that `generate` runs."""
    outputs = _choose_outputs(options, default="model.tflite")
    save_options = SaveOptions.from_arguments(vars(options))
    job = _make_job(options)
    _check_outputs_early(options, save_options, outputs, job.input_files)
    if options.save_config:
        raise TransplantError(
            "--save-config does not work with --generate, because a config describes one function and --generate "
            "converts several. Drop --save-config."
        )
    for path in outputs:
        formats.check_holds_several_signatures(path)
    if save_options.stateful:
        raise TransplantError("With --generate, the caller passes the cache to each call. Drop --stateful.")
    if save_options.static and options.context is None and not save_options.needs_fixed_cache(outputs):
        raise TransplantError(
            "With --generate, the cache grows with the text, so its size is not static. Drop --static, or add "
            "--context."
        )
    if save_options.quantize in CALIBRATED_MODES:
        raise TransplantError(
            "With --generate, only the weights can be quantized. Use --quantize dynamic, int4 or float16."
        )

    def work() -> Report:
        bundle = job.build_generation_bundle(options.context, save_options.needs_fixed_cache(outputs))
        bundle.save(*outputs, calibration=options.calibration, **asdict(save_options))
        return bundle.report

    return run_and_report(options, work, outputs)


def export(options: Namespace) -> str:
    """Saves a Keras model in other formats, validated against that model."""
    outputs = _choose_outputs(options, default="model.tflite")
    save_options = SaveOptions.from_arguments(vars(options))
    _require_keras_format(options.model, needed_by="export")
    input_files = [*_existing_model_files(options.model), *options.inputs]
    _check_outputs_early(options, save_options, outputs, input_files)

    def work() -> Report:
        load_keras()
        from transplant.pipeline.sources.keras_model import export_keras, read_inputs

        model = formats.load(options.model, (), ()).model
        examples = [(path.name, read_inputs(path, model)) for path in options.inputs]
        calibration = options.calibration or []
        if not calibration and save_options.quantize in CALIBRATED_MODES:
            # The files of --inputs serve instead.
            calibration = [inputs for _, inputs in examples]
            examples = []
        return export_keras(
            model,
            outputs,
            save_options,
            examples=examples,
            calibration=calibration,
            input_files=input_files,
            seed=options.seed,
            tolerance=options.tolerance,
        )

    return run_and_report(options, work, _all_files_written_for(outputs))


def generate(options: Namespace) -> str:
    """Continues a text. It is printed as it comes, so nothing is left to return."""
    from transplant.cli.generate import stream_generated_text

    stream_generated_text(options)
    return ""


def check(options: Namespace) -> str:
    """Converts the checkpoint again, and compares a saved file, its gradients or both with PyTorch."""
    from transplant.parity.findings import Backend
    from transplant.pipeline.validation.backends import KERAS_SUFFIXES, choose_backend

    if options.model and options.backend == Backend.JAX and options.model.suffix not in KERAS_SUFFIXES:
        raise TransplantError(f"--backend jax needs a .keras or .h5 file, not {options.model}.")
    backend = choose_backend(options.backend)
    if not options.model and not options.gradients and backend is Backend.TENSORFLOW:
        raise TransplantError("Name the converted file, as in: transplant check model.pth config.yaml model.keras")
    if options.model and options.gradients:
        _require_keras_format(options.model, needed_by="--gradients")
    model_files = _existing_model_files(options.model) if options.model else []
    job = _make_job(options)
    _check_plain_files(report_paths(options), input_files=[*job.input_files, *model_files])

    def work() -> Report:
        validator = build_first_accepted(job.attempts(), Layout(options.layout), options.nested)
        if options.model:
            with closing(validator.load(options.model)) as runner:
                from transplant.pipeline.saving.batch_of_one import validator_for_file

                validator_for_file(validator, runner).check_runner(runner, str(options.model))
            model = runner.model
        else:
            validator.check_model()
            model = validator.build.model
        if backend is Backend.JAX:
            validator.check_on_jax(model, options.model, options.gradients)
        elif options.gradients:
            validator.check_gradients(model)
        job.check_unchanged()
        return validator.report

    return run_and_report(options, work, model_files=[])


def restore(options: Namespace) -> str:
    """Writes a fine-tuned Keras model's weights as a checkpoint like the original."""
    _require_keras_format(options.model, needed_by="restore")
    model_files = _existing_model_files(options.model)
    job = _make_job(options)
    (output,) = _choose_outputs(options, default="tuned.pth")
    if output.suffix not in stamps.CHECKPOINT_SUFFIXES:
        raise TransplantError(f"{output} must end in one of {', '.join(stamps.CHECKPOINT_SUFFIXES)}.")
    _check_plain_files([output], input_files=[*job.input_files, *model_files])
    (make_plan,) = job.attempts()  # A job with a config has exactly one attempt.
    load_keras()
    from transplant.pipeline.restore.restore import restore

    return restore(job, make_plan(), options.model, output, options.verbose)


def init(options: Namespace) -> str:
    """Captures an untrained instance of a class, and writes its config."""
    location, colon, _ = options.source.rpartition(":")
    if not colon:
        raise TransplantError(f"Name the model as file.py:Class or package.module:name, not '{options.source}'.")
    source = Source(options.source, model_flags.constructor_arguments(options), model_flags.model_call(options))
    input_files = [*(Path(name) for name in (location, *options.plugin)), *model_flags.files_read(options)]
    _check_config_output(options.output, options.force, source, input_files)
    inputs = model_flags.described_inputs(options)
    user_code.load_plugins(options.plugin, Path())
    user_code.find_model(source, Path())  # A wrong name is refused before the converter is imported.
    from transplant.parity.plan import ValidationInputs
    from transplant.pipeline.sources.captured_from import capture_class
    from transplant.pipeline.sources.described import DescribedCall, plan_model

    described = DescribedCall(inputs, _example_sizes(options), source.call)
    spec, notes = capture_class(source, lambda model: plan_model(model, described, ValidationInputs(), Cut()))
    replace(spec, plugins=options.plugin).save(options.output, force=options.force)
    lines = list(map(label_note, notes))
    lines.append(f"Wrote {options.output}. Next: transplant convert model.pth {options.output}")
    return "\n".join(lines)


def inspect(options: Namespace) -> str:
    """Describes the sets of weights in a checkpoint."""
    from transplant import checkpoints

    return checkpoints.describe(checkpoints.read(options.checkpoint, options.trust_pickle))


def layers(options: Namespace) -> str:
    """Lists the layer types, describes one, or gives the JSON Schema of a config."""
    # The serving distribution fails here, and does not show an empty list.
    importlib.import_module("transplant.layer_maps")
    user_code.load_plugins(options.plugin, Path())
    if options.schema:
        from transplant.spec.schema import json_schema

        return json.dumps(json_schema())
    return catalogue.describe_type(options.name) if options.name else catalogue.list_types()


def explain(options: Namespace) -> str:
    """Returns one topic of the manual, or lists the topics."""
    return manual.explain(options.topic) if options.topic else manual.list_topics()


def demo(options: Namespace) -> str:
    """Trains a small model, writes its files, and runs `convert` on them as a user would."""
    from transplant.cli.arguments import make_parser
    from transplant.demo import write_example

    folder = options.folder
    accuracy = write_example(folder, options.force)
    words = ["convert", str(folder / "model.pth"), str(folder / "config.yaml"), "-o", str(folder / "model.keras")]
    lines = [
        f"Trained the model in {folder / 'model.py'}. It labels {accuracy:.1%} of the pixels in new images correctly.",
        f"$ transplant {' '.join(words)}",
        convert(make_parser().parse_args(words)),
    ]
    return "\n".join(lines)


def _make_job(options: Namespace) -> Job:
    """Makes the job of `convert`, `check` or `restore`. Some flags exist only for some of them."""
    return Job(
        checkpoint=options.checkpoint,
        config=options.config,
        key=options.key,
        trust_pickle=options.trust_pickle,
        inputs=options.inputs,
        references=getattr(options, "reference", []),
        sizes=_example_sizes(options),
        seed=options.seed,
        described_inputs=model_flags.described_inputs(options),
        cut=Cut(tuple(dict.fromkeys(options.outputs)), options.nested),
        trust_remote_code=getattr(options, "trust_remote_code", False),
        plugins=options.plugin,
        tolerance=options.tolerance,
        text_only=getattr(options, "text_only", False),
        preprocess=getattr(options, "preprocess", False),
        constructor_arguments=model_flags.constructor_arguments(options),
        call=model_flags.model_call(options),
        ignore=options.ignore,
        other_files=model_flags.files_read(options),
    )


def _example_sizes(options: Namespace) -> dict[str, int]:
    """Merges all `--size` flags."""
    return {axis: size for sizes in options.size for axis, size in sizes.items()}


def _choose_outputs(options: Namespace, default: str) -> list[Path]:
    """Returns the paths that `-o` names, or else the default one, which must not replace a file of the user's own."""
    if options.output:
        return as_list(options.output)
    stamps.check_default_output(Path(default), options.force, "Name the output with -o")
    return [Path(default)]


def _check_outputs_early(
    options: Namespace, save_options: SaveOptions, outputs: list[Path], input_files: list[Path], weight_bytes: int = 0
) -> None:
    """Refuses outputs and save options before the Keras model exists. Saving checks them again, with all the facts.

    Until then it is enough to know whether there will be calibration samples, so an empty one stands for them. The
    model may turn out to have trained scales, which need none.
    """
    has_input_files = bool(options.inputs or getattr(options, "reference", []))
    has_tensors = options.calibration and not getattr(options, "generate", False)  # A language model's data is text.
    has_samples = has_tensors or (save_options.quantize in CALIBRATED_MODES and has_input_files)
    writer_options = save_options.to_writer_options(example_shapes=[], calibration=[[]] if has_samples else [])
    check_outputs(
        outputs,
        replace(writer_options, has_trained_scales=True),
        input_files=input_files,
        force=save_options.force,
        weight_bytes=weight_bytes,
        report_files=report_paths(options),
    )


def _check_config_output(path: Path, force: bool, source: Source | None, input_files: Sequence[Path]) -> None:
    """Refuses to write a config over an input or a user's own file, or with arguments that it cannot hold."""
    _check_plain_files([path], input_files)
    _check_plain_files([constants_beside(path)], input_files)
    stamps.check_replaceable(path, force)
    if source:
        check_writable({**source.args, **source.call.constants})


def _check_plain_files(outputs: Sequence[Path], input_files: Sequence[Path]) -> None:
    """Refuses outputs that cannot be written or would replace an input. None of them is a folder."""
    check_destinations(outputs, input_files, lambda _: False)
    check_report_files(outputs)


def _all_files_written_for(outputs: Sequence[Path]) -> list[Path]:
    return [file for path in outputs for file in files_written_for(path)]


def _require_keras_format(path: Path, needed_by: str) -> None:
    """Refuses a deployment file, for a command or a flag that needs a trainable model."""
    if not formats.format_of(path).is_keras:
        raise TransplantError(f"{needed_by} needs a trainable model: a .keras, .h5 or .py file, not {path}.")


def _existing_model_files(path: Path) -> list[Path]:
    """Returns the files of a model that was saved earlier. It refuses an unknown format, and a missing file."""
    formats.format_of(path)
    files = files_written_for(path)
    for file in files:
        if not os.path.exists(file):
            raise TransplantError(f"There is no file {file}.")
    return files
