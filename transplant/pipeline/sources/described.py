"""Makes a plan for a module whose inputs are described, by `--input` or by a config, so that the example is drawn.

If the model fails on that example, the user has seen neither the tensors nor the call. So the error says what they
were, and which flag changes them.
"""

import ast
import contextlib
import inspect
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from transplant.capture.module import calling, normalize
from transplant.capture.module import flatten as flattening
from transplant.errors import ExampleRejected, InvalidInputs, TransplantError, did_you_mean
from transplant.parity.plan import Plan, ValidationInputs
from transplant.pipeline.sources.user_code import advice_on_option
from transplant.reference import samples
from transplant.registry.values import Arguments
from transplant.spec.inputs import described_inputs, with_sizes
from transplant.spec.model import PIXEL_RANGE, Cut, Input, ModelCall, axis_sizes
from transplant.spec.options import MissingOption


@dataclass(frozen=True)
class DescribedCall:
    """What the command line says about a model's call.

    Attributes:
        inputs: One `--input` description for each input. One without a name takes that of the method's argument.
        sizes: The example's size of each dynamic axis, where that is not the default.
        pixel_preprocessing: Takes the inputs' shapes by name, and returns a config's `preprocess` for the images.
    """

    inputs: list[Arguments]
    sizes: dict[str, int] = field(default_factory=dict)
    call: ModelCall = field(default_factory=ModelCall)
    pixel_preprocessing: Callable[[dict[str, list[int | str]]], dict[str, Arguments]] = lambda shapes: {}


def plan_model(model: torch.nn.Module, described: DescribedCall, validation: ValidationInputs, cut: Cut) -> Plan:
    """Captures a module on an example that is drawn from the descriptions of its inputs."""
    from transplant.pipeline.sources.module import plan_flat_module

    model = normalize.unwrap_and_check(model)
    names = _name_inputs(model, described)
    fields = {
        name: {key: value for key, value in one.items() if key != "name"}
        for name, one in zip(names, described.inputs, strict=True)
    }
    for name, preprocess in described.pixel_preprocessing({name: one["shape"] for name, one in fields.items()}).items():
        fields[name] |= {"preprocess": preprocess, "range": fields[name].get("range") or PIXEL_RANGE}
    inputs = with_sizes(described_inputs(fields, "--input"), described.sizes)
    flat = flattening.from_names(model, names, described.call)
    flat.cut = cut
    with failures_explained(flat, inputs, described.call):
        return plan_on_drawn_example(
            inputs, validation.seed, lambda example: plan_flat_module(flat, example, inputs, validation)
        )


def _name_inputs(model: torch.nn.Module, described: DescribedCall) -> list[str]:
    """Returns each input's name. One that has none takes the first argument that nothing else gives a value."""
    call = described.call
    given = [one["name"] for one in described.inputs if one.get("name")]
    if len(set(given)) < len(given):
        raise TransplantError("--input: Two inputs have the same name.")
    taken = {name.partition(".")[0] for name in (*given, *call.constants, *call.recurrent)}
    in_order = calling.positional_names(model, len(described.inputs) + len(taken), call.method)
    parameters = calling.signature_of(model, call.method).parameters
    if any(calling.argument_of(name, given) not in parameters for name in given):  # They then go by position.
        names = [one.get("name") or name for one, name in zip(described.inputs, in_order, strict=False)]
    else:
        free = (name for name in in_order if name not in taken)
        names = [one.get("name") or next(free) for one in described.inputs]
    if not calling.NamedArguments(model, names, call).is_by_keyword:
        for name, argument in zip(names, in_order, strict=False):
            if calling.argument_of(name, names) in parameters and name != argument:
                raise TransplantError(
                    f"--input: '{name}' would be passed as '{argument}', because another input is not named like an "
                    f"argument of {call.method}({', '.join(parameters)}). Name every input like its argument."
                )
            hint = did_you_mean(name, parameters.keys() - {*names})
            if hint and name != argument and not did_you_mean(name, [argument]):
                raise TransplantError(
                    f"--input: {call.method}({', '.join(parameters)}) has no argument '{name}', so that input would be "
                    f"passed as '{argument}'.{hint}"
                )
    return names


