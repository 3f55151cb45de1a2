"""Defines the commands and their flags. `commands.py` has a function for each command, which gets the parsed result.

The flags for saving are not listed here. They are made from the fields of `SaveOptions`, which also validates them.
"""

import argparse
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Any

from transplant._support import versions
from transplant.cli import values
from transplant.cli.examples import EXAMPLES
from transplant.cli.generate import define_generate
from transplant.export.save_options import SaveOptions, flag_name

STANDARD_OUTPUT = Path("-")  # This is the value of a `--json` without a file.
_EXIT_STATUS = "exit status: 0 success, 1 parity failed, 2 bad input, 3 model refused, 4 bug in transplant"
_DEBUG_HELP = "show the traceback of an error, and verify the graph after each pass"
# These are keywords for `add_argument`: for a flag that takes a file each time, and one that takes a list of names.
_ARRAY_FILES: dict[str, Any] = {"type": Path, "action": "append", "default": [], "metavar": "NPZ"}
_NAMES: dict[str, Any] = {"type": values.parse_names, "action": "extend", "default": [], "metavar": "NAME,..."}
_ASSIGNMENTS: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME=VALUE"}
_CLASS = "FILE.py:CLASS or package.module:name"


class _Section(StrEnum):
    """The titles under which `--help` groups the flags."""

    FILES = "output files"
    CLASS = "building and calling the model's class"
    INPUTS = "the model's inputs"
    WEIGHTS = "reading the checkpoint"
    PRETRAINED = "Hugging Face and timm models"
    STRUCTURE = "the Keras model"
    DEPLOYMENT = "deployment files"
    CHECK = "the check against the original model"
    REPORT = "the report"


class _CommandParser(argparse.ArgumentParser):
    """The parser of one command.

    Attributes:
        intermixed: Lets an optional positional argument follow a flag, as in `convert a.pth -o b.keras config.yaml`.
            argparse supports that only through `parse_known_intermixed_args`, which it never calls for a command.
    """

    intermixed = False

    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **settings)
        self._sections: dict[_Section, argparse._ArgumentGroup] = {}

    def section(self, title: _Section) -> argparse._ArgumentGroup:
        """Returns the group of flags that `--help` shows under this title. Groups appear in the order of first use."""
        if title not in self._sections:
            self._sections[title] = self.add_argument_group(title)
        return self._sections[title]

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self.intermixed:
            return super().parse_known_args(args, namespace)
        self.intermixed = False  # The intermixed parse calls this method again.
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self.intermixed = True


class _ShowVersions(argparse.Action):
    """Prints the versions and exits. argparse's own `version` action would look them up for every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(versions.describe_installation())
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    """Returns the parser of the whole command line. The name of the chosen command is stored as `command`."""
    parser = argparse.ArgumentParser(
        prog="transplant",
        description="Convert a trained PyTorch model to Keras 3, TensorFlow or LiteRT, and check the result.",
        epilog=_epilog("transplant"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--debug", action="store_true", help=_DEBUG_HELP)
    parser.add_argument(
        "--version", action=_ShowVersions, nargs=0, help="show the versions of transplant and its libraries"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", parser_class=_CommandParser)

    def add(name: str, define: Callable[[_CommandParser], None], summary: str, usage: str) -> None:
        command = commands.add_parser(
            name, help=summary, description=summary, usage=f"%(prog)s {usage} [options]", epilog=_epilog(name)
        )
        # With no default of its own, this flag leaves a `--debug` before the command's name in effect.
        command.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help=_DEBUG_HELP)
        define(command)

    add(
        "convert",
        _define_convert,
        "convert a PyTorch model, and save the files if they match PyTorch",
        "checkpoint [config | FILE.py:CLASS] [-o OUT]",
    )
    add(
        "export",
        _define_export,
        "save a Keras model in other formats, and check each file (needs no PyTorch)",
        "model [-o OUT]",
    )
    add(
        "generate",
        _define_generate,
        "generate text with a file that was converted with --generate (needs no PyTorch)",
        "model [prompt]",
    )
    add("check", _define_check, "compare a converted file with the PyTorch model", "checkpoint config [model]")
    add(
        "restore",
        _define_restore,
        "write the weights of a fine-tuned Keras model as a PyTorch checkpoint",
        "model config --like CHECKPOINT",
    )
    add("init", _define_init, "write the config of a model class", "FILE.py:CLASS --input SHAPE")
    add("inspect", _add_checkpoint, "show the tensors in a checkpoint", "checkpoint")
    add("layers", _define_layers, "list the layer types for configs, or show the arguments of one type", "[name]")
    add("demo", _define_demo, "train a small segmentation model and convert it (needs no download)", "[folder]")
    add("explain", _define_explain, "print a page of the manual, or the help for an error", "[topic]")
    return parser


def _epilog(command: str) -> str:
    """Returns the end of a command's help: its examples, if it has any, and the exit statuses."""
    if command not in EXAMPLES:
        return _EXIT_STATUS
    return f"examples:\n{EXAMPLES[command]}\n{_EXIT_STATUS}"


