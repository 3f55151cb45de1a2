"""Typed notes: the remarks that the stages of a conversion make for the report.

Any stage may make a `Note`, which is why this module lies below all of them. `report/` renders the notes as text, HTML
and JSON. Code that must tell notes apart reads their `kind` or `severity`, never their text.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, StrEnum


class Severity(StrEnum):
    """How much attention a note or a verdict needs. The values appear in the JSON report."""

    INFO = "info"  # The user need not do anything.
    WARNING = "warning"  # The result is kept, but it has a limit that the user should know.
    ERROR = "error"  # The result is not kept.


class NoteKind(StrEnum):
    """What a note is about. The values appear in the JSON report."""

    WEIGHTS = "weights"  # How a checkpoint's tensors were selected, converted, ignored or rounded.
    SOURCE = "source"  # How the model's class or a pretrained model's files were used.
    GRAPH = "graph"  # Inputs, outputs and layers that were left out, and arguments that were inferred.
    RENAMED = "renamed"  # An input or output has another name in Keras.
    SIZE_LIMIT = "size_limit"  # An axis is fixed or bounded.
    PRECISION = "precision"  # The model computes in another float type than the converted one.
    RANDOMNESS = "randomness"  # The model draws random numbers.
    FILE = "file"  # A fact about a written file, such as its size or its operators.
    DEVICE = "device"  # The result of running a file on a GPU or in TFLite Micro.
    TRAINING = "training"  # The Keras model differs from the original in training mode.
    RUNTIME_FAILURE = "runtime_failure"  # The converted model fails on some inputs, on purpose.
    WEAK_CHECK = "weak_check"  # Validation covered less than usual.
    CALIBRATION = "calibration"  # The calibration data has outliers, or does not cover the example.
    OPTION_IGNORED = "option_ignored"  # A save option could not be applied.
    UNTESTED_VERSION = "untested_version"  # A library is newer than any that transplant was tested with.

    @property
    def severity(self) -> Severity:
        return Severity.WARNING if self in _WARNING_KINDS else Severity.INFO


_WARNING_KINDS = frozenset(
    {
        NoteKind.TRAINING,
        NoteKind.RUNTIME_FAILURE,
        NoteKind.WEAK_CHECK,
        NoteKind.CALIBRATION,
        NoteKind.OPTION_IGNORED,
        NoteKind.UNTESTED_VERSION,
    }
)


class Detail(str):
    """Marks the text of a note that the summary leaves out, such as a count of operators. The full report has it.

    It is a string so that it can lie among the plain lines that a format's writer returns. A text that states a limit
    of the file must never be a detail.
    """


@dataclass(frozen=True)
class Note:
    """One remark for the report. `text` is what the user reads."""

    kind: NoteKind
    text: str

    @property
    def is_detail(self) -> bool:
        return isinstance(self.text, Detail)

    @property
    def severity(self) -> Severity:
        return self.kind.severity

    def __str__(self) -> str:
        return self.text


def notes_of_kind(kind: NoteKind, texts: Iterable[str]) -> list[Note]:
    """Makes a note of each text. A caller uses this for a stage whose remarks are all of one kind."""
    return [Note(kind, text) for text in texts]


def format_size(size_bytes: int) -> str:
    """Returns a file's size as the report writes it: "3.4 kB", "270.2 MB"."""
    return f"{size_bytes / 1e6:.1f} MB" if size_bytes >= 1e5 else f"{size_bytes / 1e3:.1f} kB"


class FailureCause(Enum):
    """Why capture added a run-time check (a `require` node) that the report must mention.

    A config stores only the check's message, so the message has to encode the cause: it opens with the cause's value.
    `message` writes that stored form, and `of_message` reads it. Other checks have no such cause, such as those that
    users write into a config.
    """

    MODEL_RAISES = "PyTorch raises"  # The model raises an exception on this path.
    HANDLER_MAY_RUN = "PyTorch may take the handler"  # The model catches an error that Keras cannot detect exactly.
    EDGE_CASE = "PyTorch gives results of another kind"  # For example, `squeeze` would change the rank there.

    def message(self, rest: str) -> str:
        """Returns the message to store. `rest` continues the sentence, and starts with its own space or comma."""
        return self.value + rest

    @classmethod
    def of_message(cls, message: str) -> "FailureCause | None":
        """Returns the cause that a stored message encodes, if it encodes one."""
        return next((cause for cause in cls if message.startswith(cause.value)), None)