def plan_on_drawn_example(inputs: dict[str, Input], seed: int, plan_on: Callable[[samples.InputTensors], Plan]) -> Plan:
    """Draws an example from the inputs' description, and makes the plan with it.

    If some operator's precondition rejects that example, a second one is drawn with more cautious values.
    """
    generator = torch.Generator().manual_seed(seed + 1)  # The seed itself draws the other samples.
    try:
        return plan_on(samples.draw_example(inputs, generator))
    except InvalidInputs:
        return plan_on(samples.draw_example(inputs, generator, is_cautious=True))


@contextlib.contextmanager
def failures_explained(flat: flattening.FlatModule, inputs: dict[str, Input], call: ModelCall) -> Iterator[None]:
    """Adds advice to the error for a model that fails on its drawn example."""
    try:
        yield
    except ExampleRejected as problem:
        cause = problem.__cause__ or problem
        is_constant = isinstance(cause, MissingOption) and cause.path.partition(".")[0] in call.constants
        advice = _advice_on_missing_item(flat, inputs, cause)
        if isinstance(cause, NotImplementedError) and not _has_forward(calling.find_method(flat.model, flat.method)):
            advice = "Name the method or the submodule that computes the results with --method."
        advice = advice or advice_on_option(cause, "--constant" if is_constant else "--arg") or _general_advice(inputs)
        raise ExampleRejected(f"{problem}\n{advice}") from cause


def _has_forward(method: object) -> bool:
    """Returns False for a module that only holds others, or whose class calls its method something else."""
    return not isinstance(method, torch.nn.Module) or type(method).forward is not torch.nn.Module.forward


def _advice_on_missing_item(flat: flattening.FlatModule, inputs: dict[str, Input], cause: BaseException) -> str:
    """Says how to give an item of a dict argument, if the model has missed one or was given a tensor for the dict."""
    if isinstance(cause, MissingOption):
        is_input = cause.path.partition(".")[0] in {name.partition(".")[0] for name in inputs}
        missing = [cause.path] if is_input else []
    else:
        missing = [item for item in _items_read(flat) if item.partition(".")[0] in inputs]
    if not missing:
        return ""
    flags = " ".join(f"--input {name}=SHAPE" for name in missing)
    return (
        f"'{missing[0].partition('.')[0]}' is a dict. Give its tensors as in {flags}, and its other items with "
        f"--constant {missing[0]}=VALUE."
    )


def _items_read(flat: flattening.FlatModule) -> list[str]:
    """Returns "data.image" for each `data["image"]` in the source of the model's method."""
    method = calling.find_method(flat.model, flat.method)
    try:
        source = inspect.getsource(method.forward if isinstance(method, torch.nn.Module) else method)
        tree = ast.parse(textwrap.dedent(source))
    except (OSError, TypeError, SyntaxError):
        return []
    items = []
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=str(key)), ctx=ast.Load()):
                items.append(f"{name}.{key}")
    return sorted(set(items))


def _general_advice(inputs: dict[str, Input]) -> str:
    """Describes the example, and names the flags that change it."""
    example = ", ".join(f"{name} {tuple(one.example)} {one.dtype}" for name, one in inputs.items())
    sizes = ",".join(f"{axis}={size}" for axis, size in axis_sizes(inputs).items())
    about_sizes = ""
    if sizes:
        about_sizes = (
            f" --size {sizes} sets the sizes of the dynamic axes. If the model takes only some sizes, say which, as in "
            f"--axis {list(axis_sizes(inputs))[-1]}:multiple_of=16."
        )
    return (
        f"The example inputs are random tensors: {example}.{about_sizes} --input NAME=SHAPE:DTYPE:LOW..HIGH sets the "
        "shape, the dtype and the range of an input, as 'inputs' does in a config. An argument that is not a tensor "
        "needs --constant."
    )
