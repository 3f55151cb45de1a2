"""Builds small graphs of `transplant.ir` directly, for graph-in, graph-out tests."""

import torch

from transplant import registry
from transplant._support.trees import leaves
from transplant.ir import GraphValue, Node, make_body
from transplant.reference import torch_forms
from transplant.reference.program import Program
from transplant.registry.control import IF, WHILE


def value(*shape, dtype="float32"):
    return GraphValue(dtype, list(shape))


def node(layer_type, *, like=None, scopes=(), **arguments):
    """A node whose one result is like `like`, or else like its first tensor argument. Nothing is computed."""
    like = like or next(leaves(arguments, GraphValue), value())
    return Node(registry.find(layer_type), arguments, [GraphValue(like.dtype, list(like.shape))], scopes)


def out(producer):
    (result,) = producer.outputs
    return result


def graph(inputs, nodes, outputs):
    return make_body(inputs, list(nodes), outputs, "forward")


def branch(condition, then_nodes, then_results, else_nodes, else_results):
    bodies = [make_body([], then_nodes, then_results, "then"), make_body([], else_nodes, else_results, "else")]
    results = [GraphValue(result.dtype, list(result.shape)) for result in then_results]
    return Node(IF, {"condition": condition}, results, bodies=bodies)


def loop(condition, initial_values, body_inputs, body_nodes, body_outputs):
    results = [GraphValue(start.dtype, list(start.shape)) for start in initial_values]
    body = make_body(body_inputs, body_nodes, body_outputs, "body")
    return Node(WHILE, {"condition": condition, "carried": initial_values}, results, bodies=[body])


def types(nodes):
    return [member.type for member in nodes]


class GraphBuilder:
    """`g.mul(x, 2)` adds a node, and runs it in PyTorch to find its result's shape. Weights are extra inputs."""

    def __init__(self):
        self.inputs, self.stored, self.nodes, self.tensors = [], [], [], {}
        self.generator = torch.Generator().manual_seed(0)

    def _value_for(self, tensor):
        result = GraphValue(torch_forms.dtype_name(tensor.dtype), list(tensor.shape))
        self.tensors[result] = tensor
        return result

    def input(self, *shape, dtype=torch.float32):
        noise = torch.randn(shape, generator=self.generator)
        self.inputs.append(self._value_for(noise > 0 if dtype is torch.bool else (noise * 3).to(dtype)))
        return self.inputs[-1]

    def weight(self, *shape):
        self.stored.append(self.input(*shape))
        return self.stored[-1]

    def __getattr__(self, layer_type):
        def add_node(*args, **kwargs):
            alias = registry.find(layer_type)
            added = Node(alias, dict(alias.mapping.signature.bind(*args, **kwargs).arguments), [])
            result = torch_forms.call_function(alias, added.resolve(self.tensors.__getitem__))
            added.outputs = [self._value_for(tensor) for tensor in leaves(result, torch.Tensor)]
            self.nodes.append(added)
            return added.outputs[0] if len(added.outputs) == 1 else added.outputs

        return add_node

    def assert_computes_the_same(self, changed):
        """Runs a graph that was made from these nodes and then changed, and compares it with the original nodes."""
        results = Program(changed, {}, {}).run([self.tensors[source] for source in self.inputs])
        for output, result in zip(changed.outputs.values(), results, strict=True):
            torch.testing.assert_close(result, self.tensors[output], atol=1e-4, rtol=1e-4)
