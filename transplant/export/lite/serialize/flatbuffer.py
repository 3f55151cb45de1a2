"""Serializes a graph of builtin operators as a .tflite file."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from transplant._support.tensorflow_private import definition_of, value_to_attr_value
from transplant.export.ir.graph import InferenceGraph, OpNode, OpValue, memory_of
from transplant.export.ir.weights import DistinctArrays
from transplant.export.lite.builtin_ops import is_builtin, tensor_type
from transplant.export.lite.versions import version
from transplant.export.options import SERVING

ALIGNMENT = 16  # kernels read weights in place, with vector instructions
MAX_INSIDE = 2**31 - 2**27  # bytes of weights; a flatbuffer counts in a signed 32-bit integer
_SMALL = 2**10
BODY_FIELDS = {
    "CALL_ONCE": ("CallOnce", "initSubgraphIndex"),
    "IF": ("If", "thenSubgraphIndex", "elseSubgraphIndex"),
    "WHILE": ("While", "condSubgraphIndex", "bodySubgraphIndex"),
}


class Buffer:
    """Stands in for the schema's own class, which copies the data twice and does not align it."""

    def __init__(self, array: np.ndarray | None = None) -> None:
        self.array = array
        self.offset = 0  # in the file, for one that lies after the flatbuffer

    def Pack(self, builder: flatbuffers.Builder) -> int:
        data = None
        if self.array is not None and self.array.size and not self.offset:
            builder.StartVector(1, self.array.nbytes, ALIGNMENT)
            builder.head -= self.array.nbytes
            place = np.frombuffer(builder.Bytes, self.array.dtype, self.array.size, builder.head)
            place.reshape(self.array.shape)[...] = self.array
            data = builder.EndVector()
        schema.BufferStart(builder)
        if data is not None:
            schema.BufferAddData(builder, data)
        if self.array is not None and self.offset:
            schema.BufferAddOffset(builder, self.offset)
            schema.BufferAddSize(builder, self.array.nbytes)
        return int(schema.BufferEnd(builder))


class Entry(NamedTuple):
    key: str
    graph: InferenceGraph
    inputs: Sequence[str]
    outputs: Sequence[str]


def content_of(graph: InferenceGraph) -> bytes:
    """For a trial run, which takes the inputs and outputs by their places."""
    names = ([str(place) for place in range(len(side))] for side in (graph.inputs, graph.outputs))
    return bytes(_Writer([Entry(SERVING, graph, *names)], {}).packed())


def may_store_weights_after(graphs: Sequence[InferenceGraph]) -> bool:
    """Whether the weights may pass a flatbuffer's limit. `save` merges equal ones, so it may find that they fit."""
    arrays = {
        memory_of(x.array): x.array
        for graph in graphs
        for node in graph.all_nodes()
        for x in node.inputs
        if x.is_constant
    }
    return sum(array.nbytes for array in arrays.values()) > MAX_INSIDE


def save(path: Path, entries: Sequence[Entry], metadata: Mapping[str, bytes]) -> None:
    """The weights of a file that would pass a flatbuffer's limit lie after it, where only newer runtimes look."""
    writer = _Writer(entries, metadata)
    arrays = [(buffer, buffer.array) for buffer in writer.buffers if buffer.array is not None]
    is_large = sum(array.nbytes for _, array in arrays) > MAX_INSIDE
    after = [(buffer, array) for buffer, array in arrays if is_large and array.nbytes > _SMALL and array.ndim > 1]
    for buffer, _ in after:
        buffer.offset = ALIGNMENT  # any offset takes the same room
    end = len(writer.packed()) if after else 0
    for buffer, array in after:
        buffer.offset = end + -end % ALIGNMENT
        end = buffer.offset + array.nbytes
    with path.open("wb") as file:
        file.write(writer.packed())
        for buffer, array in after:
            file.seek(buffer.offset)
            file.write(np.ascontiguousarray(array).data)


def tensor_indices(graph: InferenceGraph) -> dict[OpValue, int]:
    inner = (value for node in graph.nodes() for value in (*node.inputs, *node.outputs))
    values = dict.fromkeys([*graph.inputs, *inner, *graph.outputs])
    return {value: index for index, value in enumerate([*values, *(x.block_scales for x in values if x.block_scales)])}


