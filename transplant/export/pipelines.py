"""The passes of each format, in order. Those in one inner list take turns until none changes anything."""

import bisect
import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from transplant._support.stages import dump
from transplant.export.ir.from_keras import read_model
from transplant.export.ir.graph import InferenceGraph
from transplant.export.ir.inspection import to_text
from transplant.export.ir.passes import Pipeline, Rewriting
from transplant.export.ir.replay import replay
from transplant.export.ir.tracing import OperatorTracer
from transplant.export.lite import builtin_ops
from transplant.export.lite.legalize import (
    accumulation,
    arithmetic,
    carried_float64,
    complex_numbers,
    control_flow,
    demote_float64,
    dtypes,
    empty_tensors,
    emulate_float64,
    linear_algebra,
    non_finite,
    pooling,
    ranks,
    slices,
    structure,
    tensor_lists,
)
from transplant.export.lite.optimize import batch_loop, convolutions, merge_matmuls, xnnpack
from transplant.export.lite.quantization import integers, trained
from transplant.export.lite.targets import four_axes, gpu_forms, half_precision, micro_kernels, narrow
from transplant.export.lite.versions import WIDE_BROADCASTS_SINCE, release_of
from transplant.export.options import CALIBRATED, DEVICES, Options, Quantization, Target
from transplant.export.passes import (
    activations,
    division,
    duplicates,
    folding,
    for_tensorflow,
    known_lists,
    less_work,
    linear,
    long_sums,
    simplify,
    subpixel,
)
from transplant.export.passes.winograd.rules import GATHERED_WINOGRAD, WINOGRAD
from transplant.export.runner import RunFunction

MAX_UNROLLED = 512  # steps of one loop
LEAN: Pipeline = [
    [simplify.SIMPLIFY, long_sums.NARROW_SUMS, division.PLAIN_DIVISION, linear.LINEAR_FORMS],
    [activations.ACTIVATIONS],  # before folding, which would take their constants away
    [simplify.SIMPLIFY, folding.FOLDING],
    [simplify.SIMPLIFY, less_work.LESS_WORK],
    [duplicates.DUPLICATES],  # last, because the others hold back from a value with several readers
]
# TensorFlow's sums over the last axes are accurate at any length.
ACCURATE_IN_TENSORFLOW: Pipeline = [
    [long_sums.centring(math.inf)],
    [long_sums.LONG_PRODUCTS, long_sums.long_sums(math.inf)],
]
TO_BUILTIN_FORMS = [
    simplify.SIMPLIFY,
    linear.LINEAR_FORMS,
    complex_numbers.COMPLEX,
    emulate_float64.DOUBLES,
    arithmetic.ARITHMETIC,
    linear_algebra.LINEAR_ALGEBRA,
    structure.STRUCTURE,
    empty_tensors.EMPTY_TENSORS,
    pooling.POOLING,
    dtypes.DTYPES,
    slices.SLICES,
    ranks.RANKS,
    convolutions.CONVOLUTIONS,
    subpixel.SUBPIXEL,
    xnnpack.FOR_XNNPACK,
]


def frozen_graph(options: Options) -> Pipeline:
    return [*LEAN, *ACCURATE_IN_TENSORFLOW, [division.EXACT_DIVISION]]


def saved_model(options: Options, may_pack: bool = False) -> Pipeline:
    """`may_pack`: more kernels may become constants of the graph."""
    for_its_kernels = [simplify.SIMPLIFY, subpixel.SUBPIXEL, for_tensorflow.FOR_TENSORFLOW, folding.FOLDING]
    fast = [[GATHERED_WINOGRAD], [simplify.SIMPLIFY]] * (options.target == Target.CPU)
    return [
        *LEAN,
        *ACCURATE_IN_TENSORFLOW,
        for_its_kernels,
        *fast,
        *[[for_tensorflow.PRODUCTS_BY_CONVOLUTION]] * may_pack,
        [division.EXACT_DIVISION],
    ]


