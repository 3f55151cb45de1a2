"""Defines the commands and their flags. `commands.py` has a function for each command, which gets the parsed result.

The flags for saving are not listed here. They are made from the fields of `SaveOptions`, which also validates them.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transplant.cli import values
from transplant.export.save_options import SaveOptions, flag_name

STANDARD_OUTPUT = Path("-")  # This is the value of a `--json` without a file.
_EXIT_STATUS = "exit status: 0 done, 1 parity failed, 2 bad input, 3 unsupported operator, 4 a fault in transplant"
_DEBUG_HELP = "show the traceback of an error, and verify the graph after each pass"
# These are keywords for `add_argument`: for a flag that takes a file each time, and one that takes a list of names.
_ARRAY_FILES: dict[str, Any] = {"type": Path, "action": "append", "default": [], "metavar": "NPZ"}
_NAMES: dict[str, Any] = {"type": values.parse_names, "action": "extend", "default": [], "metavar": "NAME,..."}


class _CommandParser(argparse.ArgumentParser):
    """The parser of one command.

    Attributes:
        intermixed: Lets an optional positional argument follow a flag, as in `convert a.pth -o b.keras config.yaml`.
            argparse supports that only through `parse_known_intermixed_args`, which it never calls for a command.
    """

    intermixed = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self.intermixed:
            return super().parse_known_args(args, namespace)
        self.intermixed = False  # The intermixed parse calls this method again.
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self.intermixed = True


def make_parser() -> argparse.ArgumentParser:
    """Returns the parser of the whole command line. The name of the chosen command is stored as `command`."""
    parser = argparse.ArgumentParser(
        prog="transplant", description="Move a trained PyTorch model into TensorFlow/Keras 3.", epilog=_EXIT_STATUS
    )
    parser.add_argument("--debug", action="store_true", help=_DEBUG_HELP)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", parser_class=_CommandParser)

    def add(name: str, define: Callable[[_CommandParser], None], summary: str) -> None:
        command = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_STATUS, allow_abbrev=False)
        # With no default of its own, this flag leaves a `--debug` before the command's name in effect.
        command.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help=_DEBUG_HELP)
        define(command)

    add("convert", _define_convert, "convert a checkpoint, and keep the files that match PyTorch")
    add("export", _define_export, "write a Keras model in other formats, checked against it; needs no PyTorch")
    add(
        "generate", _define_generate, "continue a text with a file that was converted with --generate; needs no PyTorch"
    )
    add("check", _define_check, "compare a file that was saved earlier with PyTorch")
    add("restore", _define_restore, "write the weights of a fine-tuned Keras model as a PyTorch checkpoint")
    add("init", _define_init, "write the spec of a model class")
    add("inspect", _add_checkpoint, "show what a checkpoint holds")
    add("layers", _define_layers, "list the layer types, or show one type's arguments")
    add("demo", _define_demo, "train a small segmenter and convert it, with nothing to download")
    return parser


def _define_convert(parser: _CommandParser) -> None:
    parser.intermixed = True
    parser.add_argument(
        "checkpoint",
        type=Path,
        help="a file or folder of weights; or hf:NAME, timm:NAME or a downloaded model's folder",
    )
    _add_trust_pickle(parser)
    parser.add_argument(
        "config",
        type=Path,
        nargs="?",
        help="a YAML spec, or a shipped one's name; none for a .pt2 file or a named model",
    )
    _add_model_outputs(parser, default="model.keras, or with --generate model.tflite")
    parser.add_argument("--generate", action="store_true", help="signatures over a key-value cache, for `generate`")
    parser.add_argument("--trust-remote-code", action="store_true", help="let a model's own repository run code")
    parser.add_argument(
        "--text-only", action="store_true", help="convert a multimodal model without its images or sound"
    )
    _add_job_options(parser)
    _add_layout_and_references(parser)
    _add_report_files(parser)
    _add_input_descriptions(parser, required=False)
    _add_save_options(parser)


def _define_export(parser: _CommandParser) -> None:
    parser.add_argument("model", type=Path, help="a .keras, .h5 or .py file, such as one that you have fine-tuned")
    _add_model_outputs(parser, default="model.tflite")
    parser.add_argument("--inputs", **_ARRAY_FILES, help="check on your own inputs: input_0, ... in Keras' axes")
    _add_seed_and_tolerance(parser)
    _add_save_options(parser)
    _add_report_files(parser)


def _define_generate(parser: _CommandParser) -> None:
    parser.intermixed = True
    parser.add_argument("model", type=Path, help="the .tflite file or SavedModel folder")
    parser.add_argument("prompt", nargs="?", help="the text to continue, or to encode")
    parser.add_argument("--inputs", type=Path, metavar="NPZ", help="inputs by name, such as input_features")
    parser.add_argument("--tokenizer", type=Path, metavar="JSON", help="in place of the one in the file")
    parser.add_argument("--max-new-tokens", type=int, default=64, metavar="N", help="default: 64")
    parser.add_argument("--temperature", type=float, help="draw the tokens; without it or the next two, greedy")
    parser.add_argument("--top-k", type=int, metavar="N", help="draw among this many of the best")
    parser.add_argument("--top-p", type=float, metavar="SHARE", help="draw among the best that make up this share")
    parser.add_argument("--seed", type=values.parse_seed, help="for the same draws each time")


def _define_check(parser: _CommandParser) -> None:
    parser.intermixed = True
    _add_checkpoint(parser)
    parser.add_argument("config", type=Path, help="the YAML spec")
    parser.add_argument("model", type=Path, nargs="?", help="the converted file; with --gradients it may be left out")
    parser.add_argument("--gradients", action="store_true", help="also compare the gradient of every trainable weight")
    _add_job_options(parser)
    _add_layout_and_references(parser)
    _add_report_files(parser)


def _define_restore(parser: _CommandParser) -> None:
    parser.add_argument("model", type=Path, help="the tuned .keras, .h5 or .py file")
    parser.add_argument("config", type=Path, help="the YAML spec that it was converted with")
    parser.add_argument(
        "--like", dest="checkpoint", type=Path, required=True, help="the checkpoint that it was converted from"
    )
    parser.add_argument("-o", "--output", type=Path, help="a .pth or .safetensors file (default: tuned.pth)")
    _add_force(parser)
    _add_trust_pickle(parser)
    _add_job_options(parser)


def _define_init(parser: _CommandParser) -> None:
    parser.add_argument("source", metavar="FILE.py:CLASS", help="or package.module:name; it is imported and called")
    parser.add_argument(
        "--arg",
        type=values.parse_assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for the constructor",
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("config.yaml"), help="default: config.yaml")
    _add_force(parser)
    _add_input_descriptions(parser, required=True)
    _add_size(parser)
    _add_plugins(parser)


def _define_layers(parser: _CommandParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("name", nargs="?", help="a type, such as Conv2d")
    either.add_argument("--schema", action="store_true", help="print the JSON Schema of a spec, for editors")
    _add_plugins(parser)


def _define_demo(parser: _CommandParser) -> None:
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path("demo"), help="for the example's files (default: demo)"
    )
    _add_force(parser)


def _add_save_options(parser: _CommandParser) -> None:
    """Adds a flag for each field of `SaveOptions`, and the two other flags that every saving command has.

    argparse shows the choices but does not enforce them, so that `SaveOptions` gives the same error as in Python.
    """
    defaults = SaveOptions()
    for name, flag in SaveOptions.flags().items():
        default = getattr(defaults, name)
        if default is False:
            parser.add_argument(flag_name(name), action="store_true", help=flag.help)
        elif default == ():
            parser.add_argument(flag_name(name), **_NAMES, help=flag.help)
        else:
            metavar = flag.metavar or f"{{{','.join(flag.choices)}}}"
            parser.add_argument(flag_name(name), type=flag.parse, metavar=metavar, help=flag.help)
    parser.add_argument(
        "--calibration", type=Path, metavar="PATH", help="for int8 and int16x8: a stack in an .npz file, or images"
    )
    parser.add_argument("--dump", metavar="FOLDER", help="write the graph there, as text, after each stage and pass")


def _add_job_options(parser: _CommandParser) -> None:
    """Adds the flags of every command that converts a checkpoint: `convert`, `check` and `restore`."""
    parser.add_argument("--key", help="the set of weights to take, where several fit")
    parser.add_argument(
        "--inputs", **_ARRAY_FILES, help="also check on your own inputs: input_0, ... in PyTorch's axes"
    )
    _add_seed_and_tolerance(parser)
    parser.add_argument("--nested", action="store_true", help="a sub-model for each module that has several layers")
    parser.add_argument("--outputs", **_NAMES, help="keep only these outputs, or those of the modules at these paths")
    _add_size(parser)
    _add_plugins(parser)


def _add_seed_and_tolerance(parser: _CommandParser) -> None:
    parser.add_argument("--seed", type=values.parse_seed, default=0, help="for the inputs that the check draws")
    parser.add_argument(
        "--tolerance",
        type=values.parse_tolerance,
        metavar="SHARE",
        help="the largest relative error that passes (default: 1e-4)",
    )


def _add_layout_and_references(parser: _CommandParser) -> None:
    parser.add_argument(
        "--layout", choices=["channels_last", "torch"], default="channels_last", help="of image inputs and outputs"
    )
    parser.add_argument(
        "--reference", **_ARRAY_FILES, help="also check on input_0, ... and output_0, ... of the original"
    )


def _add_report_files(parser: _CommandParser) -> None:
    parser.add_argument(
        "--report", type=values.file_ending_in(".html", ".htm"), metavar="FILE.html", help="write the report as a page"
    )
    parser.add_argument(
        "--json",
        type=values.file_ending_in(".json", str(STANDARD_OUTPUT)),
        nargs="?",
        const=STANDARD_OUTPUT,
        metavar="FILE.json",
        help="write the report as JSON; without a file, to standard output",
    )


def _add_model_outputs(parser: _CommandParser, default: str) -> None:
    formats = f".keras, .h5, .tflite, .cc, .pb, .py or a SavedModel folder; may be repeated (default: {default})"
    parser.add_argument("-o", "--output", type=Path, action="append", metavar="OUT", help=formats)


def _add_input_descriptions(parser: _CommandParser, required: bool) -> None:
    parser.add_argument(
        "--input",
        type=values.parse_input,
        action="append",
        default=[],
        required=required,
        metavar="[NAME=]SHAPE[:DTYPE][:LOW..HIGH]",
        help="one input of the model; a word in the shape names a dynamic axis: batch,3,height,width",
    )
    parser.add_argument(
        "--axis",
        type=values.parse_axis_bounds,
        action="append",
        default=[],
        metavar="AXIS:LIMITS",
        help="height:min=32,multiple_of=8",
    )


def _add_size(parser: _CommandParser) -> None:
    parser.add_argument(
        "--size",
        type=values.parse_named_integers,
        action="append",
        default=[],
        metavar="AXIS=N,...",
        help="example sizes of dynamic axes",
    )


def _add_plugins(parser: _CommandParser) -> None:
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="import this file or module, for its mappings"
    )


def _add_force(parser: _CommandParser) -> None:
    """Adds `--force` to a command that writes files, but takes no other save option."""
    parser.add_argument("--force", action="store_true", help=SaveOptions.flags()["force"].help)


def _add_checkpoint(parser: _CommandParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a file or folder of weights")
    _add_trust_pickle(parser)


def _add_trust_pickle(parser: _CommandParser) -> None:
    parser.add_argument("--trust-pickle", action="store_true", help="let the checkpoint run code while it loads")
