"""Finds example inputs that a pretrained model accepts, and makes the attempts to convert it with them.

The search is by trial: the candidates from `inputs` are combined and run until one call succeeds.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from transplant._support.notes import NoteKind, notes_of_kind
from transplant._support.patches import warnings_ignored
from transplant.capture.module.prepared import PreparedModule
from transplant.errors import CheckpointError, InternalError, UnsupportedError, first_line
from transplant.parity.plan import Plan, ValidationInputs
from transplant.pipeline.sources import module
from transplant.pipeline.sources.hub import diffusers_inputs, grids, modalities
from transplant.pipeline.sources.hub.inputs import (
    BATCH,
    CANDIDATES_BY_ARGUMENT,
    ExampleInput,
    ExampleInputs,
    features,
    images,
    mask_for,
    placeholder_token,
    text_with_image,
)
from transplant.pipeline.sources.hub.loading import Pretrained
from transplant.pipeline.sources.hub.pixels import pixels_of
from transplant.reference.samples import tiled
from transplant.spec.model import Cut

_MAX_COMBINATIONS = 40  # This limits the candidates for one set of arguments.
LazyPlan = Callable[[], Plan]  # One attempt at a conversion. It does its work when it is called.
_NO_EXAMPLE = (
    "its files do not tell such inputs. Describe them with --input, or call `transplant.convert` with an example."
)


def prepare(source: Pretrained) -> PreparedModule:
    """Switch the model to the implementations that capture best, and prepare it for capture."""
    outermost = next((part for part in source.model.modules() if hasattr(part, "set_experts_implementation")), None)
    if outermost:
        # The other implementations of a mixture of experts loop over the experts that the tokens have chosen.
        outermost.set_experts_implementation("batched_mm")
    # A prepared module restores the globals that the model reads to their values at this moment, so patch them first.
    with _without_export_workarounds(source):
        return PreparedModule(source.model)


def tensors_of(inputs: ExampleInputs) -> dict[str, torch.Tensor]:
    return {name: given.tensor for name, given in inputs.items()}


def _candidates(source: Pretrained, without: str = "") -> Iterator[ExampleInputs]:
    """Yield possible inputs, those with the most arguments first, in the order of `forward`'s parameters.

    The argument `without` is never included.
    """
    parameters = inspect.signature(source.model.forward).parameters
    if hasattr(source.model, "pretrained_cfg") and not source.config:  # timm's models name their input in many ways.
        yield from ({next(iter(parameters)): found["pixel_values"]} for found in images(source))
        return
    if source.patch_count:
        yield from grids.patch_candidates(source)
        return
    for candidate in _combined_candidates(source, list(parameters), without):
        yield {name: candidate[name] for name in parameters if name in candidate}


def _combined_candidates(source: Pretrained, parameters: list[str], without: str) -> Iterator[ExampleInputs]:
    """Yield combinations of candidates for ever smaller subsets of the arguments. Each has all required arguments."""
    left_out = {without}
    if source.text_only:
        left_out.update(filter(modalities.is_media, parameters))
    options = {
        name: list(make(source))
        for name, make in CANDIDATES_BY_ARGUMENT.items()
        if name in parameters and name not in left_out
    }
    if {"input_ids", "pixel_values"} <= options.keys():
        yield from text_with_image(source)
    masks = [name for name in parameters if name.endswith("mask") and name != "decoder_attention_mask"]
    required = [name for name in grids.required_arguments(source) if name not in masks]
    unknown = [name for name in required if name not in CANDIDATES_BY_ARGUMENT]
    if not unknown and not options:
        unknown = parameters[:1]
    options |= {name: list(features(source, name)) for name in unknown}
    for count in range(len(options), 0, -1):
        for names in itertools.combinations(options, count):
            if set(names) >= options.keys() & required:
                combinations = itertools.product(*(options[name] for name in names))
                for parts in itertools.islice(combinations, _MAX_COMBINATIONS):
                    yield from _with_and_without_mask(parts, masks[0] if masks else None)


def _with_and_without_mask(parts: Sequence[ExampleInputs], mask: str | None) -> Iterator[ExampleInputs]:
    """Merge candidates and yield the result. If it lacks `mask`, also yield it with an integer and a boolean one.

    If two parts have the same argument, the earlier one wins. The mask fits the first tensor of the last part.
    """
    merged = {name: example for part in reversed(parts) for name, example in part.items()}
    yield merged
    if mask is not None and mask not in merged:
        masked_input = next(iter(parts[-1].values()))
        for dtype in (torch.long, torch.bool):
            yield merged | {mask: mask_for(masked_input, dtype)}


def is_missing_argument_error(problem: Exception) -> bool:
    """Return whether a model has failed because it used an optional argument that was left at None.

    Python and PyTorch raise a plain AttributeError or TypeError for that, so only the message can tell.
    """
    return "NoneType" in str(problem)


def find_example(source: Pretrained, call: Callable[..., object], without: str = "") -> ExampleInputs:
    """Return the first candidate that `call` accepts as keyword arguments, in the model's float dtype.

    The argument `without` is never included.

    Raises:
        UnsupportedError: No candidate works. The message quotes the first and the last failure.
    """
    failures = []
    insufficient: set[tuple[str, ...]] = set()  # These arguments are too few, whatever their shapes.
    dtype = next((x.dtype for x in source.model.parameters() if x.is_floating_point()), torch.float32)
    for candidate in _candidates(source, without):
        if tuple(candidate) in insufficient:
            continue
        inputs = {
            name: ExampleInput(x.to(dtype) if x.is_floating_point() else x, axes)
            for name, (x, axes) in candidate.items()
        }
        try:
            with torch.no_grad(), warnings_ignored():
                call(**tensors_of(inputs))
            return inputs
        except Exception as problem:
            if is_missing_argument_error(problem):
                insufficient.add(tuple(inputs))
            failures.append(f" With {', '.join(inputs)}: {type(problem).__name__}: {first_line(problem)}")
    tried = "".join(dict.fromkeys(failures[:1] + failures[-1:]))
    if source.text_only:
        raise UnsupportedError(
            f"This {type(source.model).__name__} does not run on text alone.{tried}\nDrop --text-only."
        )
    raise UnsupportedError(
        f"The files of this {type(source.model).__name__} do not tell inputs that it takes.{tried}\n"
        "Describe them with --input, or call `transplant.convert` with an example."
    )


def shapes_of(inputs: ExampleInputs) -> list[list[int | str]]:
    """Return each input's shape with names for its dynamic axes. A first axis of size `BATCH` is named "batch"."""
    shapes = []
    for tensor, axes in inputs.values():
        names = {0: "batch", **axes} if tensor.shape[:1] == (BATCH,) else axes
        shapes.append([names.get(axis, size) for axis, size in enumerate(tensor.shape)])
    return shapes


