"""The one lean inference graph from which the SavedModel, the .pb and the .tflite are written."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from transplant.export.activations import activation_rules
from transplant.export.folding import FOLDING
from transplant.export.from_keras import read_model
from transplant.export.graph import Graph
from transplant.export.less_work import LESS_WORK
from transplant.export.linear import LINEAR_FORMS
from transplant.export.simplify import SIMPLIFY
from transplant.export.tracing import Tracer, rewrite


@contextmanager
def lean_graph(model: Any, static_shapes: Sequence[tuple[int, ...]] | None) -> Iterator[Graph]:
    """Inside the block, the graph can be rewritten further for one runtime."""
    with Tracer().as_default():
        graph = read_model(model, static_shapes)
        rewrite(graph, SIMPLIFY, LINEAR_FORMS)
        rewrite(graph, activation_rules())  # before folding, which would take their constants away
        rewrite(graph, SIMPLIFY, FOLDING)
        rewrite(graph, SIMPLIFY, LESS_WORK)
        yield graph