def _define_convert(parser: _CommandParser) -> None:
    parser.intermixed = True
    parser.add_argument(
        "checkpoint",
        type=Path,
        help="a file or folder of weights, hf:NAME, timm:NAME, or the folder of a downloaded model",
    )
    parser.add_argument(
        "config",
        type=Path,
        nargs="?",
        help=f"the model's class ({_CLASS}), a YAML config, or the name of a built-in config; omit it for a .pt2 file "
        "or a Hugging Face or timm model",
    )
    _add_model_outputs(parser, default="model.keras, or with --generate model.tflite")
    parser.section(_Section.FILES).add_argument(
        "--save-config",
        type=values.file_ending_in(".yaml", ".yml"),
        metavar="FILE.yaml",
        help="also write the model's config, which you can edit and convert again",
    )
    _add_class_options(parser, requires_inputs=False)
    _add_trust_pickle(parser)
    _add_job_options(parser)
    _add_layout_and_references(parser)
    pretrained = parser.section(_Section.PRETRAINED)
    pretrained.add_argument(
        "--generate",
        action="store_true",
        help="convert for text generation with a key-value cache; run the file with `transplant generate`",
    )
    pretrained.add_argument(
        "--context",
        type=int,
        metavar="TOKENS",
        help="with --generate, use a fixed cache of this many tokens (default: a cache that grows; 1024 for .litertlm "
        "files and the targets gpu and web)",
    )
    pretrained.add_argument(
        "--preprocess", action="store_true", help="make the model take pixels from 0 to 255 and normalize them itself"
    )
    pretrained.add_argument(
        "--trust-remote-code", action="store_true", help="allow the code in the model's repository to run"
    )
    pretrained.add_argument(
        "--text-only", action="store_true", help="convert a multimodal model without its image and audio inputs"
    )
    _add_save_options(parser)
    _add_report_options(parser)


def _define_export(parser: _CommandParser) -> None:
    parser.add_argument("model", type=Path, help="a .keras, .h5 or .py file, such as one that you have fine-tuned")
    _add_model_outputs(parser, default="model.tflite")
    _add_save_options(parser)
    parser.section(_Section.CHECK).add_argument(
        "--inputs",
        **_ARRAY_FILES,
        help="check on your own inputs: arrays named like the model's inputs, or input_0, input_1, ..., in the Keras "
        "model's axis order",
    )
    _add_seed_and_tolerance(parser)
    _add_report_options(parser)


def _define_generate(parser: _CommandParser) -> None:
    parser.intermixed = True
    define_generate(parser)


def _define_check(parser: _CommandParser) -> None:
    parser.intermixed = True
    _add_checkpoint(parser)
    parser.add_argument("config", type=Path, help=f"the YAML config, or the model's class as {_CLASS}")
    parser.add_argument(
        "model", type=Path, nargs="?", help="the converted file (optional with --gradients or --backend jax)"
    )
    checking = parser.section(_Section.CHECK)
    checking.add_argument(
        "--gradients",
        action=argparse.BooleanOptionalAction,
        help="also compare the gradient of every trainable weight (default: only on JAX)",
    )
    checking.add_argument(
        "--backend",
        choices=("tensorflow", "jax"),
        default="tensorflow",
        help="the Keras backend on which to check a .keras or .h5 file (default: tensorflow)",
    )
    _add_class_options(parser, requires_inputs=False)
    _add_job_options(parser)
    _add_layout_and_references(parser)
    _add_report_options(parser)


