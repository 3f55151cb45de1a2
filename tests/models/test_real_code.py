"""Libraries that we do not own, unmodified and with random weights. The `real-code` extra installs them."""

import numpy as np
import pytest
import torch
import torchvision
import transformers
from helpers.control_checks import lite_outputs
from helpers.conversion_checks import Net, assert_same, keras_outputs, randomized, settled, torch_outputs

import transplant

pytestmark = pytest.mark.slow


def check(folder, model, example, other, shapes, compare=assert_same):
    result = transplant.convert(model.eval(), example, shapes)
    result.save(folder / "model.tflite")
    expected = torch_outputs(model, other)
    compare(keras_outputs(result, other), expected)
    compare(lite_outputs(result, folder / "model.tflite", other), expected)


def same_detections(got, expected):
    """Rounding may swap or drop a near-tie."""
    assert len(expected[0]) > 3
    assert abs(len(got[0]) - len(expected[0])) <= 2
    found = np.ones((len(expected[0]), len(got[0])), bool)
    for want, have in zip(expected, got, strict=True):
        want, have = want.reshape(len(want), 1, -1), have.reshape(1, len(have), -1)
        found &= np.abs(want - have).mean(2) <= 1e-3 * np.abs(want).max()
    assert found.any(1).mean() >= 0.9


SMALL = {"min_size": 128, "max_size": 160}
TWO_STAGES = {**SMALL, "rpn_post_nms_top_n_test": 30, "box_detections_per_img": 8}
ONE_STAGE = {"score_thresh": 0.01, "detections_per_img": 20}
DETECTORS = {
    "fasterrcnn_mobilenet_v3_large_fpn": TWO_STAGES,
    "maskrcnn_resnet50_fpn_v2": TWO_STAGES,
    "keypointrcnn_resnet50_fpn": TWO_STAGES,
    "retinanet_resnet50_fpn_v2": SMALL | ONE_STAGE,
    "fcos_resnet50_fpn": SMALL | ONE_STAGE,
    "ssd300_vgg16": ONE_STAGE,
    "ssdlite320_mobilenet_v3_large": ONE_STAGE,
}


@pytest.mark.parametrize("name", DETECTORS)
def test_torchvision_detector(name, tmp_path):
    def made():
        net = torchvision.models.get_model(name, weights=None, weights_backbone=None, num_classes=3, **DETECTORS[name])
        for key, weight in net.named_parameters():  # as after training; or PyTorch's own rounding grows to 5e-3
            weight.data *= 0.1 if "rcnn" in name and key.endswith("bn3.weight") else 1
        return Net(lambda m, image: m.net([image]), net=net)

    model = made()  # one that has never run, as from a checkpoint
    model.load_state_dict(settled(made(), torch.rand(3, 120, 150)).state_dict()) if "lite" not in name else None
    for key, weight in model.named_parameters():
        weight.data *= 8 if "cls" in key and weight.ndim > 1 and "conv" not in key else 1
    images = [(torch.rand(3, *size),) for size in ((120, 150), (141, 107))]
    check(tmp_path, model, *images, [(3, "h", "w")], same_detections)


def test_yolo_with_its_nms(tmp_path):
    tasks, nms = (pytest.importorskip(f"ultralytics.{name}") for name in ("nn.tasks", "utils.nms"))
    net = settled(tasks.DetectionModel("yolo11n.yaml", nc=3, verbose=False), torch.rand(8, 3, 256, 256))
    model = Net(lambda m, x: nms.non_max_suppression(m.net(x), conf_thres=0.002, max_det=30)[0], net=net)
    images = [(torch.rand(1, 3, *size),) for size in ((96, 128), (160, 96))]
    check(tmp_path, model, *images, [(1, 3, "h", "w")], same_detections)


@pytest.mark.parametrize("name", ["SPAN", "SwinIR"])
def test_spandrel(name, tmp_path):
    kind = getattr(pytest.importorskip(f"spandrel.architectures.{name}"), name)
    options = {
        "SPAN": {"num_in_ch": 3, "num_out_ch": 3, "feature_channels": 12, "upscale": 2},
        "SwinIR": {"img_size": 16, "embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 4, "upscale": 2}
        | {"upsampler": "pixelshuffledirect"},
    }
    images = [(torch.rand(size),) for size in ((1, 3, 16, 16), (2, 3, 21, 26))]
    check(tmp_path, randomized(kind(**options[name])), *images, [("n", 3, "h", "w")])


def test_kornia_canny(tmp_path):
    def same_edges(got, expected):
        assert all(np.isclose(have, want, atol=1e-4).mean() > 0.99 for have, want in zip(got, expected, strict=True))

    images = [(torch.rand(size),) for size in ((1, 3, 20, 24), (2, 3, 31, 17))]
    check(tmp_path, pytest.importorskip("kornia.filters").Canny(), *images, [("n", 3, "h", "w")], same_edges)


def test_htdemucs(tmp_path):
    kind = pytest.importorskip("demucs.htdemucs").HTDemucs
    model = kind(["drums", "rest"], channels=8, t_layers=1, t_heads=2, samplerate=8000, segment=1)
    check(tmp_path, model, (torch.randn(1, 2, 6000),), (torch.randn(2, 2, 5003),), [("n", 2, "t")])


def test_longformer(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    net = transformers.LongformerModel(transformers.LongformerConfig(attention_window=4, vocab_size=50, **sizes))
    model = Net(lambda m, ids, mask, wide: m.net(ids, mask, wide).last_hidden_state, net=randomized(net))

    def batch(count, length, wide):
        places = torch.arange(length).expand(count, -1)
        return torch.randint(3, 50, (count, length)), (places < length - 2).long(), (places < wide).long()

    check(tmp_path, model, batch(2, 12, 1), batch(3, 19, 2), [("n", "t")] * 3)


def test_encodec(tmp_path):
    config = transformers.EncodecConfig(hidden_size=16, num_filters=4, codebook_size=32, target_bandwidths=[1.5])
    net = transformers.EncodecModel(config)
    for name, table in net.named_buffers():
        table.normal_(std=0.1) if name.endswith("embed") else None
    model = Net(lambda m, x: m.net(x).audio_values, net=net)
    check(tmp_path, model, (torch.randn(1, 1, 3000),), (torch.randn(2, 1, 4111),), [("n", 1, "t")])
