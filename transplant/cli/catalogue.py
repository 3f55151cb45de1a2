"""Describes the registered layer types, for `transplant layers` and for the table in docs/reference/operators.md."""

import inspect
import textwrap
from collections import defaultdict

from transplant import registry
from transplant.registry import Alias
from transplant.spec.arguments import describe as describe_annotation
from transplant.spec.calls import spec_arguments

_LINE_WIDTH = 100


def list_types() -> str:
    """Returns the names of all layer types, grouped by family, as text for the terminal."""
    lines = []
    for family, aliases in _group_by_family().items():
        names = textwrap.fill(", ".join(alias.name for alias in aliases), _LINE_WIDTH)
        lines += [f"{family}:", textwrap.indent(names, "  ")]
    lines.append(
        "A model's class may also use any operator that PyTorch can decompose into these types.\nRun `transplant "
        "layers NAME` to see the arguments of one type."
    )
    return "\n".join(lines)


def markdown_table() -> str:
    """Returns the same list as a Markdown table."""
    lines = ["| Family | Types |", "|---|---|"]
    for family, aliases in _group_by_family().items():
        names = " ".join(f"`{alias.name}`" for alias in aliases)
        lines.append(f"| {family} | {names} |")
    return "\n".join(lines)


def describe_type(name: str) -> str:
    """Returns the help for one layer type: its other names, its layout, its weights and its arguments."""
    alias = registry.find(name)
    mapping = alias.mapping
    heading = f"{alias.name}: a {'module' if alias.is_module else 'function'}"
    other_names = [other.name for other in mapping.aliases if other != alias]
    if other_names:
        heading += f" (also {', '.join(other_names)})"
    lines = [heading]
    docstring = inspect.getdoc(mapping.build)
    if docstring:
        lines.append(docstring)
    lines.append(f"In the converted model, it {mapping.layout.description}. In a config, use PyTorch's axes.")
    if alias.is_module and mapping.weights:
        # A question mark ends the name of an optional weight, such as "bias?".
        weights = [weight.replace("?", " (optional)") for weight in mapping.weights]
        lines.append(f"Reads the module's tensors from the checkpoint, such as: {', '.join(weights)}")
    for argument, annotation in spec_arguments(alias).items():
        parameter = mapping.signature.parameters.get(argument)
        if alias.is_module and argument in mapping.told:
            detail = "read from the checkpoint; checked if given"
        elif parameter is not None and parameter.default is not inspect.Parameter.empty:
            detail = f"{describe_annotation(annotation)}; default {parameter.default!r}"
        elif alias.is_module and argument in mapping.switches:
            detail = f"{describe_annotation(annotation)}; default as in PyTorch"
        else:
            detail = describe_annotation(annotation)
        lines.append(f"  {argument:24}{detail}")
    return "\n".join(lines)


def _group_by_family() -> dict[str, list[Alias]]:
    """Groups the types by the Python module that defines their mappings. In each group, modules precede functions."""
    families = defaultdict(list)
    for alias in registry.all_aliases().values():
        families[alias.mapping.build.__module__.removeprefix("transplant.layer_maps.")].append(alias)
    return {
        family: sorted(families[family], key=lambda alias: (not alias.is_module, alias.name))
        for family in sorted(families)
    }
