"""Makes a plan from a checkpoint and a config, and from the model's class where the config names one.

What is built, and what it is validated against, depends on the config:

| The config has | The graph is | The reference is |
|---|---|---|
| layers alone | its layers | those layers, run in PyTorch |
| a `source` and layers | its layers | the class |
| a `source` and no layers | captured from the class | the class |
| `captured_from`, with unedited layers | captured from the class again | the class |
| `captured_from`, with edited layers | its layers | the class |
| `captured_from`, with an optional class that is absent | its layers | those layers, run in PyTorch |

Unedited layers are captured again because `transplant init` saw only an untrained model (see `captured_from.py`).
"""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from transplant import checkpoints
from transplant._support.notes import Note, NoteKind, notes_of_kind
from transplant.capture.module import flatten as flattening
from transplant.capture.state.discover import discover_state
from transplant.checkpoints import Checkpoint, Weights
from transplant.checkpoints.accounting import matches_pattern
from transplant.checkpoints.messages import listed
from transplant.errors import CheckpointError, SpecError
from transplant.ir import Graph, walk_nodes
from transplant.parity.capture_checks.float_types import check_original_precision
from transplant.parity.plan import Plan, ValidationInputs, make_plan
from transplant.pipeline.sources import user_code
from transplant.pipeline.sources.described import failures_explained, plan_on_drawn_example
from transplant.pipeline.sources.model_class import ClassLoader
from transplant.pipeline.sources.risky_defaults import warn_about_risky_defaults
from transplant.reference import binding, samples
from transplant.spec.digest import architecture_digest
from transplant.spec.model import CapturedFrom, Cut, Input, Output, Source, Spec, next_of
from transplant.spec.output_selection import keep_outputs

_log = logging.getLogger("transplant")


@dataclass
class ExpandedConfig:
    """A config that has been read and checked.

    Attributes:
        graph: The expanded layers, with all their outputs. It is None where the spec has a `source` and no layers.
        is_as_captured: Whether the layers are still as `transplant init` wrote them.
    """

    spec: Spec
    graph: Graph | None
    is_as_captured: bool

    @property
    def forward_inputs(self) -> dict[str, Input]:
        """The inputs that the model's `forward` takes, which leaves out the state."""
        return {name: described for name, described in self.spec.inputs.items() if name not in self.spec.state}

    @property
    def forward_outputs(self) -> dict[str, Output]:
        """The outputs that the model's `forward` returns, which leaves out the next state."""
        return _outputs_without_state(self.spec)


def plan_config(
    path: Path, config: ExpandedConfig, key: str | None, trust_pickle: bool, validation: ValidationInputs, cut: Cut
) -> Plan:
    """Reads the checkpoint at `path`, and makes the plan in the way that the config calls for."""
    _log.info("Reading %s", path.name)  # `restore` reads its new checkpoint from a temporary folder.
    return _ConfigPlanner(checkpoints.read(path, trust_pickle), config, key, validation, cut).plan()


