import base64
import contextlib
import html
import json
import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch
from helpers.command_runs import files_here, run, run_examples
from helpers.conversion_checks import Net
from torch import nn

import transplant
from transplant._support.notes import Note, NoteKind
from transplant.parity.findings import GradientError, LayerError, OutputComparison, Port
from transplant.report.data import Culprit
from transplant.report.images import draw_output
from transplant.report.report import Report

AWKWARD = '<script>document.title = "taken"</script>\'"\n<img src=x>'
CONFIG = """version: 1
inputs:
  image: {shape: [batch, 3, height, width], example: [1, 3, 12, 17]}
layers:
  - {name: first, type: Conv2d, padding: 1}
  - {type: ReLU}
  - {name: "<script>", type: Conv2d, padding: 1}
  - {name: last, type: Conv2d}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """model.keras fits model.pth; other.pth differs in one layer."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("project")
    parts = {"first": nn.Conv2d(3, 4, 3), "<script>": nn.Conv2d(4, 5, 3), "last": nn.Conv2d(5, 2, 1)}
    state = nn.ModuleDict(parts).state_dict()
    with contextlib.chdir(folder):
        Path("config.yaml").write_text(CONFIG)
        torch.save(state, "model.pth")
        torch.save({**state, "<script>.weight": state["<script>.weight"].flip(3)}, "other.pth")
        run("convert model.pth config.yaml --report passed.html --json passed.json")
        run("check other.pth config.yaml model.keras --report failed.html --json failed.json", status=1)
    return folder


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def pixels(uri):
    return tf.io.decode_png(base64.b64decode(uri.removeprefix("data:image/png;base64,"))).numpy()


