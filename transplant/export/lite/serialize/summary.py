"""What the report says about a .tflite file."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from transplant.export.ir.graph import InferenceGraph

OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def operators(content: bytes | memoryview | np.ndarray) -> Iterator[tuple[str, schema.Operator, schema.SubGraph]]:
    """The name, the table and the subgraph of every operator in a file."""
    model = schema.Model.GetRootAs(content)
    for subgraph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for operator in map(subgraph.Operators, range(subgraph.OperatorsLength())):
            code = model.OperatorCodes(operator.OpcodeIndex())
            number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
            yield (code.CustomCode() or b"").decode() or OPERATOR_NAMES[number], operator, subgraph


def counted(names: Iterable[str]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in Counter(names).most_common())


def describe(file_size: int, graph: InferenceGraph) -> list[str]:
    names = [node.op if "settings" in node.attrs else f"Flex{node.op}" for node in graph.all_nodes()]
    size = f"{file_size / 1e6:.1f} MB" if file_size >= 1e5 else f"{file_size / 1e3:.1f} kB"
    return [f"{size}, {len(names)} operators: {counted(names)}"]