def _define_restore(parser: _CommandParser) -> None:
    parser.add_argument("model", type=Path, help="the fine-tuned .keras, .h5 or .py file")
    parser.add_argument("config", type=Path, help="the YAML config or the class that the model was converted with")
    parser.section(_Section.WEIGHTS).add_argument(
        "--like", dest="checkpoint", type=Path, required=True, help="the checkpoint that the model was converted from"
    )
    parser.section(_Section.FILES).add_argument(
        "-o", "--output", type=Path, help="a .pth or .safetensors file (default: tuned.pth)"
    )
    _add_force(parser)
    _add_trust_pickle(parser)
    _add_class_options(parser, requires_inputs=False)
    _add_job_options(parser)
    _add_verbose(parser)


def _define_init(parser: _CommandParser) -> None:
    parser.add_argument(
        "source",
        metavar="FILE.py:CLASS",
        help="the model's class or a function that builds the model; package.module:name also works",
    )
    parser.section(_Section.FILES).add_argument(
        "-o", "--output", type=Path, default=Path("config.yaml"), help="the config to write (default: config.yaml)"
    )
    _add_force(parser)
    _add_class_options(parser, requires_inputs=True)
    _add_size(parser)
    _add_plugins(parser)


def _define_layers(parser: _CommandParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("name", nargs="?", help="a type, such as Conv2d")
    either.add_argument("--schema", action="store_true", help="print the JSON Schema of a config, for editors")
    _add_plugins(parser)


def _define_demo(parser: _CommandParser) -> None:
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path("demo"), help="the folder to write the files to (default: demo)"
    )
    _add_force(parser)


def _define_explain(parser: _CommandParser) -> None:
    parser.add_argument("topic", nargs="?", help="such as mappings or refusals (default: list the topics)")


def _add_save_options(parser: _CommandParser) -> None:
    """Adds a flag for each field of `SaveOptions`, and the two other flags that every saving command has.

    argparse shows the choices but does not enforce them, so that `SaveOptions` gives the same error as in Python.
    """
    defaults = SaveOptions()
    for name, flag in SaveOptions.flags().items():
        section = parser.section(_Section.FILES if name == "force" else _Section.DEPLOYMENT)
        default = getattr(defaults, name)
        if default is False:
            section.add_argument(flag_name(name), action="store_true", help=flag.help)
        elif default == ():
            section.add_argument(flag_name(name), **_NAMES, help=flag.help)
        else:
            metavar = flag.metavar or f"{{{','.join(flag.choices)}}}"
            section.add_argument(flag_name(name), type=flag.parse, metavar=metavar, help=flag.help)
    parser.section(_Section.DEPLOYMENT).add_argument(
        "--calibration",
        type=Path,
        metavar="PATH",
        help="calibration data for int8 and int16x8: an .npz file of stacked inputs, named as for --inputs, or a "
        "folder of images; with --generate: text, recordings or images",
    )
    parser.add_argument(
        "--dump", metavar="FOLDER", help="write the graph as text into this folder after each stage and pass"
    )


def _add_job_options(parser: _CommandParser) -> None:
    """Adds the flags of every command that converts a checkpoint: `convert`, `check` and `restore`."""
    _add_size(parser)
    weights = parser.section(_Section.WEIGHTS)
    weights.add_argument("--key", help="the set of weights to use, if the checkpoint has several that fit the model")
    weights.add_argument("--ignore", **_NAMES, help="ignore these tensors of the checkpoint; * matches any text")
    structure = parser.section(_Section.STRUCTURE)
    structure.add_argument(
        "--nested", action="store_true", help="make a Keras sub-model for each module that has several layers"
    )
    structure.add_argument(
        "--outputs",
        **_NAMES,
        help="keep only these outputs; a module's path, such as layer3, selects that module's output",
    )
    parser.section(_Section.CHECK).add_argument(
        "--inputs",
        **_ARRAY_FILES,
        help="also check on your own inputs: arrays named like the model's inputs, or input_0, input_1, ..., in "
        "PyTorch's axis order",
    )
    _add_seed_and_tolerance(parser)
    _add_plugins(parser)


def _add_seed_and_tolerance(parser: _CommandParser) -> None:
    check = parser.section(_Section.CHECK)
    check.add_argument("--seed", type=values.parse_seed, default=0, help="the seed of the random inputs (default: 0)")
    check.add_argument(
        "--tolerance",
        type=values.parse_tolerance,
        metavar="ERROR",
        help="the largest relative error that passes (default: 1e-4)",
    )


