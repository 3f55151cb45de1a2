"""Makes a plan from a file that needs no config: a whole pickled model, TorchScript or an exported program.

Each of them holds a module, so this ends in `module.py`, like a conversion from Python. The difference is that there
may be no example, which is then drawn from the description of the inputs.
"""

from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

import torch

from transplant import checkpoints
from transplant._support.stages import internal_error
from transplant._support.torch_private import module_without_guards
from transplant.capture.module import flatten as flattening
from transplant.capture.module.prepared import PreparedModule
from transplant.errors import CheckpointError, InvalidInputs, TransplantError
from transplant.parity.plan import Plan, ValidationInputs
from transplant.reference import samples
from transplant.registry.values import Arguments
from transplant.spec.inputs import described_inputs, with_sizes
from transplant.spec.model import Cut, Input

# `torch.export` gives every dynamic size at least this range, so such a limit is none that the user has set.
_DEFAULT_MIN_SIZE = 2
_UNBOUNDED_SIZE = 2**31


def plan_model(
    model: torch.nn.Module, described: list[Arguments], sizes: dict[str, int], validation: ValidationInputs, cut: Cut
) -> Plan:
    """Captures a module on an example that is drawn from the descriptions of its inputs.

    Args:
        described: One `--input` description for each input. One without a name takes that of `forward`'s argument.
        sizes: The example's size of each dynamic axis, where that is not the default.
    """
    from transplant.pipeline.sources.module import plan_flat_module

    prepared = PreparedModule(model)
    argument_names = flattening.positional_names(prepared.model, len(described))
    fields_by_name = {}
    for argument_name, description in zip(argument_names, described, strict=True):
        name = description.get("name") or argument_name
        if name in fields_by_name:
            raise TransplantError("--input: Two inputs have the same name.")
        fields_by_name[name] = {key: value for key, value in description.items() if key != "name"}
    inputs = with_sizes(described_inputs(fields_by_name, "--input"), sizes)
    flat = flattening.from_names(prepared, list(inputs))
    flat.cut = cut
    plan = plan_on_drawn_example(
        inputs, validation.seed, lambda example: plan_flat_module(flat, example, inputs, validation)
    )
    # Validating a Keras model would show a wrong capture too, but `transplant init` builds none.
    for sample in plan.ground_truth.samples:
        if not plan.ground_truth.spec_agrees(sample):
            raise internal_error("capturing the model", f"The captured graph differs from the model on {sample.label}.")
    return plan


def plan_on_drawn_example(inputs: dict[str, Input], seed: int, plan_on: Callable[[samples.InputTensors], Plan]) -> Plan:
    """Draws an example from the inputs' description, and makes the plan with it.

    If some operator's precondition rejects that example, a second one is drawn with more cautious values.
    """
    generator = torch.Generator().manual_seed(seed + 1)  # The seed itself draws the other samples.
    try:
        return plan_on(samples.draw_example(inputs, generator))
    except InvalidInputs:
        return plan_on(samples.draw_example(inputs, generator, is_cautious=True))


def load_whole_model(path: Path, key: str | None, trust_pickle: bool) -> torch.nn.Module:
    """Loads a TorchScript file or a pickled module. `key` picks one where the file holds several."""
    if key is None:
        script = checkpoints.read_script(path, trust_pickle)
        if script is not None:
            return script
    checkpoint = checkpoints.read(path, trust_pickle)
    model = checkpoint.module if key is None else checkpoint.modules.get(key)
    if model is None:
        advice = f" Pick one of {', '.join(checkpoint.modules)} with --key." if checkpoint.modules else ""
        raise CheckpointError(
            f"{path} needs a config: transplant convert {path.name} config.yaml (`transplant init` writes one). "
            "Only an exported program (.pt2) needs none, or with --trust-pickle and --input, a TorchScript file or a "
            f"whole pickled model.{advice}"
        )
    return model


def attempts_for_exported_program(
    path: Path, trust_pickle: bool, validation: ValidationInputs, cut: Cut
) -> Iterator[Callable[[], Plan]]:
    """Returns the attempts to plan a .pt2 file, which carries its own example inputs and dynamic axes."""
    from transplant.pipeline.sources.module import plan_attempts

    program = checkpoints.read_exported_program(path, trust_pickle)
    if not program.example_inputs:
        raise CheckpointError(f"{path} holds no example inputs. Export it again, and leave `example_inputs` set.")
    shapes, bounds = _read_dynamic_axes(program)
    args, kwargs = program.example_inputs
    return plan_attempts(module_without_guards(program), args, kwargs, shapes, bounds, validation, cut)


def _read_dynamic_axes(
    program: "torch.export.ExportedProgram",
) -> tuple[list[list[int | str]], dict[str, dict[str, int]]]:
    """Returns the program's input shapes and axis bounds, as the `shapes` and `axes` that `convert` takes.

    A symbolic size is named "batch" if it is the first to be found and lies on a first axis, and `axisN` otherwise.
    """
    names: dict[Hashable, str] = {}
    bounds: dict[str, dict[str, int]] = {}

    def describe_size(axis: int, size: int | torch.SymInt) -> int | str:
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            return int(size)
        expression = size.node.expr
        name = names.setdefault(expression, "batch" if axis == 0 and not names else f"axis{len(names)}")
        value_range = program.range_constraints.get(expression)
        if value_range:
            bounds[name] = {}
            if value_range.lower > _DEFAULT_MIN_SIZE:
                bounds[name]["min"] = int(value_range.lower)
            if value_range.upper < _UNBOUNDED_SIZE:
                bounds[name]["max"] = int(value_range.upper)
        return name

    user_inputs = set(program.graph_signature.user_inputs)
    shapes = []
    for node in program.graph.nodes:
        value = node.meta.get("val")
        if node.op == "placeholder" and node.name in user_inputs and torch.is_tensor(value):
            shapes.append([describe_size(axis, size) for axis, size in enumerate(value.shape)])
    return shapes, bounds