def _with_sizes(inputs: ExampleInputs, sizes: Mapping[str, int]) -> ExampleInputs:
    """Tile or cut the example along its dynamic axes to the sizes that `--size` gives."""
    shapes = dict(zip(inputs, shapes_of(inputs), strict=True))
    unknown = sizes.keys() - {axis for shape in shapes.values() for axis in shape}
    if unknown:
        raise CheckpointError(f"--size: There is no dynamic axis '{unknown.pop()}'. The inputs are {shapes}.")
    resized = {}
    for name, (x, axes) in inputs.items():
        shape = [sizes.get(str(axis), size) for axis, size in zip(shapes[name], x.shape, strict=True)]
        resized[name] = ExampleInput(tiled(x, shape), axes)
    return resized


def _fixed_arguments(source: Pretrained) -> dict[str, bool]:
    """Return the arguments of `forward` that are not tensors. They switch off the key-value cache."""
    return {"use_cache": False} if "use_cache" in inspect.signature(source.model.forward).parameters else {}


def forward_example(source: Pretrained, prepared: PreparedModule) -> ExampleInputs:
    """Return inputs that the model's `forward` accepts. Whatever the trial calls change is rolled back."""

    def call(**given: torch.Tensor) -> None:
        with prepared.applied(as_given=True), prepared.rolled_back():
            source.model(**given, **_fixed_arguments(source))

    return find_example(source, call)