def in_chromium(page, action):
    """What the JavaScript expression gives. The page's policy allows no script but its own, so a frame holds it."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    Path("page.html").write_text(page)
    Path("outer.html").write_text(
        '<meta charset="utf-8"><pre></pre><iframe src="page.html"></iframe><script>onload = () => {'
        f"const page = frames[0].document; document.querySelector('pre').textContent = JSON.stringify({action});"
        "}</script>"
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *flags.split(), f"--user-data-dir={Path('profile').absolute()}"]
    done = subprocess.run([*command, Path("outer.html").absolute().as_uri()], capture_output=True, text=True)
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", done.stdout, re.S)[1]))


def test_json_of_a_passed_check(project):
    facts = strict((project / "passed.json").read_text())
    assert facts["passed"] is True
    assert facts["first_differing"] is None
    assert 0 < facts["outputs"]["output_0"] < 1e-4
    assert {it["subject"] for it in facts["comparisons"]} == {"model.keras"}
    first = facts["layers"][0]
    assert (first["name"], first["shape"], first["axes"]) == ("first", [1, 4, 12, 17], [0, 2, 3, 1])


def test_json_of_a_failed_check(project):
    facts = strict((project / "failed.json").read_text())
    line = CONFIG.splitlines()[6].strip()
    assert facts["passed"] is False
    assert facts["first_differing"] == {"name": "<script>", "type": "Conv2d", "where": "config.yaml:7", "line": line}
    assert [it["error"] > 1e-4 for it in facts["layers"]] == [False, False, True, True]


@pytest.mark.parametrize(("checkpoint", "status"), [("model.pth", 0), ("other.pth", 1)])
def test_standard_output_holds_only_the_json(project, checkpoint, status):
    with contextlib.chdir(project):
        done = run(f"check {checkpoint} config.yaml --json --gradients model.keras", status)
    facts = strict(done.out)
    assert (facts["passed"], len(facts["gradients"])) == ((False, 0) if status else (True, 6))
    assert "Compared with" in done.err


def test_a_failed_conversion_leaves_only_its_report(project):
    np.savez("io.npz", input_0=np.ones((1, 3, 5, 7), "float32"), output_0=np.full((1, 2, 5, 7), np.nan, "float32"))
    words = f"convert {project}/model.pth {project}/config.yaml --reference io.npz --report a.html --json a.json"
    assert "Wrote a.html, a.json" in run(words, status=1).err
    assert files_here() == ["a.html", "a.json", "io.npz"]
    assert strict(Path("a.json").read_text())["outputs"] == {"output_0": None}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("convert a.pth a.yaml --report nowhere/a.html", "there is no folder"),
        ("convert a.pth a.json --json a.json", "is the input"),
        ("convert a.pth a.yaml -o out --report out/a.html", "inside the other"),
        ("check a.pth a.yaml --gradients --json nowhere/a.json", "there is no folder"),
        ("check a.pth a.yaml --gradients --json model.keras", "ends in .json"),
        ("convert a.pth a.yaml --report a.pth", "ends in .html"),
    ],
)
def test_paths_are_checked_before_anything_is_read(words, message):
    assert message in run(words, status=2).err
    assert files_here() == []


def test_the_page_in_chromium(project):
    facts = in_chromium(
        (project / "failed.html").read_text(),
        """{
          verdict: page.querySelector("h1").textContent,
          line: page.querySelector("pre").textContent,
          marked: page.querySelector("#layers .failed").cells[1].firstChild.textContent,
          dots: page.querySelectorAll("svg circle").length,
          pictures: [...page.images].map(it => [it.naturalHeight, it.naturalWidth]),
          orders: [6, 6, 1, 0].map(column => {
            page.querySelectorAll("#layers th button")[column].click();
            return [...page.querySelector("#layers").tBodies[0].rows].map(row => +row.cells[0].textContent);
          }),
        }""",
    )
    errors = [it["error"] for it in strict((project / "failed.json").read_text())["layers"]]
    rising = [errors[number - 1] for number in facts["orders"][0]]
    assert rising == sorted(errors)
    assert [errors[number - 1] for number in facts["orders"][1]] == rising[::-1]
    assert facts.pop("orders")[2:] == [[3, 1, 4, 2], [1, 2, 3, 4]]
    line = CONFIG.splitlines()[6].strip()
    shown = {"verdict": "Parity failed", "line": line, "marked": "<script>", "dots": 4, "pictures": [[12, 17]] * 3}
    assert facts == shown


def test_users_text_stays_text():
    text = AWKWARD
    report = Report(
        text,
        [Port("output", text, text, (text, 1), (0, 1))],
        lambda: [
            LayerError(text, text, text, (text,), (1, 2), (1, 0), (text,), it, (text,)) for it in (0, math.inf, 1e30)
        ],
        [
            OutputComparison(text, text, text, math.inf, 1e-4, problem=text),
            OutputComparison("small", text, text, 0.1, None),
        ],
        {text: [Note(NoteKind.FILE, text)]},
        [Note(NoteKind.TRAINING, text)],
        culprit=Culprit(text, text, text, text),
        failure_cause=text,
        gradients=[GradientError(text, text, math.inf, 1e-3, text)],
        draw_images=lambda: [draw_output(text, text, np.ones((1, 1, 2, 2)), np.ones((1, 1, 2, 2)))],
    )
    assert strict(report.to_json())["layers"][1]["name"] == text
    action = "[page.title, page.scripts.length, page.images.length, page.querySelector('#culprit b').textContent]"
    assert in_chromium(report.to_html(), action) == ["Parity failed - transplant", 1, 3, text]


def test_the_page_refers_to_nothing_outside(project):
    page = (project / "passed.html").read_text()
    assert "Parity passed" in page
    assert {it[:5] for it in re.findall(r'(?:src|href)="([^"]*)"', page)} == {"data:", "#laye"}


def test_one_wrong_pixel_shows_in_a_shrunk_picture():
    expected = np.random.default_rng(0).normal(size=(2, 5, 1000, 30))
    got = expected.copy()
    got[1, 3, 601, 16] += 2
    picture = draw_output("y", "caption", expected, got)
    brightness = pixels(picture.difference).sum(axis=-1)
    assert np.argwhere(brightness > brightness.min()).tolist() == [[200, 5]]
    assert "item 1 of the batch, channel 3 of 5" in picture.caption
    assert np.corrcoef(pixels(picture.expected)[..., 0].ravel(), expected[1, 3, ::3, ::3].ravel())[0, 1] > 0.999


@pytest.mark.parametrize("layout", ["channels_last", "torch"])
def test_pictures_are_upright_in_every_order_of_axes(layout):
    model = Net(lambda m, x: (y := m.conv(x), y.permute(0, 2, 3, 1), y.mean((2, 3))), conv=nn.Conv2d(3, 2, 1))
    page = transplant.convert(model, (torch.randn(1, 3, 5, 7),), layout=layout).report.to_html()
    assert [pixels(uri).shape for uri in re.findall(r'src="([^"]*)"', page)] == [(5, 7, 3)] * 6


def test_the_manual_names_every_key_of_the_json(project):
    text, facts = run_examples("reports.md"), strict((project / "failed.json").read_text())
    keys = [
        *facts,
        *facts["first_differing"],
        *facts["verdict"],
        *(key for it in ("ports", "comparisons", "layers") for key in facts[it][0]),
    ]
    assert [key for key in keys if f"`{key}`" not in text] == []


def test_a_static_quantized_file_is_measured_on_the_users_samples(project):
    np.savez("samples.npz", input_0=torch.randn(3, 3, 12, 17).numpy())
    words = f"convert {project}/model.pth {project}/config.yaml -o small.tflite --quantize int8 --static"
    facts = strict(run(f"{words} --inputs samples.npz --report a.html --json").out)
    measured = [(it["sample"], it["limit"]) for it in facts["comparisons"] if it["tolerance"] is None]
    assert measured == [("calibration data (1x3x12x17)", 0.3)]
    assert "Not exact, but within the limit" in Path("a.html").read_text()
