"""How much arithmetic a .tflite file does, and how much the cores can."""

import math
import subprocess
import time
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from transplant.export.lite.runtime.interpreter import inspectable_interpreter, invoke

_OP = schema.BuiltinOperator
_PRODUCTS = (_OP.CONV_2D, _OP.FULLY_CONNECTED, _OP.DEPTHWISE_CONV_2D, _OP.TRANSPOSE_CONV, _OP.BATCH_MATMUL)
_CHAINS, _STEPS = 12, 200_000_000
_MULTIPLY_ADDS = f"""
typedef float vector __attribute__((vector_size(4 * LANES)));
int main(int count, char **words) {{
    vector sums[{_CHAINS}], factor = (vector){{}} + 0.5f * count;
    for (int i = 0; i < {_CHAINS}; i++) sums[i] = factor * (float)i;
    for (long step = 0; step < {_STEPS}; step++)
        for (int i = 0; i < {_CHAINS}; i++) sums[i] = sums[i] * factor + factor;
    for (int i = 1; i < {_CHAINS}; i++) sums[0] += sums[i];
    for (int i = 1; i < LANES; i++) sums[0][0] += sums[0][i];
    return sums[0][0] == 0;
}}"""


def peak_gflops(folder: Path, threads: int) -> float:
    """Of multiply-adds in registers, which no kernel can pass. It needs a C compiler."""
    return max(_rate(folder / "peak", threads, lanes) for lanes in (4, 8, 16))


def _rate(program: Path, threads: int, lanes: int) -> float:
    compiler = ["cc", "-O3", "-march=native", f"-DLANES={lanes}", "-xc", "-", "-o", str(program)]
    subprocess.run(compiler, input=_MULTIPLY_ADDS.encode(), check=True)
    start = time.perf_counter()
    for process in [subprocess.Popen([program]) for _ in range(threads)]:
        process.wait()
    return 2 * threads * lanes * _CHAINS * _STEPS / (time.perf_counter() - start) / 1e9


def gflop(path: Path, x: np.ndarray) -> float:
    """In convolutions and matrix products, for one item: a loop's body counts once."""
    invoke(interpreter := inspectable_interpreter(content := path.read_bytes()), [x])
    model, total = schema.ModelT.InitFromPackedBuf(content), 0.0
    for number, subgraph in enumerate(model.subgraphs):
        shapes = {tensor["index"]: tensor["shape"].tolist() for tensor in interpreter.get_tensor_details(number)}
        for operator in subgraph.operators or ():
            code = model.operatorCodes[operator.opcodeIndex].builtinCode
            if code not in _PRODUCTS:
                continue
            first, second, y = (shapes[index] for index in (*operator.inputs[:2], operator.outputs[0]))
            if code == _OP.BATCH_MATMUL:
                total += math.prod(y) * math.prod(first[-2:]) / y[-2]
            else:
                pixels = shapes[operator.inputs[2]] if code == _OP.TRANSPOSE_CONV else y
                total += math.prod(pixels[:-1]) * math.prod(second)
    return 2 * total / 1e9