def _add_layout_and_references(parser: _CommandParser) -> None:
    parser.section(_Section.STRUCTURE).add_argument(
        "--layout",
        choices=["channels_last", "torch"],
        default="channels_last",
        help="the axis order of image inputs and outputs (default: channels_last)",
    )
    parser.section(_Section.CHECK).add_argument(
        "--reference",
        **_ARRAY_FILES,
        help="also check on inputs and outputs that you recorded from the original model: an array for each "
        "input and each output, under its name or as input_0, ... and output_0, ...",
    )


def _add_verbose(parser: _CommandParser) -> None:
    parser.section(_Section.REPORT).add_argument(
        "-v", "--verbose", action="store_true", help="print the full report instead of the summary"
    )


def _add_report_options(parser: _CommandParser) -> None:
    _add_verbose(parser)
    report = parser.section(_Section.REPORT)
    report.add_argument(
        "--report",
        type=values.file_ending_in(".html", ".htm"),
        metavar="FILE.html",
        help="write the report as an HTML page",
    )
    report.add_argument(
        "--json",
        type=values.file_ending_in(".json", str(STANDARD_OUTPUT)),
        nargs="?",
        const=STANDARD_OUTPUT,
        metavar="FILE.json",
        help="write the report as JSON, to standard output if you name no file",
    )


def _add_model_outputs(parser: _CommandParser, default: str) -> None:
    suffixes = ".keras, .h5, .tflite, .litertlm, .json (TensorFlow.js), .cc, .pb, .py"
    formats = (
        f"the file to write: {suffixes}, or a name without a suffix for a SavedModel; may be repeated (default: "
        f"{default})"
    )
    parser.section(_Section.FILES).add_argument(
        "-o", "--output", type=Path, action="append", metavar="OUT", help=formats
    )


def _add_class_options(parser: _CommandParser, requires_inputs: bool) -> None:
    """Adds the flags that say what a config would: the inputs, and how the model is built and called."""
    inputs = parser.section(_Section.INPUTS)
    inputs.add_argument(
        "--input",
        type=values.parse_input,
        action="append",
        default=[],
        required=requires_inputs,
        metavar="[NAME=]SHAPE[:DTYPE][:LOW..HIGH]",
        help="describe one input tensor, as in batch,3,height,width or ids=1,tokens:int64:0..999; a word in the shape "
        "is a dynamic axis; the name data.image means data['image']; repeat for each input",
    )
    inputs.add_argument(
        "--axis",
        type=values.parse_axis_bounds,
        action="append",
        default=[],
        metavar="AXIS:LIMITS",
        help="limit the sizes of a dynamic axis, as in height:min=32,multiple_of=8",
    )
    model = parser.section(_Section.CLASS)
    model.add_argument(
        "--arg",
        type=values.parse_constructor_argument,
        **_ASSIGNMENTS,
        help="an argument of the constructor, as in classes=12; options.width=6 sets a field of an options object; "
        "options=@FILE reads one argument from a JSON or YAML file; @FILE reads all arguments",
    )
    model.add_argument(
        "--constant",
        type=values.parse_assignment,
        **_ASSIGNMENTS,
        help="an argument of forward that is not a tensor, as in iters=12",
    )
    model.add_argument(
        "--recurrent",
        **_NAMES,
        help="arguments of forward that are None in the first call and then get the previous call's last results, "
        "such as a hidden state; NAME=2 uses the result at index 2 instead",
    )
    model.add_argument("--method", metavar="NAME", help="the method or the submodule to convert (default: forward)")


def _add_size(parser: _CommandParser) -> None:
    parser.section(_Section.INPUTS).add_argument(
        "--size",
        type=values.parse_named_integers,
        action="append",
        default=[],
        metavar="AXIS=N,...",
        help="the sizes of dynamic axes in the example inputs; a static file gets these sizes",
    )


def _add_plugins(parser: _CommandParser) -> None:
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="import a file or module that adds mappings"
    )


def _add_force(parser: _CommandParser) -> None:
    """Adds `--force` to a command that writes files, but takes no other save option."""
    parser.section(_Section.FILES).add_argument("--force", action="store_true", help=SaveOptions.flags()["force"].help)


def _add_checkpoint(parser: _CommandParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a file or folder of weights")
    _add_trust_pickle(parser)


def _add_trust_pickle(parser: _CommandParser) -> None:
    parser.section(_Section.WEIGHTS).add_argument(
        "--trust-pickle", action="store_true", help="allow the checkpoint to run code while it loads"
    )
