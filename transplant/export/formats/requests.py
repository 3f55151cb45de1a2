"""Which options go together, in any format."""

import re
from numbers import Real

from transplant.errors import TransplantError
from transplant.export.options import CALIBRATED, DEVICES, GpuPrecision, Options, Quantization, Target

OFFSET_LIMIT = 2**31 - 1  # protocol buffers and flatbuffers count bytes in a signed 32-bit integer
_MODES = {
    Target.MICRO: (None, *CALIBRATED),
    Target.GPU: (None, Quantization.FLOAT16, Quantization.DYNAMIC, Quantization.INT8),
}


def check_options(options: Options, weight_bytes: int) -> None:
    mode, target = options.quantize, options.target
    for flag, given, known in (
        ("--quantize", mode, list(Quantization)),
        ("--target", target, list(Target)),
        ("--io-dtype", options.io_dtype, ["int8", "uint8"]),
        ("--gpu-precision", options.gpu_precision, list(GpuPrecision)),
    ):
        if given is not None and given not in known:
            raise TransplantError(f"{flag} is one of {', '.join(known)}, not {given!r}.")
    if target in DEVICES and mode not in _MODES[target]:
        raise TransplantError(
            f"--target {target} has no kernels for {mode}. Use {' or '.join(map(str, _MODES[target][1:]))}."
        )
    if target in DEVICES and options.allow_flex:
        raise TransplantError(f"--target {target} runs no Flex operators. Drop --allow-flex.")
    if options.gpu_precision and target != Target.GPU:
        raise TransplantError("--gpu-precision is for --target gpu. Add that.")
    if options.io_dtype and mode != Quantization.INT8:
        raise TransplantError("--io-dtype is for --quantize int8. Add that.")
    if options.keep_float and not mode:
        raise TransplantError("--keep-float names the layers that --quantize leaves alone. Add that.")
    if options.min_runtime is not None and not re.fullmatch(
        r"\d\.\d\d?(\.\d\d?)?", options.min_runtime if isinstance(options.min_runtime, str) else ""
    ):
        raise TransplantError(
            f"--min-runtime is a version of TensorFlow Lite as text, such as '2.14', not {options.min_runtime!r}."
        )
    if (
        mode in CALIBRATED
        and not len(options.calibration)
        and not (options.has_trained_scales and mode == Quantization.INT8)
    ):
        raise TransplantError(
            f"--quantize {mode} needs calibration samples. Give real inputs (--calibration, or --inputs samples.npz), "
            "or use --quantize dynamic."
        )
    if mode not in CALIBRATED and len(options.calibration):
        raise TransplantError(
            "Calibration samples are used only by --quantize int8 and int16x8. Add one, or drop them."
        )
    if options.max_error is not None and not mode:
        raise TransplantError(
            "--max-error is for quantized files. Add --quantize, or loosen an exact one with --tolerance."
        )
    if options.max_error is not None and not (isinstance(options.max_error, Real) and options.max_error > 0):
        raise TransplantError(f"--max-error is a share above 0, such as 0.05, or inf; not {options.max_error!r}.")
    if mode in CALIBRATED and weight_bytes > OFFSET_LIMIT:
        raise TransplantError(f"--quantize {mode} takes at most 2 GB of float weights. Use --quantize dynamic.")