def attempts(
    source: Pretrained, sizes: Mapping[str, int], validation_inputs: ValidationInputs, cut: Cut, method: str = "forward"
) -> Iterator[LazyPlan]:
    """Yield the attempts to convert `forward`: with all axes dynamic, then with the batch alone, and then with none.

    `sizes` holds the example's sizes from `--size`. For an autoencoder of diffusers, `method` may name one half.
    """
    if method != "forward":
        diffusers_inputs.keep_one_half(source, method)
    if source.is_diffusers:
        prepared = prepare(source)
        for call in diffusers_inputs.example_calls(source, prepared, sizes):
            ways = module.plan_attempts(prepared, (), call.keywords, call.shapes, call.axes, validation_inputs, cut)
            yield from with_weight_checks(source, ways)
        return
    sizes = grids.fix_grid(source, sizes)
    modalities.leave_out_image_features(source)
    prepared = prepare(source)
    inputs = forward_example(source, prepared)
    modalities.check_nothing_is_dropped(source, inputs, _NO_EXAMPLE)
    all_dynamic = shapes_of(inputs)
    example = tensors_of(_with_sizes(inputs, sizes))
    keywords = example | _fixed_arguments(source)
    tried = []
    for shapes in (all_dynamic, _fix_axes(all_dynamic, example, keep="batch"), _fix_axes(all_dynamic, example)):
        if shapes not in tried:
            tried.append(shapes)
            yield from with_weight_checks(
                source, module.plan_attempts(prepared, (), keywords, shapes, {}, validation_inputs, cut)
            )


def _fix_axes(
    shapes: list[list[int | str]], example: dict[str, torch.Tensor], keep: str | None = None
) -> list[list[int | str]]:
    """Replace every dynamic axis in the shapes, except `keep`, by its size in the example."""
    return [
        [axis if axis == keep else size for axis, size in zip(shape, x.shape, strict=True)]
        for shape, x in zip(shapes, example.values(), strict=True)
    ]


@contextlib.contextmanager
def _without_export_workarounds(source: Pretrained) -> Iterator[None]:
    """Make `is_torchdynamo_exporting()` false in the model's source files.

    When it is true, some models replace an operator that other exporters lack by hundreds of simple steps.
    transplant does better with the operator itself.
    """
    namespaces = [vars(inspect.getmodule(kind) or torch) for kind in set(map(type, source.model.modules()))]
    with contextlib.ExitStack() as patches:
        for names in namespaces:
            # A file that uses both functions needs to tell export from torch.compile, so it keeps the true answer.
            if "is_torchdynamo_exporting" in names and "is_torchdynamo_compiling" not in names:
                patches.callback(names.update, is_torchdynamo_exporting=names["is_torchdynamo_exporting"])
                names["is_torchdynamo_exporting"] = lambda: False
        yield


def with_weight_checks(source: Pretrained, lazy_plans: Iterable[LazyPlan], prefix: str = "") -> Iterator[LazyPlan]:
    """Wrap each attempt so that it refuses missing weights, and adds the model's notes and image normalization.

    transformers leaves a weight that the files lack at its random initial value, and goes on. That is an error
    only if the captured graph uses the weight.

    Args:
        source: The model.
        lazy_plans: The attempts.
        prefix: What precedes the model's keys in the captured module, if that wraps the model.
    """

    def checked(attempt: LazyPlan) -> Plan:
        try:
            with _without_export_workarounds(source):
                plan = attempt()
        except UnsupportedError as problem:
            if isinstance(problem, InternalError) or source.text_only or placeholder_token(source) is None:
                raise
            raise UnsupportedError(f"{problem}\n{modalities.TEXT_ONLY_ADVICE}") from problem
        used = {key for bound in plan.program.modules.values() for key in bound.keys.values()}
        missing = [key for key in source.missing_keys if prefix + key in used]
        if missing:
            raise CheckpointError(
                f"The model's files lack {len(missing)} of the weights that {type(source.model).__name__} uses, such "
                f"as '{missing[0]}'. Check 'architectures' in its config.json."
            )
        image_inputs = [name for name, described in plan.spec.inputs.items() if len(described.shape) == 4]
        pixels = pixels_of(source) if image_inputs else None
        notes = notes_of_kind(NoteKind.SOURCE, source.notes) + plan.notes
        return replace(plan, notes=notes, pixels={image_inputs[0]: pixels} if pixels else {})

    return (functools.partial(checked, attempt) for attempt in lazy_plans)
