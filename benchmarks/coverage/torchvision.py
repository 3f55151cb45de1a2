"""The smallest model of each torchvision family for classification, segmentation, video and optical flow."""

from typing import Any

import torch
import torchvision

from benchmarks.coverage.judging import check_model

IMAGE, CLIP = (3, 96, 128), (3, 8, 56, 56)
NO_BACKBONE: dict[str, Any] = {"weights_backbone": None}
NO_INIT: dict[str, Any] = {"init_weights": False}
# Each model's input shapes and constructor arguments.
MODELS: dict[str, tuple[list[tuple[int, ...]], dict[str, Any]]] = {
    **dict.fromkeys(
        "alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s mnasnet0_5 mobilenet_v2 "  # noqa: SIM905
        "mobilenet_v3_small regnet_y_400mf resnet18 resnext50_32x4d wide_resnet50_2 shufflenet_v2_x0_5 "
        "squeezenet1_1 swin_t swin_v2_t vgg11_bn".split(),
        ([IMAGE], {}),
    ),
    **dict.fromkeys(["maxvit_t", "vit_b_32"], ([(3, 224, 224)], {})),
    **dict.fromkeys(["googlenet", "inception_v3"], ([IMAGE], NO_INIT)),
    **dict.fromkeys(
        ["fcn_resnet50", "deeplabv3_mobilenet_v3_large", "lraspp_mobilenet_v3_large"], ([IMAGE], NO_BACKBONE)
    ),
    **dict.fromkeys(["r3d_18", "mc3_18", "r2plus1d_18", "swin3d_t"], ([CLIP], {})),
    **dict.fromkeys(["mvit_v1_b", "mvit_v2_s", "s3d"], ([(3, 16, 224, 224)], {})),
    "raft_small": ([(3, 128, 128)] * 2, {}),
}


def names() -> list[str]:
    return list(MODELS)


def check(name: str) -> None:
    torch.manual_seed(0)
    shapes, arguments = MODELS[name]
    check_model(name, torchvision.models.get_model(name, weights=None, **arguments), *shapes)
