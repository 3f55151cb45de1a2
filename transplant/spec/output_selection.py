"""Applies the `outputs` option, which keeps some of a model's outputs or exposes the results of its inner modules."""

from transplant.errors import SpecError, did_you_mean
from transplant.ir import Graph, GraphValue, Node
from transplant.spec.model import Output, Spec


def keep_outputs(spec: Spec, graph: Graph, wanted: tuple[str, ...]) -> None:
    """Replace the outputs of a spec and of its expanded graph, in place.

    Each wanted name is an existing output, or the path of a layer or a block. One with several results gives the
    outputs `name_0`, `name_1` and so on. The next values of the state are always kept.
    """
    outputs: dict[str, GraphValue] = {}
    for name in wanted:
        results = [graph.outputs[name]] if name in graph.outputs else _results_of(name, graph)
        if not results:
            hint = did_you_mean(name, [*graph.outputs, *(node.label for node in graph.nodes)])
            raise SpecError(
                f"'outputs' names '{name}'. There is no such output or layer.{hint} "
                f"The outputs are: {', '.join(graph.outputs)}."
            )
        if len(results) == 1:
            outputs[name] = results[0]
        else:
            outputs |= {f"{name}_{index}": result for index, result in enumerate(results)}
    outputs |= {name: graph.outputs[name] for name in graph.state.values()}
    spec.outputs = {name: spec.outputs.get(name, Output(name)) for name in outputs}
    graph.outputs = outputs


def _results_of(path: str, graph: Graph) -> list[GraphValue]:
    """Return the values that the layers under `path` compute for the rest of the model. Constants do not count."""

    def is_inside(node: Node) -> bool:
        return node.label == path or node.label.startswith(f"{path}.")

    read_outside = set(graph.outputs.values())
    for node in graph.nodes:
        if not is_inside(node):
            read_outside.update(node.operands())
    inside = [node for node in graph.nodes if is_inside(node) and node.alias.mapping.tensor_parameters]
    return [value for node in inside for value in node.outputs if value in read_outside]