class _Writer:
    def __init__(self, entries: Sequence[Entry], metadata: Mapping[str, bytes]) -> None:
        self.subgraphs: list[Any] = []
        self.buffers, self.distinct = [Buffer()], DistinctArrays()
        self.codes: dict[tuple[str, bool, int], int] = {}
        self.body_index = functools.cache(lambda body: self.add_subgraph(body, {}))
        self.signatures = list(map(self._signature, entries))
        self.metadata = [
            _table("Metadata", name=name, buffer=self._store(np.frombuffer(content, "uint8")))
            for name, content in metadata.items()
        ]

    def packed(self) -> memoryview:
        model = _table(
            "Model",
            version=3,
            description="transplant",
            operatorCodes=[_operator_code(*code) for code in self.codes],
            subgraphs=self.subgraphs,
            buffers=self.buffers,
            signatureDefs=self.signatures,
            metadata=self.metadata or None,
        )
        weights = sum(buffer.array.nbytes for buffer in self.buffers if buffer.array is not None and not buffer.offset)
        tables = 512 * sum(len(subgraph.tensors) + 2 for subgraph in self.subgraphs)
        builder = flatbuffers.Builder(-(-(weights + tables) // ALIGNMENT) * ALIGNMENT)  # growing would copy it all
        builder.Finish(model.Pack(builder), b"TFL3")
        return memoryview(builder.Bytes)[builder.Head() :]

    def _signature(self, entry: Entry) -> schema.SignatureDefT:
        key, graph, inputs, outputs = entry
        index = self.add_subgraph(graph, dict(zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True)))
        taken, given = (
            [_table("TensorMap", name=name, tensorIndex=place) for name, place in zip(names, places, strict=True)]
            for names, places in ((inputs, self.subgraphs[index].inputs), (outputs, self.subgraphs[index].outputs))
        )
        return _table("SignatureDef", signatureKey=key, inputs=taken, outputs=given, subgraphIndex=index)

    def add_subgraph(self, graph: InferenceGraph, names: dict[OpValue, str]) -> int:
        position = len(self.subgraphs)
        subgraph = _table("SubGraph", name=f"body_{position}" if position else "main", tensors=[], operators=[])
        self.subgraphs.append(subgraph)
        indices = tensor_indices(graph)
        layers = {value: node.layer for node in reversed(graph.nodes()) for value in (*node.inputs, *node.outputs)}
        for value, index in indices.items():
            subgraph.tensors.append(self._tensor(value, names.get(value, f"{layers.get(value, 'edge')};{index}")))
            if value.block_scales:
                size = value.shape[1] // value.block_scales.shape[1]
                blocks = _table(
                    "BlockwiseQuantization", scales=indices[value.block_scales], zeroPoints=-1, blockSize=size
                )
                kind = schema.QuantizationDetails.BlockwiseQuantization
                subgraph.tensors[-1].quantization = _table("QuantizationParameters", detailsType=kind, details=blocks)
        subgraph.inputs, subgraph.outputs = [indices[x] for x in graph.inputs], [indices[y] for y in graph.outputs]
        for node in graph.nodes():
            operator = self._operator(node)
            operator.inputs, operator.outputs = [indices[x] for x in node.inputs], [indices[y] for y in node.outputs]
            subgraph.operators.append(operator)
        return position

    def _tensor(self, value: OpValue, name: str) -> schema.TensorT:
        shape = value.shape or ()
        tensor = _table("Tensor", name=name, type=tensor_type(value.dtype), hasRank=value.shape is not None)
        tensor.shape = [1 if size is None else size for size in shape]
        if None in shape:
            tensor.shapeSignature = [-1 if size is None else size for size in shape]
        if value.is_constant:
            tensor.buffer = self._store(value.array)
        if value.scales is not None:
            axis = int(np.argmax(value.scales.shape))
            scales = value.scales.ravel().tolist()
            tensor.quantization = _table(
                "QuantizationParameters",
                scale=scales,
                zeroPoint=[value.zero_point] * len(scales),
                quantizedDimension=axis,
            )
        return tensor

    def _store(self, array: np.ndarray) -> int:
        if (number := self.distinct.add(array) + 1) == len(self.buffers):
            self.buffers.append(Buffer(array))
        return number

    def _operator(self, node: OpNode) -> schema.OperatorT:
        code = (node.op, True, version(node)) if is_builtin(node) else (node.op, False, 1)
        operator = _table("Operator", opcodeIndex=self.codes.setdefault(code, len(self.codes)))
        settings = node.attrs.get("settings")
        if node.bodies:
            table, *fields = BODY_FIELDS[node.op]
            settings = table, {f: self.body_index(body) for f, body in zip(fields, node.bodies, strict=True)}
        if settings:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{settings[0]}Options")
            operator.builtinOptions = _table(f"{settings[0]}Options", **settings[1])
        if not is_builtin(node):
            operator.customOptions = _flex_options(node)
        return operator


def _table(kind: str, /, **fields: object) -> Any:
    return getattr(schema, f"{kind}T")(**fields)


def _operator_code(op: str, builtin: bool, needed: int) -> schema.OperatorCodeT:
    code = getattr(schema.BuiltinOperator, op if builtin else "CUSTOM")
    return _table(
        "OperatorCode",
        builtinCode=code,
        deprecatedBuiltinCode=min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES),
        customCode=None if builtin else f"Flex{op}",
        version=needed,
    )


def _flex_options(node: OpNode) -> list[int]:
    """A Flex operator carries its TensorFlow name and NodeDef, as two strings."""
    definition = tf.compat.v1.NodeDef(name=node.op, op=node.op, input=[""] * len(node.inputs))
    for attr in definition_of(node.op).attr:
        if attr.name in node.attrs:
            value = value_to_attr_value(node.attrs[attr.name], attr.type, attr.name)
            definition.attr[attr.name].CopyFrom(value)
    builder = flexbuffers.Builder()
    with builder.Vector():
        builder.String(node.op)
        builder.String(_Binary(definition.SerializeToString()))
    return list(builder.Finish())


class _Binary(bytes):
    """Bytes that pass for a string: the builder takes only text, and encodes it."""

    def encode(self, encoding: str) -> bytes:
        return bytes(self)
