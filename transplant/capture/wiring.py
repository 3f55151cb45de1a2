"""Writes a run of records as a spec's layers, with no more names and `inputs` than they need."""

import itertools
import re
from collections import defaultdict
from typing import Any

from transplant import registry
from transplant.capture.records import Data, Handle, Record, SizeText
from transplant.nested import as_list, map_leaves
from transplant.registry import takes_list
from transplant.spec import calls
from transplant.spec.model import PREVIOUS, SKIPPED, Layer


def escaped(text: str) -> str:
    return text.replace("$", "$$")


def relative(path: str, prefix: str) -> str | None:
    """The path inside that module ("" for the module itself), or None for one outside it."""
    if not prefix or path == prefix:
        return path[len(prefix) :]
    return path[len(prefix) + 1 :] if path.startswith(prefix + ".") else None


def _is_source(record: Record) -> bool:
    return record.block_inputs is None and not registry.find(record.type).mapping.tensor_parameters


class Wiring:
    """`layers` for the records, and `outputs`: the names of the given results, or None for the last layer's."""

    def __init__(
        self, records: list[Record], prefix: str, inputs: dict[Handle, str], results: list[Handle], reserved: set[str]
    ) -> None:
        self.prefix, self.names = prefix, dict(inputs)
        self.taken = {PREVIOUS, SKIPPED, *reserved, *inputs.values()}
        self.numbers: dict[str, int] = defaultdict(int)
        self.planned = {relative(it.name, prefix) for it in records if it.name}
        readers: dict[Handle | None, set[Record]] = defaultdict(set)
        for record in records:
            for handle in record.reads():
                readers[handle].add(record)
        chain = [record for record in records if not _is_source(record)]
        following = dict(itertools.pairwise(chain))
        returns_last = bool(prefix and chain) and chain[-1].outputs == results and len(results) == 1
        self.previous: Handle | None = next(iter(inputs), None)
        self.layers = []
        for record in records:
            first, is_source = record.outputs[0], _is_source(record)
            only_next_reads = readers[first] <= {following.get(record)} and (returns_last or first not in results)
            self.layers.append(self.layer(record, len(record.outputs) == 1 and not is_source and only_next_reads))
            self.previous = self.previous if is_source else first
        self.outputs = None if returns_last else [self.names[handle] for handle in results]

    def layer(self, record: Record, chained: bool) -> Layer:
        inputs, arguments = self.split_inputs(record)
        layer = Layer(escaped(record.type), arguments=map_leaves(arguments, (Handle, SizeText, Data, str), self.text))
        if inputs != [self.previous] and (inputs or record.block_inputs is not None):
            layer.inputs = [self.reference(handle, record.block_inputs is not None) for handle in inputs]
        elif inputs and record.block_inputs is None and not calls.needs_input(registry.find(record.type), arguments):
            layer.inputs = [PREVIOUS]
        name = relative(record.name, self.prefix) if record.name else None
        if name in self.taken and not record.reads_weights:
            name = None
        usable = bool(name) and name not in self.taken and (chained or re.fullmatch(r"[\w.]+", name or "", re.ASCII))
        if len(record.outputs) == 1 and name and usable:
            self.name(record.outputs[0], name)
        elif name or not chained:
            fresh = [self.name(it, self.fresh(name or record.type)) if it else SKIPPED for it in record.outputs]
            if name or len(fresh) > 1 or record.reads_weights or record.block_inputs is not None:
                layer.outputs = fresh
            else:
                name = fresh[0]
        layer.name, layer.origin = escaped(name) if name else None, record.origin
        return layer

    def split_inputs(self, record: Record) -> tuple[list[Handle], dict[str, Any]]:
        """The leading tensors, which go into `inputs`, and the other arguments."""
        if record.block_inputs is not None:
            return record.block_inputs, record.arguments
        form, rest, inputs = registry.find(record.type), dict(record.arguments), []
        for slot in calls.tensor_slots(form, {}):
            given = as_list(rest.get(slot))
            as_inputs = isinstance(rest.get(slot), list) == takes_list(
                form.mapping.signature.parameters[slot].annotation
            )
            if not given or not as_inputs or not all(isinstance(it, Handle) for it in given):
                break
            inputs += given
            if isinstance(rest.pop(slot), list):
                break
        return inputs, rest

    def text(self, thing: Any) -> Any:
        if isinstance(thing, SizeText):
            return thing.template.format(*map(self.reference, thing.handles))
        if isinstance(thing, Data):
            return thing.numbers
        return self.reference(thing) if isinstance(thing, Handle) else escaped(thing)

    def reference(self, handle: Handle, prefer_previous: bool = False) -> str:
        is_previous = handle is self.previous and (prefer_previous or handle not in self.names)
        return PREVIOUS if is_previous else escaped(self.names[handle])

    def name(self, handle: Handle | None, name: str) -> str:
        assert handle is not None
        self.names[handle] = name
        self.taken.add(name)
        return name

    def fresh(self, hint: str) -> str:
        name = stem = re.sub(r"\W", "_", hint.rsplit("Tensor.", 1)[-1].lower(), flags=re.ASCII)
        while name in self.taken or name in self.planned or name in ("size", "shape", "item", "numel"):
            self.numbers[stem] += 1
            name = f"{stem}_{self.numbers[stem]}"
        return name
