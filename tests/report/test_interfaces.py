"""The names, dtypes and shapes in the report are those that a caller of each file finds."""

import json
import re
from pathlib import Path

import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from helpers.command_runs import run, write_project
from helpers.conversion_checks import Net, custom_layers
from torch import nn

import transplant

IMAGE = ("batch", 3, "height", "width")


def shapes_of(ports):
    return {port.name: port.shape for port in ports}


def assert_as_in_litert(report, path):
    runner = Interpreter(path).get_signature_runner()
    details = runner.get_input_details() | runner.get_output_details()
    found = {name: (detail["dtype"].__name__, tuple(detail["shape"])) for name, detail in details.items()}
    assert {port.name: (port.dtype, port.shape) for port in report.interfaces[path].ports} == found
    assert report.interfaces[path].size_bytes == Path(path).stat().st_size


def test_each_axis_of_a_captured_model_is_named():
    def forward(m, x):
        y = m.conv(x)
        return {"same": x + 1, "valid": y, "half": m.pool(x), "down": m.down(y), "found": (y > 0).nonzero()}

    model = Net(forward, conv=nn.Conv2d(3, 2, 3), pool=nn.MaxPool2d(2), down=nn.Conv2d(2, 5, 3, 2))
    result = transplant.convert(model, (torch.randn(2, 3, 9, 12),), [IMAGE], layout="torch")
    assert list(shapes_of(result.report.ports).values()) == [
        IMAGE,
        IMAGE,
        ("batch", 2, "height - 2", "width - 2"),
        ("batch", 3, "height//2", "width//2"),
        ("batch", 5, "f(height)", "f(width)"),
        (None, 4),
    ]
    result.save("m.tflite", static=True)
    static = shapes_of(result.report.interfaces["m.tflite"].ports)
    assert (static["down"], static["found"]) == ((2, 5, 3, 4), (None, 4))


def test_a_division_without_a_remainder_is_not_shown():
    def forward(m, x):
        y = m.patches(x)
        return {"small": y, "full": nn.functional.interpolate(y, scale_factor=7)}

    model, axes = Net(forward, patches=nn.Conv2d(3, 2, 7, 7)), {"height": {"multiple_of": 14}}
    result = transplant.convert(model, (torch.randn(2, 3, 28, 23),), [IMAGE], axes=axes, layout="torch")
    shapes = shapes_of(result.report.ports)
    assert shapes["small"][2:] == ("height//7", "width//7")
    assert shapes["full"][2:] == ("height", "7*(width//7)")


def test_each_axis_of_a_written_config_is_named():
    torch.save(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 3)).state_dict(), "model.pth")
    Path("config.yaml").write_text(
        "version: 1\n"
        "inputs: {x: {shape: [batch, 3, height, width], example: [2, 3, 8, 8]}}\n"
        "layers: [{name: '0', type: Conv2d, padding: 1}, {name: '1', type: Conv2d, stride: 2}]\n"
        "outputs: {full: '0', small: '1'}\n"
    )
    summary = run("convert model.pth config.yaml -o m.tflite").out
    assert re.search(r"full +float32 +\(batch, height, width, 4\)", summary)
    assert re.search(r"small +float32 +\(batch, f\(height\), f\(width\), 2\)", summary)


def test_each_file_has_its_own_names_and_dtypes():
    model = Net(lambda m, x: {"top/class": m.fc(x).argmax(1), "größe": m.fc(x)}, fc=nn.Linear(5, 3))
    result = write_project(model, torch.randn(2, 5))
    result.save("m.tflite", static=True, int32=True)
    assert_as_in_litert(result.report, "m.tflite")
    assert "top_class" not in str(result.report) and "gr__e" not in str(result.report)
    assert re.search(r"top/class +int32 +\(2\)", run("check model.pth config.yaml m.tflite").out)

    calibration = [torch.randn(2, 5) for _ in range(8)]
    result.save("q.tflite", static=True, quantize="int8", io_dtype="uint8", calibration=calibration, max_error=9.0)
    assert_as_in_litert(result.report, "q.tflite")
    result.save("m.keras")
    assert re.search(
        r"m.keras: .*\n.*\n +output +top_class +int64 +\(batch\) +renamed from 'top/class'", str(result.report)
    )
    assert list(json.loads(result.report.to_json())["files"]) == ["m.tflite", "q.tflite", "m.keras"]
    assert "Name in q.tflite" in result.report.to_html()


def test_the_command_prints_everything_only_with_verbose():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Threshold(0.1, 2.0)).eval()
    write_project(model, torch.randn(2, 4))
    summary, full = (run(f"convert model.pth config.yaml -o m.tflite {flag}").out for flag in ("", "--verbose"))
    for text in ("In training", "operators: ", "GPU delegate"):
        assert text in full and text not in summary


def test_a_parity_error_begins_with_the_layer():
    result = write_project(nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)), torch.randn(2, 4))
    kernel = result.model.get_layer("1").kernel
    kernel.assign(kernel + 1)
    result.model.save("wrong.keras")
    with pytest.raises(transplant.ParityError, match=r"\AParity failed. The first layer that differs is .*1 \(Linear"):
        result.save("m.keras")
    summary, full = (run(f"check model.pth config.yaml wrong.keras {flag}", 1).err for flag in ("", "--verbose"))
    assert "...\nParity failed. The first layer" in summary and "...\nParity failed. The first layer" in full
    assert "PyTorch's axes" in full and "PyTorch's axes" not in summary


@pytest.mark.parametrize(("layer", "has_ours"), [(nn.Conv2d(3, 2, 1), False), (nn.AdaptiveMaxPool2d((3, 2)), True)])
def test_a_keras_file_says_whether_it_needs_our_layers(layer, has_ours, tmp_path):
    result = transplant.convert(layer.eval(), torch.randn(1, 3, 7, 5))
    result.save(tmp_path / "model.keras")
    assert bool(custom_layers(result.model)) == has_ours
    assert ("needs `import transplant.layers`" in str(result.report)) == has_ours
