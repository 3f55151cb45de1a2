"""Runs a file that holds Flex operators. No Python interpreter ships with the Flex delegate.

As that delegate does, this hands each Flex operator to TensorFlow. The stretches of builtins between them run in
the ordinary interpreter.
"""

import copy
import itertools
from collections.abc import Callable

import flatbuffers
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

from transplant.errors import UnsupportedError
from transplant.export.lite.runtime.interpreter import invoke

Step = Callable[[dict[int, np.ndarray]], None]  # adds what it computes to the arrays, by tensor index
TYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}


def flex_signature(content: bytes, key: str) -> Callable[..., dict[str, np.ndarray]]:
    """A function of the signature's inputs by name, like the interpreter's signature runner."""
    model = schema.ModelT.InitFromPackedBuf(content)
    (signature,) = (one for one in model.signatureDefs if one.signatureKey.decode() == key)
    if model.signatureDefs[1:]:
        raise UnsupportedError(
            "A file with several signatures and a Flex operator cannot be checked. Save as a SavedModel."
        )
    main = model.subgraphs[0]

    def is_flex(operator: schema.OperatorT) -> bool:
        return (model.operatorCodes[operator.opcodeIndex].customCode or b"").startswith(b"Flex")

    if any(is_flex(operator) for subgraph in model.subgraphs[1:] for operator in subgraph.operators or []):
        raise UnsupportedError(
            "The file has a Flex operator inside a loop or branch, which nothing here can run, so it cannot be "
            "checked. Save in another format."
        )
    constants = {}
    for index, tensor in enumerate(main.tensors):
        if (data := model.buffers[tensor.buffer].data) is not None or (tensor.buffer and 0 in tensor.shape):
            array = np.frombuffer(b"" if data is None else data, TYPE_NAMES[tensor.type])
            constants[index] = array.reshape(() if tensor.shape is None else tensor.shape)
    steps: list[Step] = []
    for flex, group in itertools.groupby(main.operators, is_flex):
        stretch = list(group)
        steps += map(_tensorflow_step, stretch) if flex else [_builtin_step(model, stretch, set(constants))]

    def run(**inputs: np.ndarray) -> dict[str, np.ndarray]:
        arrays = constants | {entry.tensorIndex: inputs[entry.name.decode()] for entry in signature.inputs}
        for step in steps:
            step(arrays)
        return {entry.name.decode(): arrays[entry.tensorIndex] for entry in signature.outputs}

    return run


def _tensorflow_step(operator: schema.OperatorT) -> Step:
    text = flexbuffers.GetRoot(bytes(operator.customOptions)).AsVector[1].AsStringBytes
    definition = tf.compat.v1.NodeDef.FromString(bytes(text))

    def step(arrays: dict[int, np.ndarray]) -> None:
        with tf.Graph().as_default() as graph:
            inputs = [tf.constant(arrays[index]) for index in operator.inputs]
            op = graph.create_op(definition.op, inputs, attrs=dict(definition.attr))
        with tf.compat.v1.Session(graph=graph) as session:
            arrays.update(zip(operator.outputs, map(np.asarray, session.run(op.outputs)), strict=True))

    return step


def _builtin_step(model: schema.ModelT, operators: list[schema.OperatorT], constants: set[int]) -> Step:
    main = copy.copy(model.subgraphs[0])
    made = {index for operator in operators for index in operator.outputs}
    read_elsewhere = {index for operator in main.operators if operator not in operators for index in operator.inputs}
    main.inputs = sorted({index for operator in operators for index in operator.inputs} - made - constants)
    main.outputs = sorted(made & (read_elsewhere | set(main.outputs)))
    main.operators = operators
    part = copy.copy(model)
    part.subgraphs, part.signatureDefs = [main, *model.subgraphs[1:]], []
    builder = flatbuffers.Builder()
    builder.Finish(part.Pack(builder), b"TFL3")
    interpreter = Interpreter(model_content=bytes(builder.Output()))

    def step(arrays: dict[int, np.ndarray]) -> None:
        invoke(interpreter, [arrays[index] for index in main.inputs])
        arrays.update({index: interpreter.get_tensor(index) for index in main.outputs})

    return step
