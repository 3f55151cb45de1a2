"""What each command does. Each returns the text to print."""

import importlib
import json
import os
from argparse import Namespace
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path

from transplant import export as formats
from transplant._support import stamps
from transplant._support.backend import load_keras
from transplant._support.files import check_destinations
from transplant._support.trees import as_list
from transplant.cli import catalogue
from transplant.cli.reporting import report_paths, reported
from transplant.errors import TransplantError
from transplant.export.options import CALIBRATED, DEVICES, Wishes
from transplant.pipeline import job as jobs
from transplant.pipeline.attempts import built
from transplant.pipeline.saving.destinations import check_outputs, files_of
from transplant.pipeline.sources import user_code
from transplant.registry.layout import Layout
from transplant.registry.values import Arguments
from transplant.report.report import Report
from transplant.spec import document
from transplant.spec.model import Cut, Source


def _sizes(options: Namespace) -> dict[str, int]:
    return {axis: size for given in options.size for axis, size in given.items()}


def _described_inputs(options: Namespace) -> list[Arguments]:
    inputs, bounds = getattr(options, "input", []), dict[str, dict[str, int]]()
    for axis, limits in getattr(options, "axis", []):
        bounds[axis] = bounds.get(axis, {}) | limits
    if unknown := [axis for axis in bounds if not any(axis in described["shape"] for described in inputs)]:
        raise TransplantError(f"--axis: No --input has an axis '{unknown[0]}'. A config bounds its own under 'axes'.")
    return [
        {**described, "axes": {axis: bounds[axis] for axis in described["shape"] if axis in bounds}}
        for described in inputs
    ]


def _job(options: Namespace) -> jobs.Job:
    return jobs.Job(
        options.checkpoint,
        options.config,
        options.key,
        options.trust_pickle,
        options.inputs,
        getattr(options, "reference", []),
        _sizes(options),
        options.seed,
        _described_inputs(options),
        Cut(tuple(dict.fromkeys(options.outputs)), options.nested),
        getattr(options, "trust_remote_code", False),
        options.plugin,
        options.tolerance,
        getattr(options, "text_only", False),
    )


def _wishes(options: Namespace) -> Arguments:
    return {field.name: getattr(options, field.name) for field in fields(Wishes)}


def _early_options(options: Namespace) -> formats.Options:
    """With stand-ins for the shapes and samples, which are not known yet: enough to check what a format can honour."""
    has_samples = options.calibration or (
        options.quantize in CALIBRATED and (options.inputs or getattr(options, "reference", []))
    )
    early = Wishes(**_wishes(options)).options(shapes=[], calibration=[[]] * bool(has_samples))
    return replace(early, has_trained_scales=True)


def _outputs(options: Namespace, default: str) -> list[Path]:
    """The files that -o names, or else the default one, which must not replace a person's file."""
    if options.output:
        return as_list(options.output)
    stamps.check_unnamed(Path(default), options.force, "Name the output with -o")
    return [Path(default)]


def convert(options: Namespace) -> str:
    if options.generate:
        return _convert_for_generation(options)
    outputs, job, early = _outputs(options, "model.keras"), _job(options), _early_options(options)
    check_outputs(outputs, job.files, early, 0, options.force, report_paths(options))

    def work() -> Report:
        verifier = built(
            job.attempts(),
            Layout(options.layout),
            options.nested,
            lambda plan: check_outputs(outputs, job.files, early, plan.weight_bytes, options.force),
        )
        from transplant.pipeline.result import Result
        from transplant.reference.sample import Origin

        own = [
            sample.inputs
            for sample in verifier.plan.oracle.samples[1:]
            if sample.origin in (Origin.GIVEN, Origin.RECORDED)
        ]
        calibration = options.calibration or (own if options.quantize in CALIBRATED else ())

        def before_keeping() -> None:
            job.check_unchanged()
            _outputs(options, "model.keras")  # Someone may have saved a file there in the meantime.

        Result(verifier, before_keeping).save(*outputs, calibration=calibration, **_wishes(options))
        return verifier.report

    return reported(options, work, [file for path in outputs for file in files_of(path)])


def _convert_for_generation(options: Namespace) -> str:
    outputs, job = _outputs(options, "model.tflite"), _job(options)
    check_outputs(outputs, job.files, _early_options(options), 0, options.force, report_paths(options))
    for path in outputs:
        formats.check_signatures(path)
    if options.static or options.stateful or options.target in DEVICES:
        raise TransplantError("With --generate the cache grows with the text. Drop --static, --stateful and --target.")
    if options.quantize in CALIBRATED:
        raise TransplantError("With --generate only the weights can be quantized: use dynamic, int4 or float16.")

    def work() -> Report:
        bundle = job.generator()
        bundle.save(*outputs, **_wishes(options))
        return bundle.report

    return reported(options, work, outputs)


def generate(options: Namespace) -> str:
    from transplant.cli.generate import talk

    talk(options)
    return ""