class _ConfigPlanner:
    """Holds what all the ways of planning from a config need. `plan` chooses among them."""

    def __init__(
        self, checkpoint: Checkpoint, config: ExpandedConfig, key: str | None, validation: ValidationInputs, cut: Cut
    ) -> None:
        self._checkpoint = checkpoint
        self._config = config
        self._spec = config.spec
        self._key = key
        self._validation = validation
        self._cut = cut
        self._notes: list[Note] = []  # These are about the class and the weights, and come first in the report.

    def plan(self) -> Plan:
        spec = self._spec
        if spec.source:
            flat = self._load_class(spec.source)
            with failures_explained(flat, self._config.forward_inputs, spec.source.call):
                plan = self._plan_written_layers(flat) if self._config.graph else self._plan_by_capture(flat)
        elif spec.captured_from and self._can_import(spec.captured_from):
            plan = self._plan_with_captured_class(spec.captured_from)
        else:
            plan = self._plan_without_class()
        plan.notes = [*self._notes, *plan.notes]
        return plan

    def _can_import(self, origin: CapturedFrom) -> bool:
        """Returns whether the class that the config was captured from is here. It raises if the config needs it."""
        user_code.add_to_import_path(Path.cwd())  # `init` imported the class from the current folder.
        try:
            user_code.find_model(origin, self._spec.folder)
        except user_code.UserCodeNotFound as problem:
            if not origin.optional:
                raise SpecError(
                    f"{self._spec.path} needs {origin.model}, which it was captured from. {problem}\nThat class "
                    "computes values from its weights, and the config contains the values of an untrained model. Put "
                    "the class at the path under 'captured_from', or correct that path."
                ) from problem
            text = f"The config is converted without {origin.model}, which it was captured from. {problem}"
            self._notes.append(Note(NoteKind.SOURCE, text))
            return False
        return True

    def _load_class(self, source: Source, unused: Sequence[str] = ()) -> flattening.FlatModule:
        """Builds the class and loads the checkpoint into it. The checkpoint may lack tensors that match `unused`."""
        loader = ClassLoader(
            instantiate=functools.partial(user_code.instantiate, source, self._spec.folder),
            name=source.model,
            checkpoint=self._checkpoint,
            key=self._key,
            tied=self._spec.tied,
            ignore=self._spec.ignore,
            unused=unused,
        )
        model, notes = loader.load()
        self._notes += notes
        return flattening.from_names(model, list(self._config.forward_inputs), source.call)

    def _plan_with_captured_class(self, origin: CapturedFrom) -> Plan:
        """Loads the class of a config that `init` wrote. It is captured again, unless the layers were edited."""
        try:
            flat = self._load_class(origin, unused=self._spec.ignore if origin.optional else ())
        except CheckpointError as problem:
            raise CheckpointError(
                f"{problem}\nThe model is {origin.model}, built with the 'args' of 'captured_from' in "
                f"{self._spec.path}. If the checkpoint was trained with other arguments, give them to "
                "`transplant init` with --arg."
            ) from problem
        if self._config.is_as_captured:
            with failures_explained(flat, self._config.forward_inputs, origin.call):
                plan = self._plan_by_capture(flat)
            if not self._cut.outputs:  # A spec that is cut short no longer describes the class.
                digest = architecture_digest(plan.spec)
                plan.spec = replace(plan.spec, captured_from=replace(origin, digest=digest))
            return plan
        if origin.optional:
            advice = "If the edits are meant to change the results, remove 'captured_from' from the config."
        else:
            advice = (
                "The layers contain values of an untrained model. To change the model, edit the class and run `init` "
                "again."
            )
        text = (
            "The layers were edited after `init` wrote them, so they are built as written and checked against "
            f"{origin.model}. {advice}"
        )
        self._notes.append(Note(NoteKind.SOURCE, text))
        return self._plan_written_layers(flat)

    def _plan_without_class(self) -> Plan:
        """Plans the config's own layers, with weights straight from the checkpoint, and with no original to run."""
        spec, graph = self._cut_graph()
        weights = self._checkpoint.select(binding.needed_keys(graph), self._key, binding.transposed_keys(graph))
        extra_state = self._checkpoint.extra_state_keys(weights)
        unapplied = [key for key in extra_state if not any(matches_pattern(pattern, key) for pattern in spec.ignore)]
        if unapplied:
            raise CheckpointError(
                f"{self._checkpoint.path} contains the extra state {listed(unapplied)}, which only the model's class "
                "can apply. Name the class as 'source' in the config. If the layers already reflect that state, add "
                f"`ignore: [{unapplied[0]!r}]` to the config."
            )
        # The accounting of tensors would report a pattern for extra state as one that matches nothing.
        tensor_patterns = [
            pattern
            for pattern in spec.ignore
            if matches_pattern(pattern, *weights) or not matches_pattern(pattern, *extra_state)
        ]
        plan = self._plan_graph(replace(spec, ignore=tensor_patterns), graph, weights, original=None)
        self._notes += notes_of_kind(NoteKind.WEIGHTS, weights.notes)
        if not self._validation.references and not spec.captured_from:
            self._notes += warn_about_risky_defaults(plan.program.all_nodes)
        return replace(plan, spec=spec)

    def _plan_written_layers(self, flat: flattening.FlatModule) -> Plan:
        """Plans the config's own layers, with the weights of the loaded class, and with that class as the original."""
        flat.cut = self._cut_in_class_names(flat)
        spec, graph = self._cut_graph()
        with flat.prepared.applied():
            weights = Weights(flat.prepared.weights())
            if spec.state:
                self._lift_declared_state(flat)
        plan = self._plan_graph(spec, graph, weights, flat)
        self._notes += notes_of_kind(NoteKind.PRECISION, check_original_precision(plan.ground_truth, None))
        return plan

    def _plan_graph(self, spec: Spec, graph: Graph, weights: Weights, original: flattening.FlatModule | None) -> Plan:
        def plan_on(example: samples.InputTensors) -> Plan:
            return make_plan(spec, graph, weights, example, original, self._validation)

        return plan_on_drawn_example(spec.inputs, self._validation.seed, plan_on)

    def _lift_declared_state(self, flat: flattening.FlatModule) -> None:
        """Turns the class's state into inputs and outputs, and checks that the config declares the same state."""
        from transplant.pipeline.sources.module import plan_flat_module

        inputs = self._config.forward_inputs
        example = self._draw_example()
        declared = list(self._spec.state)
        found = list(discover_state(flat, inputs, example, self._validation.seed).inputs)[len(inputs) :]
        if found != declared:  # State that only rare inputs write shows in a trace alone.
            found = list(plan_flat_module(flat, example, inputs, self._validation).spec.state)
        if found != declared:
            raise SpecError(f"The state of the model's class is {found}, but the config's is {declared}.")

    def _plan_by_capture(self, flat: flattening.FlatModule) -> Plan:
        """Captures the loaded class, and applies what the config says about anything but the layers."""
        from transplant.pipeline.sources.module import plan_flat_module

        spec = self._spec
        inputs = self._config.forward_inputs
        flat.cut = self._cut_in_class_names(flat) if self._cut.outputs else self._cut
        plan = plan_on_drawn_example(
            inputs, self._validation.seed, lambda example: plan_flat_module(flat, example, inputs, self._validation)
        )
        binding.check_frozen_patterns(spec, plan.weights)
        frozen_in_class = plan.spec.frozen
        if self._config.graph:
            self._rename_outputs(plan, dict(zip(flat.cut.outputs, self._cut.outputs, strict=True)))
            # The config decides which tensors are frozen, except for those that its own layers do not read.
            layer_names = {node.name for node in walk_nodes(self._config.graph.nodes)}
            unread = [key for key in plan.weights if layer_names.isdisjoint((key, key.rpartition(".")[0]))]
            frozen_in_class = [pattern for pattern in frozen_in_class if matches_pattern(pattern, *unread)]
        plan.spec = replace(plan.spec, frozen=frozen_in_class + spec.frozen, plugins=spec.plugins, path=spec.path)
        return plan

    def _rename_outputs(self, plan: Plan, selected: dict[str, str]) -> None:
        """Gives the captured outputs the config's names and layouts.

        Args:
            selected: For each output that `--outputs` picked, the class's name and the user's. It is empty without that
                option, and all outputs are then matched by position.
        """
        config_outputs = self._config.forward_outputs
        new_names = selected
        if not selected:
            captured = list(_outputs_without_state(plan.spec))
            if len(captured) != len(config_outputs):
                raise SpecError(
                    f"With this checkpoint the model's class has {len(captured)} outputs, but {self._spec.path} has "
                    f"{len(config_outputs)}. Run `transplant init` again, or name the class as 'source' in a config "
                    "without layers."
                )
            new_names = dict(zip(captured, config_outputs, strict=True))
        outputs = {new_names.get(name, name): output for name, output in plan.spec.outputs.items()}
        for name in outputs.keys() & config_outputs.keys():
            outputs[name] = replace(outputs[name], layout=config_outputs[name].layout)
        plan.spec.outputs = outputs
        graph = plan.program.graph
        graph.outputs = dict(zip(outputs, graph.outputs.values(), strict=True))

    def _cut_in_class_names(self, flat: flattening.FlatModule) -> Cut:
        """Returns which of the class's outputs are wanted, under the class's own names.

        The config may have renamed the outputs, or left some out, and the user's `--outputs` use the config's names.
        """
        cut = self._cut
        config_names = list(self._config.forward_outputs)
        if not config_names or not (cut.outputs or self._spec.captured_from):
            return cut
        inputs = self._config.forward_inputs
        with flat.prepared.applied():
            observed = discover_state(flat, inputs, self._draw_example(), self._validation.seed)
        flat.lifted_state = None  # The run was only for the names.
        class_names = flattening.output_names(observed.results, [])
        state_count = len(observed.inputs) - len(inputs)
        class_names = class_names[: len(class_names) - state_count]

        if not set(config_names) <= set(class_names):  # They have been renamed, so they are matched by position.
            to_class_name = dict(zip(config_names, class_names, strict=False))
            return replace(cut, outputs=tuple(to_class_name.get(name, name) for name in cut.outputs))
        if cut.outputs or config_names == class_names:
            return cut
        return replace(cut, outputs=tuple(config_names))

    def _cut_graph(self) -> tuple[Spec, Graph]:
        """Returns copies of the config's spec and graph, with only the outputs that the user has asked for."""
        assert self._config.graph
        spec = replace(self._spec)
        graph = replace(self._config.graph)
        if self._cut.outputs:
            keep_outputs(spec, graph, self._cut.outputs)
        return spec, graph

    def _draw_example(self) -> samples.InputTensors:
        return samples.draw_example(self._config.forward_inputs, torch.Generator().manual_seed(self._validation.seed))


def _outputs_without_state(spec: Spec) -> dict[str, Output]:
    next_state = set(map(next_of, spec.state))
    return {name: output for name, output in spec.outputs.items() if name not in next_state}
