"""Lists and counts the operators of a .tflite file, for the report and for the code that runs a file."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from transplant._support.notes import Detail, format_size
from transplant.export.ir.graph import InferenceGraph
from transplant.export.lite.builtin_node import BuiltinNode

_BUILTIN_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def operators(content: bytes | memoryview | np.ndarray) -> Iterator[tuple[str, schema.Operator, schema.SubGraph]]:
    """Yield the name, the table and the subgraph of every operator in a file. Flex names start with "Flex"."""
    model = schema.Model.GetRootAs(content)
    for subgraph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for operator in map(subgraph.Operators, range(subgraph.OperatorsLength())):
            code = model.OperatorCodes(operator.OpcodeIndex())
            custom_name = (code.CustomCode() or b"").decode()
            # The schema has two fields for the code. The deprecated one ends at 127, and old files fill only that one.
            builtin_code = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
            yield custom_name or _BUILTIN_NAMES[builtin_code], operator, subgraph


def count_names(names: Iterable[str]) -> str:
    """Return how often each name occurs, the most frequent first: "CONV_2D x2, ADD x1"."""
    return ", ".join(f"{name} x{count}" for name, count in Counter(names).most_common())


def describe_file(file_size: int, graph: InferenceGraph) -> str:
    """Return the report's first line about a signature: the file's size, and the graph's operators."""
    names = [node.op if isinstance(node, BuiltinNode) else f"Flex{node.op}" for node in graph.all_nodes()]
    return Detail(f"{format_size(file_size)}, {len(names)} operators: {count_names(names)}")
