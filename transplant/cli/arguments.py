"""The commands and their options."""

import argparse
import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

_EXIT_STATUS = "exit status: 0 done, 1 parity failed, 2 bad input, 3 unsupported operator, 4 a fault in transplant"
_DEBUG = "show the traceback of an error, and verify the graph after each pass"
_ARRAY_FILES: dict[str, Any] = {"type": Path, "action": "append", "default": [], "metavar": "NPZ"}
_NAMES: dict[str, Any] = {
    "type": lambda text: [name.strip() for name in text.split(",")],
    "action": "extend",
    "default": [],
    "metavar": "NAME,...",
}
STANDARD_OUTPUT = Path("-")


class _Command(argparse.ArgumentParser):
    """Lets an optional positional argument follow an option, which argparse alone does not."""

    intermixed = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self.intermixed:
            return super().parse_known_args(args, namespace)
        self.intermixed = False  # the intermixed parse calls this method
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self.intermixed = True


def _file(*suffixes: str) -> Callable[[str], Path]:
    """The suffix keeps `--json model.keras` from taking, and overwriting, the next argument."""

    def checked(text: str) -> Path:
        if text not in suffixes and Path(text).suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"expected a file name that ends in {suffixes[0]}, not '{text}'")
        return Path(text)

    return checked


def _pair(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not sign or not name:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not '{text}'")
    return name.strip(), value


def _numbers(text: str) -> dict[str, int]:
    pairs = [_pair(part) for part in text.split(",")]
    if not all(re.fullmatch(r"[0-9]{1,18}", value.strip()) for _, value in pairs):
        raise argparse.ArgumentTypeError(f"expected whole numbers, as in height=360,width=480, not '{text}'")
    return {name: int(value) for name, value in pairs}


def _bounds(text: str) -> tuple[str, dict[str, int]]:
    axis, colon, limits = text.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError(f"expected AXIS:LIMITS, as in height:min=32,multiple_of=8, not '{text}'")
    return axis, _numbers(limits)


def _input(text: str) -> dict[str, Any]:
    found = re.fullmatch(
        r"(?:([^=:,]+)=)?([\w, ]*)(?::([\w.]+))?(?::(-?\d+(?:\.\d+)?)\.\.(-?\d+(?:\.\d+)?))?", text, re.ASCII
    )
    if not found:
        raise argparse.ArgumentTypeError(
            f"expected [NAME=]SHAPE[:DTYPE][:LOW..HIGH], as in ids=batch,16:int64, not '{text}'"
        )
    name, shape, dtype, *span = found.groups()
    axes = [part.strip() for part in shape.split(",") if part.strip()]
    return {
        "name": name,
        "shape": [int(axis) if axis.isdigit() else axis for axis in axes],
        "dtype": dtype or "float32",
        "range": [float(bound) if "." in bound else int(bound) for bound in span] if span[0] else None,
    }


def _seed(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f"expected a whole number, not '{text}'")
    return int(text)


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0 and below 1, such as 1e-3, not '{text}'")


def _add_tolerance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance", type=_tolerance, metavar="SHARE", help="the largest relative error that passes (default: 1e-4)"
    )


def _add_inputs(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--input",
        type=_input,
        action="append",
        default=[],
        required=required,
        metavar="[NAME=]SHAPE[:DTYPE][:LOW..HIGH]",
        help="one input of the model; a word in the shape names a dynamic axis: batch,3,height,width",
    )
    parser.add_argument(
        "--axis", type=_bounds, action="append", default=[], metavar="AXIS:LIMITS", help="height:min=32,multiple_of=8"
    )


def _add_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--size", type=_numbers, action="append", default=[], metavar="AXIS=N,...", help="example sizes of dynamic axes"
    )


def _add_plugins(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="import this file or module, for its mappings"
    )


def _add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="replace a file that transplant did not write, or that was changed since"
    )


def _add_reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a file or folder of weights")
    _add_trust(parser)


def _add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust-pickle", action="store_true", help="let the checkpoint run code while it loads")


