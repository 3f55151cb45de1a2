"""Finds an example that a pretrained model takes, and the ways to convert it."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import torch

from transplant._support.patches import warnings_ignored
from transplant.capture.module.prepared import PreparedModule
from transplant.errors import CheckpointError, InternalError, UnsupportedError, first_line
from transplant.parity.plan import Plan, ValidationInputs
from transplant.pipeline.sources import module
from transplant.pipeline.sources.hub import grids, modalities
from transplant.pipeline.sources.hub.inputs import (
    BATCH,
    KINDS,
    Given,
    Inputs,
    features,
    images,
    mask_for,
    placeholder_token,
    text_with_picture,
)
from transplant.pipeline.sources.hub.loading import Pretrained
from transplant.pipeline.sources.hub.pixels import pixels_of
from transplant.reference.samples import tiled
from transplant.spec.model import Cut

_MAX_TRIES = 40  # for one set of arguments
Attempt = Callable[[], Plan]
_NO_EXAMPLE = (
    "its files do not tell such inputs. Describe them with --input, or call `transplant.convert` with an example."
)


def prepare(source: Pretrained) -> PreparedModule:
    if whole := next((part for part in source.model.modules() if hasattr(part, "set_experts_implementation")), None):
        whole.set_experts_implementation("batched_mm")  # the one without a loop over the experts that were hit
    with _without_export_forms(source):  # a loan puts the globals that the model reads back as it found them
        return PreparedModule(source.model)


def tensors_of(inputs: Inputs) -> dict[str, torch.Tensor]:
    return {name: given.tensor for name, given in inputs.items()}


def _candidates(source: Pretrained, without: str = "") -> Iterator[Inputs]:
    parameters = inspect.signature(source.model.forward).parameters
    if hasattr(source.model, "pretrained_cfg") and not source.config:  # timm's have no convention for the name
        yield from ({next(iter(parameters)): found["pixel_values"]} for found in images(source))
        return
    if source.patches:
        yield from grids.patches(source)
        return
    masks = [name for name in parameters if name.endswith("mask") and name != "decoder_attention_mask"]
    left_out = {without, *(filter(modalities.is_media, parameters) if source.text_only else ())}
    kinds = {name: list(make(source)) for name, make in KINDS.items() if name in parameters and name not in left_out}
    if {"input_ids", "pixel_values"} <= kinds.keys():
        yield from ({name: one[name] for name in parameters if name in one} for one in text_with_picture(source))
    required = [name for name in grids.required(source) if name not in masks]
    unknown = [name for name in required if name not in KINDS] or [*parameters][: not kinds]
    kinds |= {name: list(features(source, name)) for name in unknown}
    for count in range(len(kinds), 0, -1):
        for some in (some for some in itertools.combinations(kinds, count) if set(some) >= kinds.keys() & required):
            for chosen in itertools.islice(itertools.product(*(kinds[name] for name in some)), _MAX_TRIES):
                found = {name: given for part in reversed(chosen) for name, given in part.items()}
                masked = [
                    found | {name: mask_for(next(iter(chosen[-1].values())), dtype)}
                    for name in masks[:1]
                    for dtype in (torch.long, torch.bool)
                    if name not in found
                ]
                yield from ({name: one[name] for name in parameters if name in one} for one in (found, *masked))


def found_example(source: Pretrained, call: Callable[..., object], without: str = "") -> Inputs:
    """The fullest candidate that `call` takes, as keywords."""
    problems, lacking = [], set[str]()
    dtype = next((x.dtype for x in source.model.parameters() if x.is_floating_point()), torch.float32)
    for candidate in (one for one in _candidates(source, without) if str([*one]) not in lacking):
        inputs = {
            name: Given(x.to(dtype) if x.is_floating_point() else x, axes) for name, (x, axes) in candidate.items()
        }
        try:
            with torch.no_grad(), warnings_ignored():
                call(**tensors_of(inputs))
            return inputs
        except Exception as problem:
            if "NoneType" in str(problem):  # no other shape will supply an argument
                lacking.add(str([*inputs]))
            problems.append(f" With {', '.join(inputs)}: {type(problem).__name__}: {first_line(problem)}")
    tried = "".join(dict.fromkeys(problems[:1] + problems[-1:]))
    if source.text_only:
        raise UnsupportedError(
            f"This {type(source.model).__name__} does not run on text alone.{tried}\nDrop --text-only."
        )
    raise UnsupportedError(
        f"The files of this {type(source.model).__name__} do not tell inputs that it takes.{tried}\n"
        "Describe them with --input, or call `transplant.convert` with an example."
    )


def shapes_of(inputs: Inputs) -> list[list[int | str]]:
    return [
        [axes.get(axis, "batch" if not axis and size == BATCH else size) for axis, size in enumerate(x.shape)]
        for x, axes in inputs.values()
    ]


def _resized(inputs: Inputs, sizes: Mapping[str, int]) -> Inputs:
    shapes = dict(zip(inputs, shapes_of(inputs), strict=True))
    if unknown := sizes.keys() - {axis for shape in shapes.values() for axis in shape}:
        raise CheckpointError(f"--size: There is no dynamic axis '{unknown.pop()}'. The inputs are {shapes}.")
    return {
        name: Given(
            tiled(x, [sizes.get(str(axis), size) for axis, size in zip(shapes[name], x.shape, strict=True)]), axes
        )
        for name, (x, axes) in inputs.items()
    }


def _settled(source: Pretrained) -> dict[str, bool]:
    return {"use_cache": False} if "use_cache" in inspect.signature(source.model.forward).parameters else {}


def forward_example(source: Pretrained, prepared: PreparedModule) -> Inputs:
    def call(**given: torch.Tensor) -> None:
        with prepared.applied(as_given=True), prepared.rolled_back():
            source.model(**given, **_settled(source))

    return found_example(source, call)


def attempts(source: Pretrained, sizes: Mapping[str, int], evidence: ValidationInputs, cut: Cut) -> Iterator[Attempt]:
    """With all axes dynamic, then the batch alone, then none."""
    sizes = grids.fix_grid(source, sizes)
    modalities.leave_out_picture_features(source)
    inputs, fixed = forward_example(source, prepared := prepare(source)), _settled(source)
    modalities.check_nothing_is_dropped(source, inputs, _NO_EXAMPLE)
    shapes, example = shapes_of(inputs), tensors_of(_resized(inputs, sizes))
    ways = []
    for kept in (None, "batch", ""):
        way = [
            [axis if kept in (None, axis) else size for axis, size in zip(shape, x.shape, strict=True)]
            for shape, x in zip(shapes, example.values(), strict=True)
        ]
        if way not in ways:
            ways.append(way)
            yield from accounted(source, module.attempts(prepared, (), example | fixed, way, {}, evidence, cut))


@contextlib.contextmanager
def _without_export_forms(source: Pretrained) -> Iterator[None]:
    """For exporters that lack an operator, models spell it out in hundreds of steps. We take the operator."""
    files = [vars(inspect.getmodule(kind) or torch) for kind in set(map(type, source.model.modules()))]
    with contextlib.ExitStack() as patches:
        for names in files:
            # Where it asks both, export has to be told from the compiler.
            if "is_torchdynamo_exporting" in names and "is_torchdynamo_compiling" not in names:
                patches.callback(names.update, is_torchdynamo_exporting=names["is_torchdynamo_exporting"])
                names["is_torchdynamo_exporting"] = lambda: False
        yield


def accounted(source: Pretrained, ways: Iterable[Attempt], prefix: str = "") -> Iterator[Attempt]:
    """transformers fills a weight that the files lack with noise, and goes on."""

    def checked(attempt: Attempt) -> Plan:
        try:
            with _without_export_forms(source):
                plan = attempt()
        except UnsupportedError as problem:
            if isinstance(problem, InternalError) or source.text_only or placeholder_token(source) is None:
                raise
            raise UnsupportedError(f"{problem}\n{modalities.TEXT_ONLY_ADVICE}") from problem
        used = {key for bound in plan.program.modules.values() for key in bound.keys.values()}
        if noise := [key for key in source.missing if prefix + key in used]:
            raise CheckpointError(
                f"The model's files lack {len(noise)} of the weights that {type(source.model).__name__} uses, such as "
                f"'{noise[0]}'. Check 'architectures' in its config.json."
            )
        pictures = [name for name, one in plan.spec.inputs.items() if len(one.shape) == 4]
        pixels = pixels_of(source) if pictures else None
        return replace(plan, notes=source.notes + plan.notes, pixels={pictures[0]: pixels} if pixels else {})

    return (functools.partial(checked, attempt) for attempt in ways)
