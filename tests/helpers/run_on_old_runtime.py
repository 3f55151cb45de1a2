"""Runs .tflite files on whichever runtime is on the path, under Python 3.9, and prints what went wrong as JSON.

    python run_on_old_runtime.py PACKAGE FILE...

Beside each file lies an .npz file, with its inputs `x0`, `x1`, ... and the outputs `y0`, `y1`, ... that are right.
"""

import importlib
import json
import os
import sys

import numpy as np

WRONG, REFUSED = 10, 11  # exit statuses


def largest_error(runtime, path, resolver):
    interpreter = runtime.Interpreter(path, experimental_op_resolver_type=getattr(runtime.OpResolverType, resolver))
    arrays = np.load(path.replace(".tflite", ".npz"))
    for number, port in enumerate(interpreter.get_input_details()):
        interpreter.resize_tensor_input(port["index"], np.array(arrays[f"x{number}"].shape, "int32"))
    interpreter.allocate_tensors()
    for number, port in enumerate(interpreter.get_input_details()):
        interpreter.set_tensor(port["index"], arrays[f"x{number}"])
    interpreter.invoke()
    errors = []
    for number, port in enumerate(interpreter.get_output_details()):
        got, wanted = interpreter.get_tensor(port["index"]).astype("float64"), arrays[f"y{number}"].astype("float64")
        is_alike = got.shape == wanted.shape
        errors.append(np.abs(got - wanted).max() / max(np.abs(wanted).max(), 1e-30) if is_alike else np.inf)
    return np.max(errors) / arrays["limit"]


def fault_of(runtime, path, resolver):
    """Each run has a process of its own, because a kernel may abort."""
    if not (child := os.fork()):
        try:
            os._exit(0 if largest_error(runtime, path, resolver) <= 1 else WRONG)
        except (RuntimeError, ValueError) as problem:
            print(os.path.basename(path), resolver, problem, file=sys.stderr, flush=True)
            os._exit(REFUSED)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {0: None, WRONG: "wrong", REFUSED: "refused"}.get(status, "aborted")


if __name__ == "__main__":
    package = importlib.import_module(f"{sys.argv[1]}.interpreter")
    faults = {
        f"{os.path.basename(path)} {how}": fault_of(package, path, resolver)
        for path in sys.argv[2:]
        for how, resolver in (("by default", "AUTO"), ("without XNNPACK", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"))
    }
    print(json.dumps({run: fault for run, fault in faults.items() if fault}))