def export(options: Namespace) -> str:
    outputs, read = _outputs(options, "model.tflite"), [*_saved_files(options.model, "export"), *options.inputs]
    check_outputs(outputs, read, _early_options(options), 0, options.force, report_paths(options))

    def work() -> Report:
        load_keras()
        from transplant.pipeline.sources.keras_model import export_keras, read_inputs

        model = formats.load(options.model, (), ()).model
        own = [(path.name, read_inputs(path, model)) for path in options.inputs]
        calibration = options.calibration or [inputs for _, inputs in own if options.quantize in CALIBRATED]
        examples = [] if calibration and not options.calibration else own
        wishes = Wishes(**_wishes(options))
        return export_keras(model, outputs, wishes, examples, calibration, read, options.seed, options.tolerance)

    return reported(options, work, [file for path in outputs for file in files_of(path)])


def _saved_files(path: Path, needs_keras: str | None) -> list[Path]:
    """Those of a model that was saved earlier. `needs_keras` names what cannot do with a frozen format."""
    if not formats.format_of(path).is_keras and needs_keras:
        raise TransplantError(f"{needs_keras} needs a trainable model: a .keras, .h5 or .py file, not {path}.")
    for file in files_of(path):
        if not os.path.exists(file):
            raise TransplantError(f"There is no file {file}.")
    return files_of(path)


def check(options: Namespace) -> str:
    if not options.model and not options.gradients:
        raise TransplantError("Name the converted file, as in: transplant check model.pth config.yaml model.keras")
    saved = _saved_files(options.model, "--gradients" if options.gradients else None) if options.model else []
    job = _job(options)
    check_destinations(report_paths(options), [*job.files, *saved], lambda _: False)

    def work() -> Report:
        verifier = built(job.attempts(), Layout(options.layout), options.nested)
        model = verifier.build.model
        if options.model:
            with closing(verifier.load(options.model)) as runner:
                verifier.check_runner(runner, str(options.model))
            model = runner.model
        else:
            verifier.check_model()
        if options.gradients:
            verifier.check_gradients(model)
        job.check_unchanged()
        return verifier.report

    return reported(options, work, [])


def restore(options: Namespace) -> str:
    saved, job = _saved_files(options.model, "restore"), _job(options)
    (output,) = _outputs(options, "tuned.pth")
    if output.suffix not in stamps.CHECKPOINT_SUFFIXES:
        raise TransplantError(f"{output} must end in one of {', '.join(stamps.CHECKPOINT_SUFFIXES)}.")
    check_destinations([output], [*job.files, *saved], lambda _: False)
    (attempt,) = job.attempts()
    from transplant.pipeline.restore.restore import restore

    return restore(job, attempt(), options.model, output)


def init(options: Namespace) -> str:
    location, colon, _ = options.source.rpartition(":")
    if not colon:
        raise TransplantError(f"Name the model as file.py:Class or package.module:name, not '{options.source}'.")
    check_destinations([options.output], [Path(name) for name in (location, *options.plugin)], lambda _: False)
    stamps.check_replaceable(options.output, options.force)
    arguments = {name: document.literal(document.load(f"[{text}]", f"--arg {name}")) for name, text in options.arg}
    arguments = {name: items[0] if len(items) == 1 else items for name, items in arguments.items()}
    inputs = _described_inputs(options)
    user_code.load_plugins(options.plugin, Path())
    source = Source(options.source, arguments)
    user_code.find(source, Path())
    from transplant.parity.plan import ValidationInputs
    from transplant.pipeline.sources.captured_from import capture_class
    from transplant.pipeline.sources.checkpoint import plan_model

    spec, notes = capture_class(
        source, lambda model: plan_model(model, inputs, _sizes(options), ValidationInputs(), Cut())
    )
    replace(spec, plugins=options.plugin).save(options.output, force=options.force)
    lines = [f"Note: {note}" for note in notes]
    return "\n".join([*lines, f"Wrote {options.output}. Next: transplant convert model.pth {options.output}"])


def inspect(options: Namespace) -> str:
    from transplant import checkpoints

    return checkpoints.describe(checkpoints.read(options.checkpoint, options.trust_pickle))


def layers(options: Namespace) -> str:
    importlib.import_module("layer_maps")  # without the whole converter, the list would be empty
    user_code.load_plugins(options.plugin, Path())
    if options.schema:
        from transplant.spec.schema import json_schema

        return json.dumps(json_schema())
    return catalogue.describe(options.name) if options.name else catalogue.overview()


def demo(options: Namespace) -> str:
    from transplant.cli.arguments import make_parser
    from transplant.demo import write_example

    accuracy = write_example(options.folder, options.force)
    words = ["convert", *(str(options.folder / name) for name in ("model.pth", "config.yaml"))]
    words += ["-o", str(options.folder / "model.keras")]
    trained = f"Trained {options.folder / 'model.py'} to {accuracy:.1%} of pixels on new shapes."
    return "\n".join([trained, f"$ transplant {' '.join(words)}", convert(make_parser().parse_args(words))])
