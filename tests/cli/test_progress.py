"""The progress line on a pseudo-terminal, and the plain lines elsewhere."""

import contextlib
import logging
import os
import re
import threading

import pytest
import torch
from helpers.command_runs import own_folder_and_seed, run, write_project  # noqa: F401
from torch import nn

from transplant._support.stages import listening_to_counts, tracked
from transplant.cli import main, terminal

pty = pytest.importorskip("pty", reason="Windows has no pseudo-terminals")
HIDE_CURSOR, SHOW_CURSOR, ERASE_LINE = "\x1b[?25l", "\x1b[?25h", "\x1b[2K"


@pytest.fixture
def on_terminal(monkeypatch):
    """Gives a function that calls another with standard error on a terminal, and returns what arrived there."""

    def call(function, columns=100, kind="xterm"):
        monkeypatch.setenv("TERM", kind)
        monkeypatch.setenv("COLUMNS", str(columns))
        for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
            monkeypatch.delenv(name, raising=False)
        screen, device = pty.openpty()
        chunks = []

        def read():
            with contextlib.suppress(OSError):  # Linux raises this when the other side has closed.
                chunks.extend(iter(lambda: os.read(screen, 65536), b""))

        reader = threading.Thread(target=read)
        reader.start()
        with open(device, "w", encoding="utf-8") as stream, contextlib.redirect_stderr(stream):
            function()
        reader.join()
        os.close(screen)
        return b"".join(chunks).decode()

    return call


def frames_of(output):
    """Returns each drawing of the line, without its colours."""
    return [re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", frame).strip() for frame in output.split(ERASE_LINE)]


def test_a_conversion_shows_its_steps_with_a_bar_and_the_time(on_terminal, capsys):
    write_project(nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)), torch.randn(2, 4))
    words = "convert model.pth config.yaml -o m.tflite"
    output = on_terminal(lambda: main(words.split()))
    for pattern in (
        r"Running PyTorch [━╺╸]+ \d+:\d\d",
        r"Building the Keras model [━╺╸]+ \d/3 layers \d+:\d\d",
        r"Writing m.tflite [━╺╸]+ \d+/\d+ passes \d+:\d\d",
        r"Checking m.tflite, loaded again [━╺╸]+ \d/3 samples \d+:\d\d",
    ):
        assert any(re.fullmatch(pattern, frame) for frame in frames_of(output)), pattern
    assert output.endswith(ERASE_LINE)
    assert capsys.readouterr().out.startswith("Parity passed.")

    plain = run(words).err
    assert plain.count("Building the Keras model ...\n") == 1
    assert "\x1b" not in plain and "layers" not in plain


def interrupted_step(description):
    with contextlib.suppress(KeyboardInterrupt), terminal.showing_progress():
        logging.getLogger("transplant").info(description)
        for _ in tracked(range(500), "layers"):
            raise KeyboardInterrupt


@pytest.mark.unit
def test_a_long_name_stays_text_on_one_line_and_the_cursor_comes_back(on_terminal):
    output = on_terminal(lambda: interrupted_step("[red]\x1b[9m\n" + "long " * 40), columns=60)
    (frame, *_) = (frame for frame in frames_of(output) if "0/500 layers" in frame)
    assert frame.startswith(r"[red]\x1b[9m long") and "\n" not in frame and len(frame) <= 60
    assert output.rindex(SHOW_CURSOR) > output.rindex(HIDE_CURSOR)


@pytest.mark.unit
def test_a_step_that_repeats_is_shown_once(capsys):
    with terminal.showing_progress():
        for step in ("Capturing", "Capturing", "Running", "Capturing"):
            logging.getLogger("transplant").info(step)
    assert capsys.readouterr().err == "Capturing ...\nRunning ...\nCapturing ...\n"


@pytest.mark.unit
def test_a_terminal_that_cannot_redraw_gets_plain_lines(on_terminal):
    assert on_terminal(lambda: interrupted_step("Reading"), kind="dumb") == "Reading ...\r\n"


@pytest.mark.unit
def test_an_item_counts_as_done_when_the_next_is_taken():
    events = []
    with listening_to_counts(lambda count: events.append(count and (count.done, count.total))):
        for item in tracked("ab", "letters"):
            events.append(item)
    assert list(tracked("c", "letters")) == ["c"]
    assert events == [(0, 2), "a", (1, 2), "b", None]