def _add_checking(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--key", help="the set of weights to take, where several fit")
    parser.add_argument(
        "--inputs", **_ARRAY_FILES, help="also check on your own inputs: input_0, ... in PyTorch's axes"
    )
    parser.add_argument("--seed", type=_seed, default=0, help="for the inputs that the check draws")
    _add_tolerance(parser)
    parser.add_argument("--nested", action="store_true", help="a sub-model for each module that has several layers")
    parser.add_argument("--outputs", **_NAMES, help="keep only these outputs, or those of the modules at these paths")
    _add_size(parser)
    _add_plugins(parser)


def _add_reporting(parser: argparse.ArgumentParser) -> None:
    _add_checking(parser)
    parser.add_argument(
        "--layout", choices=["channels_last", "torch"], default="channels_last", help="of image inputs and outputs"
    )
    parser.add_argument(
        "--reference", **_ARRAY_FILES, help="also check on input_0, ... and output_0, ... of the original"
    )
    _add_reports(parser)


def _add_reports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", type=_file(".html", ".htm"), metavar="FILE.html", help="write the report as a page")
    parser.add_argument(
        "--json",
        type=_file(".json", str(STANDARD_OUTPUT)),
        nargs="?",
        const=STANDARD_OUTPUT,
        metavar="FILE.json",
        help="write the report as JSON; without a file, to standard output",
    )


def _add_outputs(parser: argparse.ArgumentParser, default: str) -> None:
    formats = f".keras, .h5, .tflite, .cc, .pb, .py or a SavedModel folder; may be repeated (default: {default})"
    parser.add_argument("-o", "--output", type=Path, action="append", metavar="OUT", help=formats)


def _add_saving(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--static", action="store_true", help="fix every axis at the example's size")
    parser.add_argument(
        "--int32", action="store_true", help="give a deployment file int32 inputs and outputs, for int64"
    )
    parser.add_argument("--stateful", action="store_true", help="keep the model's state inside a .tflite or SavedModel")
    parser.add_argument("--allow-flex", action="store_true", help="let a .tflite file hold TensorFlow operators")
    parser.add_argument("--quantize", choices=["float16", "dynamic", "int4", "int8", "int16x8"], help="for .tflite")
    parser.add_argument(
        "--calibration", type=Path, metavar="PATH", help="for int8 and int16x8: a stack in an .npz file, or pictures"
    )
    parser.add_argument("--io-dtype", choices=["int8", "uint8"], help="for an int8 file's inputs and outputs")
    parser.add_argument("--keep-float", **_NAMES, help="layers or modules that are not quantized")
    parser.add_argument("--target", choices=["cpu", "gpu", "micro"], help="write the file for that hardware")
    parser.add_argument(
        "--gpu-precision",
        choices=["float16", "float32"],
        help="what the app will run a --target gpu file in (default: float16, which also checks float32)",
    )
    parser.add_argument("--min-runtime", metavar="VERSION", help="the oldest TensorFlow Lite to open it, such as 2.14")
    parser.add_argument("--labels", type=Path, metavar="FILE", help="the classes' names, one a line, for the metadata")
    parser.add_argument(
        "--max-error", type=float, metavar="SHARE", help="the most rms error of a quantized file, such as 0.05, or inf"
    )
    _add_force(parser)
    parser.add_argument("--dump", metavar="FOLDER", help="write the graph there, as text, after each stage and pass")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="transplant", description="Move a trained PyTorch model into TensorFlow/Keras 3.", epilog=_EXIT_STATUS
    )
    parser.add_argument("--debug", action="store_true", help=_DEBUG)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", parser_class=_Command)

    def command(name: str, summary: str) -> _Command:
        added = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_STATUS, allow_abbrev=False)
        added.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help=_DEBUG)
        return added

    convert = command("convert", "convert a checkpoint, and keep the files that match PyTorch")
    convert.add_argument(
        "checkpoint",
        type=Path,
        help="a file or folder of weights; or hf:NAME, timm:NAME or a downloaded model's folder",
    )
    _add_trust(convert)
    convert.add_argument(
        "config",
        type=Path,
        nargs="?",
        help="a YAML spec, or a shipped one's name; none for a .pt2 file or a named model",
    )
    _add_outputs(convert, "model.keras, or with --generate model.tflite")
    convert.add_argument("--generate", action="store_true", help="signatures over a key-value cache, for `generate`")
    convert.add_argument("--trust-remote-code", action="store_true", help="let a model's own repository run code")
    convert.add_argument(
        "--text-only", action="store_true", help="convert a multimodal model without its pictures or sound"
    )
    _add_reporting(convert)
    _add_inputs(convert, required=False)
    _add_saving(convert)

    export = command("export", "write a Keras model in other formats, checked against it; needs no PyTorch")
    export.add_argument("model", type=Path, help="a .keras, .h5 or .py file, such as one that you have fine-tuned")
    _add_outputs(export, "model.tflite")
    export.add_argument("--inputs", **_ARRAY_FILES, help="check on your own inputs: input_0, ... in Keras' axes")
    export.add_argument("--seed", type=_seed, default=0, help="for the inputs that the check draws")
    _add_tolerance(export)
    _add_saving(export)
    _add_reports(export)

    generate = command("generate", "continue a text with a file that was converted with --generate; needs no PyTorch")
    generate.add_argument("model", type=Path, help="the .tflite file or SavedModel folder")
    generate.add_argument("prompt", nargs="?", help="the text to continue, or to encode")
    generate.add_argument("--inputs", type=Path, metavar="NPZ", help="inputs by name, such as input_features")
    generate.add_argument("--tokenizer", type=Path, metavar="JSON", help="in place of the one in the file")
    generate.add_argument("--max-new-tokens", type=int, default=64, metavar="N", help="default: 64")
    generate.add_argument("--temperature", type=float, help="draw the tokens; without it or the next two, greedy")
    generate.add_argument("--top-k", type=int, metavar="N", help="draw among this many of the best")
    generate.add_argument("--top-p", type=float, metavar="SHARE", help="draw among the best that make up this share")
    generate.add_argument("--seed", type=_seed, help="for the same draws each time")

    check = command("check", "compare a file that was saved earlier with PyTorch")
    _add_reading(check)
    check.add_argument("config", type=Path, help="the YAML spec")
    check.add_argument("model", type=Path, nargs="?", help="the converted file; with --gradients it may be left out")
    check.add_argument("--gradients", action="store_true", help="also compare the gradient of every trainable weight")
    _add_reporting(check)
    convert.intermixed = generate.intermixed = check.intermixed = True

    restore = command("restore", "write the weights of a fine-tuned Keras model as a PyTorch checkpoint")
    restore.add_argument("model", type=Path, help="the tuned .keras, .h5 or .py file")
    restore.add_argument("config", type=Path, help="the YAML spec that it was converted with")
    restore.add_argument(
        "--like", dest="checkpoint", type=Path, required=True, help="the checkpoint that it was converted from"
    )
    restore.add_argument("-o", "--output", type=Path, help="a .pth or .safetensors file (default: tuned.pth)")
    _add_force(restore)
    _add_trust(restore)
    _add_checking(restore)

    init = command("init", "write the spec of a model class")
    init.add_argument("source", metavar="FILE.py:CLASS", help="or package.module:name; it is imported and called")
    init.add_argument(
        "--arg", type=_pair, action="append", default=[], metavar="NAME=VALUE", help="for the constructor"
    )
    init.add_argument("-o", "--output", type=Path, default=Path("config.yaml"), help="default: config.yaml")
    _add_force(init)
    _add_inputs(init, required=True)
    _add_size(init)
    _add_plugins(init)

    _add_reading(command("inspect", "show what a checkpoint holds"))

    layers = command("layers", "list the layer types, or show one type's arguments")
    shown = layers.add_mutually_exclusive_group()
    shown.add_argument("name", nargs="?", help="a type, such as Conv2d")
    shown.add_argument("--schema", action="store_true", help="print the JSON Schema of a spec, for editors")
    _add_plugins(layers)

    demo = command("demo", "train a small segmenter and convert it, with nothing to download")
    demo.add_argument(
        "folder", type=Path, nargs="?", default=Path("demo"), help="for the example's files (default: demo)"
    )
    _add_force(demo)
    return parser
