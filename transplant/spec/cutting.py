"""Keeps some of a spec's outputs, and taps its layers and blocks by path."""

from transplant.errors import SpecError, did_you_mean
from transplant.ir import Graph, GraphValue, Node
from transplant.spec.model import Output, Spec


def keep_outputs(spec: Spec, graph: Graph, wanted: tuple[str, ...]) -> None:
    outputs: dict[str, GraphValue] = {}
    for name in wanted:
        results = [graph.outputs[name]] if name in graph.outputs else _results_of(name, graph)
        if not results:
            hint = did_you_mean(name, [*graph.outputs, *(node.label for node in graph.nodes)])
            raise SpecError(
                f"'outputs' names '{name}'. There is no such output or layer.{hint} "
                f"The outputs are: {', '.join(graph.outputs)}."
            )
        outputs |= {f"{name}_{index}": y for index, y in enumerate(results)} if results[1:] else {name: results[0]}
    outputs |= {name: graph.outputs[name] for name in graph.state.values()}
    spec.outputs, graph.outputs = {name: spec.outputs.get(name, Output(name)) for name in outputs}, outputs


def _results_of(path: str, graph: Graph) -> list[GraphValue]:
    """What the layers under that path give to the others."""

    def is_inside(node: Node) -> bool:
        return node.label == path or node.label.startswith(f"{path}.")

    read = {*graph.outputs.values(), *(x for node in graph.nodes if not is_inside(node) for x in node.operands())}
    inside = [node for node in graph.nodes if is_inside(node) and node.form.mapping.tensor_parameters]
    return [y for node in inside for y in node.outputs if y in read]