def _lowering(options: Options, loud_layers: Collection[str]) -> Pipeline:
    """The steps that leave only operators with a builtin form on the target."""
    is_integer = options.quantize in CALIBRATED  # such a file adds exactly, and holds no infinity or NaN to keep
    demotion = demote_float64.singles(checks_range=options.target not in DEVICES and not is_integer)
    plain = [] if options.allow_flex else [carried_float64.CARRIED_DOUBLES, demotion]
    if not options.quantize and options.target not in DEVICES:  # quantized, each product needs scales of its own
        plain.append(merge_matmuls.MERGED_PRODUCTS)
    steps = [[accumulation.NARROW_SCANS], [*plain, tensor_lists.TENSOR_LISTS]]
    if options.target == Target.GPU:
        steps += [[half_precision.rescaled_norms(loud_layers)], [half_precision.LOST_EPSILONS]]
    forms = TO_BUILTIN_FORMS
    if options.min_runtime and release_of(options.min_runtime) < release_of(WIDE_BROADCASTS_SINCE):
        forms = [*forms, ranks.FOR_OLD_RUNTIMES]
    if not is_integer:
        steps.append([long_sums.centring()])
        scans = accumulation.SCANS_IN_BLOCKS if options.target in DEVICES else accumulation.EXACT_SCANS
        forms = [long_sums.long_sums(), scans, long_sums.LONG_PRODUCTS, *forms]
    if options.target == Target.GPU:
        steps += [[narrow.NARROW], [four_axes.FOUR_AXES, gpu_forms.FOR_GPU, *forms]]
        return [*steps, [narrow.NARROW], [simplify.SIMPLIFY], [gpu_forms.SCALAR_OUTPUTS]]
    if options.target == Target.MICRO:
        return [*steps, [narrow.NARROW], [*forms, micro_kernels.FOR_MICRO]]
    if is_integer:
        return [*steps, forms]
    forms = [*forms, non_finite.EXTREMES]
    if options.target == Target.CPU and not options.quantize:  # which would round what the transforms then amplify
        steps += [forms, [batch_loop.ONE_BY_ONE], [WINOGRAD]]
    return [*steps, forms, [pooling.KEEPING_NAN]]


def tflite(options: Options, loud_layers: Collection[str] = ()) -> Pipeline:
    """`loud_layers` hold numbers beyond float16."""
    is_integer = options.quantize in CALIBRATED
    keeps_grids = options.quantize == Quantization.INT8 and options.has_trained_scales
    without_nan = [[pooling.DROPPING_NAN]] if is_integer or options.target in DEVICES else []
    return [
        *without_nan,
        *[[known_lists.KNOWN_LISTS]] * options.unrolls,
        *[[trained.TRAINED_GRIDS]] * keeps_grids,
        *[[trained.ROUNDED_BY_THE_KERNEL]] * (options.quantize == Quantization.DYNAMIC and options.has_trained_scales),
        *LEAN,
        *[[integers.BEFORE_INT8]] * is_integer,
        *_lowering(options, loud_layers),
        [control_flow.LATE_SHAPES, structure.OWN_OUTPUTS, empty_tensors.READABLE_OUTPUTS],
        [*[trained.GRIDS_AS_COPIES] * keeps_grids, builtin_ops.SELECTION],
    ]


def inference_graph(
    model: keras.Model, options: Options, pipeline: Pipeline, rewriting: Rewriting | None = None
) -> InferenceGraph:
    with OperatorTracer(MAX_UNROLLED * options.unrolls, 4 if options.target == Target.GPU else 8).as_default():
        graph = read_model(model, options)
        dump("keras", lambda: to_text(graph))
        (rewriting or Rewriting()).run(graph, pipeline)
    return graph


def blame(model: keras.Model, options: Options, pipeline: Pipeline, is_right: Callable[[RunFunction], bool]) -> str:
    """Finds the first rewrite after which the graph is wrong, by running it in TensorFlow after ever fewer."""
    options = replace(options, int32=False, state=None)
    before_builtins = list(itertools.takewhile(lambda step: builtin_ops.SELECTION not in step, pipeline))

    def is_wrong_after(count: int) -> bool:
        graph = inference_graph(model, options, before_builtins, Rewriting(count))
        run = tf.function(lambda inputs: replay(graph, inputs, lambda value: tf.constant(value.array)), autograph=False)
        return not is_right(lambda arrays: [np.asarray(y) for y in run(list(map(tf.constant, arrays)))])

    inference_graph(model, options, before_builtins, every := Rewriting())
    steps = ["the reading of the Keras model", *every.log, "the writing of the file, or in its runtime"]
    return steps[bisect.bisect(range(len(steps) - 1), False, key=is_wrong_after)]
