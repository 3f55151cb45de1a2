"""Writes and loads a .tflite file."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from transplant._support.stamps import stamp_binary
from transplant.errors import UnsupportedError
from transplant.export import pipelines
from transplant.export.ir.graph import InferenceGraph
from transplant.export.isolation import isolated, start_early
from transplant.export.lite.builtin_ops import is_builtin
from transplant.export.lite.optimize.tied_weights import store_ties_once
from transplant.export.lite.quantization.calibration import largest_numbers
from transplant.export.lite.quantization.choosing import quantized
from transplant.export.lite.runtime import interpreter
from transplant.export.lite.serialize.flatbuffer import Entry, content_of, may_store_weights_after, save, tensor_indices
from transplant.export.lite.serialize.metadata import append_labels, task_metadata
from transplant.export.lite.serialize.summary import describe
from transplant.export.lite.serialize.variables import KeptState
from transplant.export.lite.targets import four_axes, gpu_rules, micro_kernels
from transplant.export.lite.versions import OLDEST_RELEASE, WEIGHTS_AFTER_SINCE, first_release, release_of
from transplant.export.options import CALIBRATED, DEVICES, RESET, Names, Options, Signature, Target
from transplant.export.runner import Runner, require_names

pipeline = pipelines.tflite
_LARGEST_HALF = float(np.finfo("float16").max)


def write(path: Path, *signatures: Signature) -> list[list[str]]:
    start_early()
    graphs, remarks = zip(*map(_of_builtins, signatures), strict=True)
    store_ties_once(graphs)
    inside, options = KeptState(), signatures[0].options
    entries = [
        Entry(one.key, inside.added_to(graph, one), *one.outer_names)
        for one, graph in zip(signatures, graphs, strict=True)
    ]
    release, (standard, about_it) = _release(graphs, options), task_metadata(graphs[0], signatures[0])
    metadata = {**options.metadata, **standard, "min_runtime_version": release.encode().ljust(16, b"\0")}
    entries += [Entry(RESET, inside.reset, [], [])] * bool(inside.starts)
    save(path, entries, metadata)
    if options.target == Target.MICRO:
        ops = (node.op for entry in entries for node in entry.graph.all_nodes())
        about_it = [" ".join(micro_kernels.resolver_lines(ops)), *about_it]
    if options.labels is not None:
        append_labels(path, options.labels)
    stamp_binary(path)
    size = path.stat().st_size
    return [
        [*describe(size, graph), f"needs a runtime of version {release} or later", *lines, *about_it, *graph.notes]
        for graph, lines in zip(graphs, remarks, strict=True)
    ]


def _of_builtins(signature: Signature) -> tuple[InferenceGraph, list[str]]:
    options, lines = signature.options, list[str]()
    graph = pipelines.inference_graph(signature.model, options, pipeline(options))
    if not options.allow_flex or options.quantize in CALIBRATED:
        _refuse_flex(graph, options)
    if options.target == Target.GPU and (loud := _overflowing(graph, options)):
        graph = pipelines.inference_graph(signature.model, options, pipeline(options, loud))
        left = _overflowing(graph, options)
        found = {
            "rescaled, as they would overflow float16": [layer for layer in loud if layer not in left],
            "overflow float16": left,
        }
        lines += [
            f"layers that {'are ' * (layers is not left)}{what}: {', '.join(layers)}"
            for what, layers in found.items()
            if layers
        ]
    if options.quantize:
        graph, losses = quantized(graph, signature)
        lines += losses + ["--target cpu leaves quantized convolutions direct."] * (options.target == Target.CPU)
    if options.target == Target.MICRO:
        micro_kernels.check_kernels(graph)
        return graph, lines
    lines += four_axes.merge_ports(graph) if options.target == Target.GPU and not options.state else []
    hindrance = "; ".join(gpu_rules.obstacles(graph))
    return graph, [
        f"GPU delegate, by its published rules: {hindrance and 'hindered by '}{hindrance or 'nothing hinders it'}",
        *lines,
    ]


def _overflowing(graph: InferenceGraph, options: Options) -> list[str]:
    indices = tensor_indices(graph)
    layers = {indices[y]: node.layer for node in graph.nodes() for y in node.outputs if y.dtype == "float32"}
    largest = isolated(largest_numbers, content_of(graph), options.trials, list(layers))
    return list(dict.fromkeys(layer for index, layer in layers.items() if largest[index] > _LARGEST_HALF))


def _release(graphs: Sequence[InferenceGraph], options: Options) -> str:
    needs = {first_release(node): node for graph in graphs for node in graph.all_nodes() if is_builtin(node)}
    causes = {release: f"{node.op} in '{node.layer}'" for release, node in needs.items()}
    causes[OLDEST_RELEASE] = "Every file"
    if may_store_weights_after(graphs):
        causes[WEIGHTS_AFTER_SINCE] = "A file of more than 2 GB"
    release = max(causes, key=release_of)
    if options.min_runtime and release_of(release) > release_of(options.min_runtime):
        raise UnsupportedError(
            f"{causes[release]} needs a runtime of version {release}, and has no older form. Raise --min-runtime."
        )
    return release


def _refuse_flex(graph: InferenceGraph, options: Options) -> None:
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    for node in graph.all_nodes():
        if not is_builtin(node):
            dtype = next((x.dtype for x in (*node.inputs, *node.outputs) if x.dtype not in ("int32", "bool")), "int32")
            layers[node.layer][f"{node.op} ({dtype})"] = None
    if layers:
        found = [f"  {layer}: {', '.join(ops)}" for layer, ops in layers.items()]
        way_out = (
            "Cut the model before them with --outputs."
            if options.target in DEVICES
            else "--quantize cannot calibrate Flex operators, even with --allow-flex. Use float16 or dynamic."
            if options.allow_flex
            else "Pass --allow-flex to keep them as TensorFlow operators (the app then needs the Flex delegate), or "
            "save in another format."
        )
        raise UnsupportedError(
            "\n".join(["These layers need operators that are not TFLite builtins:", *found, way_out])
        )


def load(path: Path, names: Names, key: str) -> Runner:
    path = path.absolute()
    signatures = isolated(interpreter.open_file, path)
    require_names("signature", [key], list(signatures))
    ports, outputs = signatures[key]
    require_names("input", names.inputs, list(ports))
    require_names("output", names.outputs, outputs)

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        results = isolated(interpreter.run_file, path, key, dict(zip(names.inputs, arrays, strict=True)))
        return [results[name] for name in names.outputs]

    shapes, dtypes = zip(*(ports[name] for name in names.inputs), strict=True)
    reset = functools.partial(isolated, interpreter.run_file, path, RESET, {})
    return Runner(run, list(shapes), None, lambda: isolated(interpreter.close_file), dtypes, reset)
