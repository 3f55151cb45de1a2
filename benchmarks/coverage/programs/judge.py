"""Converts a program on one example, and compares each saved file with PyTorch on a stream of other inputs."""

import copy
import hashlib
import importlib.util
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import keras
import numpy as np
import tensorflow as tf
import torch
from ai_edge_litert.interpreter import Interpreter

import transplant
from benchmarks.coverage.programs import reference
from benchmarks.coverage.programs.reference import Outcome, Raised, Reference
from benchmarks.coverage.programs.verdicts import Finding, Verdict
from transplant.errors import InternalError, ParityError, TransplantError, first_line
from transplant.pipeline.result import Result

Run = Callable[[list[np.ndarray]], list[np.ndarray]]
_PYTORCH_SECONDS = 10


class _TooSlow(BaseException):
    """PyTorch did not finish. This is no `Exception`, so that the program's own handlers let it pass."""


@contextmanager
def _time_limit() -> Iterator[None]:
    """Stops the endless loops that the shrinker can make."""

    def interrupt(*_: object) -> None:
        raise _TooSlow

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _PYTORCH_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@contextmanager
def _imported(source: str, folder: Path) -> Iterator[ModuleType]:
    name = f"program_{hashlib.sha256(source.encode()).hexdigest()[:8]}"
    path = folder / f"{name}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        yield module
    finally:
        del sys.modules[name]


def _keras_runner(path: Path, result: Result) -> Run:
    """Runs the model as a graph, as `predict` does. Eager loops over long inputs would take most of the time."""
    model = keras.saving.load_model(path)
    signature = [tf.TensorSpec(x.shape, x.dtype) for x in model.inputs]
    graph = tf.function(lambda *xs: model(list(xs) if len(xs) > 1 else xs[0]), signature, autograph=False)
    concrete = graph.get_concrete_function()
    return lambda arrays: [y.numpy() for y in keras.tree.flatten(concrete(*map(tf.constant, arrays)))]


def _lite_runner(path: Path, result: Result) -> Run:
    """Keeps one interpreter for all sizes, as an app does, and opens a new one after an error."""
    signature = Interpreter(str(path)).get_signature_runner()

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        nonlocal signature
        try:
            outputs = signature(**{x.name: array for x, array in zip(result.model.inputs, arrays, strict=True)})
        except Exception:
            signature = Interpreter(str(path)).get_signature_runner()
            raise
        return [outputs[name] for name in result.model.output_names]

    return run


def _difference(expected: Outcome, got: list[np.ndarray]) -> str:
    if isinstance(expected, Raised):
        return "gives a result where the program raises an error"
    if [y.shape for y in expected] != [y.shape for y in got]:
        return f"gives the shapes {[y.shape for y in got]} for {[y.shape for y in expected]}"
    error = reference.distance(expected, got)
    return f"has an error of {error:.1e}" if np.isfinite(error) else "differs in its NaNs or infinities"


def compare(run: Run, result: Result, original: Reference) -> Finding:
    """Runs one file on the stream, with its state fed back."""
    state, finding = [np.asarray(x) for x in result.state.values()], Finding(Verdict.PASSED)
    for index, (inputs, expected) in enumerate(zip(original.calls, original.expected, strict=True)):
        if expected is Raised.BY_AN_OPERATION:
            continue
        place = f"(call {index}, shape {tuple(inputs[0].shape)}, largest value {inputs[0].abs().max():.2g})"
        arrays = [x.numpy().transpose(axes).copy() for x, axes in zip(inputs, result.input_axes, strict=False)]
        try:
            outputs = run(arrays + state)
        except Exception as problem:
            if not original.accepts(index, Raised.BY_THE_PROGRAM) and finding.verdict is Verdict.PASSED:
                finding = Finding(Verdict.FILE_FAILS, f"{_last_line(problem)} {place}")
            if state and not isinstance(expected, Raised):
                break  # PyTorch's state has moved on, and the file's has not.
            continue
        count = len(outputs) - len(state)
        got = [y.transpose(np.argsort(axes)) for y, axes in zip(outputs[:count], result.output_axes, strict=False)]
        if not original.accepts(index, got):
            return Finding(Verdict.WRONG, f"{_difference(expected, got)} {place}")
        if isinstance(expected, Raised):
            continue
        if len(got) == len(expected) and [y.dtype for y in got] != [y.dtype for y in expected]:
            return Finding(Verdict.WRONG, f"gives the dtypes {[y.dtype.name for y in got]} {place}")
        state = [np.asarray(y) for y in outputs[count:]]
    return finding


def _last_line(problem: Exception) -> str:
    """Returns the cause of a runtime's error, which TensorFlow puts after the traceback of the failed node."""
    causes = [line for line in str(problem).splitlines() if line.strip() and "[[" not in line]
    return causes[-1].strip()[:200] if causes else type(problem).__name__


def _judge_program(program: ModuleType, folder: Path) -> Finding:
    try:
        with _time_limit():
            torch.manual_seed(program.SEED)
            model, example = program.Model().eval(), reference.example(program.SHAPES, program.SEED)
            if isinstance(reference.call(copy.deepcopy(model), example), Raised):
                return Finding(Verdict.LEFT_OUT, "PyTorch rejects the example")
            original = Reference(copy.deepcopy(model), reference.stream(program.SHAPES, program.SEED))
    except _TooSlow:
        return Finding(Verdict.LEFT_OUT, f"PyTorch takes more than {_PYTORCH_SECONDS} s")

    result = transplant.convert(model, example, shapes=list(program.SHAPES.values()))
    finding = Finding(Verdict.PASSED)
    for suffix, runner in ((".keras", _keras_runner), (".tflite", _lite_runner)):
        path = folder / f"model{suffix}"
        result.save(path)
        verdict, reason = compare(runner(path, result), result, original)
        if verdict is Verdict.WRONG:
            return Finding(verdict, f"{suffix} {reason}")
        if verdict is Verdict.FILE_FAILS and finding.verdict is Verdict.PASSED:
            finding = Finding(verdict, f"{suffix}: {reason}")
    return finding


def judge(source: str) -> Finding:
    with tempfile.TemporaryDirectory() as folder, _imported(source, Path(folder)) as program:
        try:
            verdict, reason = _judge_program(program, Path(folder))
        except InternalError as problem:
            verdict, reason = Verdict.INTERNAL_ERROR, first_line(problem)
        except ParityError as problem:
            verdict, reason = Verdict.CHECK_FAILED, str(problem).splitlines()[0]
        except TransplantError as problem:
            verdict, reason = Verdict.REFUSED, str(problem)
        except Exception as problem:
            verdict, reason = Verdict.INTERNAL_ERROR, f"{type(problem).__name__}: {first_line(problem)}"
        reason = reason.replace(program.__file__, "program.py").replace(f"{folder}/", "")
        return Finding(verdict, " ".join(reason.split())[:400])
