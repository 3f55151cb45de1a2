"""Seeded weights for the shipped configs of models that no library provides, from their published sizes."""

import math

import torch


class _State(dict):
    def conv(self, name, outputs, inputs, *window, bias=False):
        self[f"{name}.weight"] = torch.randn(outputs, inputs, *window) / math.sqrt(inputs * math.prod(window))
        if bias:
            self[f"{name}.bias"] = torch.randn(outputs) / 10

    def transposed(self, name, inputs, outputs, side, bias=False):
        self[f"{name}.weight"] = torch.randn(inputs, outputs, side, side) / math.sqrt(inputs)
        if bias:
            self[f"{name}.bias"] = torch.randn(outputs) / 10

    def norm(self, name, channels, scale=1.0):
        for part in ("weight", "bias", "running_mean"):
            self[f"{name}.{part}"] = torch.randn(channels) / 10 + scale * (part == "weight")
        self[f"{name}.running_var"] = torch.rand(channels) + 0.5

    def prelu(self, name, channels=1):
        self[f"{name}.weight"] = torch.rand(channels) / 2


def _enet(state, old):
    def unit(name, outputs, inputs, *window, prelu=True, first=0, scale=1.0):
        state.conv(f"{name}.{first}", outputs, inputs, *window)
        state.norm(f"{name}.{first + 1}", outputs, scale)
        if prelu:
            state.prelu(f"{name}.{first + 2}")

    def end(name, channels, prelu=True):
        if prelu:
            state.prelu(f"{name}.out_prelu" if old else f"{name}.out_activation", channels if old else 1)

    def bottleneck(name, inputs, outputs, prelu=True):
        inner, side = inputs // 4, 2 if name.startswith("down") else 1
        unit(f"{name}.ext_conv1", inner, inputs, side, side, prelu=prelu)
        unit(f"{name}.ext_conv2", inner, inner, *((5, 1) if name.startswith("asym") else (3, 3)), prelu=prelu)
        if name.startswith("asym"):
            unit(f"{name}.ext_conv2", inner, inner, 1, 5, first=3)
        unit(f"{name}.ext_conv3", outputs, inner, 1, 1, prelu=prelu, scale=0.3)
        end(name, outputs, prelu)

    state.conv("initial_block.main_branch", 13, 3, 3, 3)
    state.norm("initial_block.batch_norm", 16)
    end("initial_block", 16)
    bottleneck("downsample1_0", 16, 64)
    bottleneck("downsample2_0", 64, 128)
    for index in range(4):
        bottleneck(f"regular1_{index + 1}", 64, 64)
    for index, kind in enumerate(["regular", "dilated", "asymmetric", "dilated"] * 2):
        bottleneck(f"{kind}2_{index + 1}", 128, 128)
        bottleneck(f"{kind}3_{index}", 128, 128)
    for name, inputs, outputs in (("upsample4_0", 128, 64), ("upsample5_0", 64, 16)):
        inner = inputs // 4
        unit(f"{name}.main_conv1", outputs, inputs, 1, 1, prelu=False)
        unit(f"{name}.ext_conv1", inner, inputs, 1, 1, prelu=old)
        if old:
            unit(f"{name}.ext_conv2", inner, inner, 3, 3)
        else:
            state.transposed(f"{name}.ext_tconv1", inner, inner, 2)
            state.norm(f"{name}.ext_tconv1_bnorm", inner)
        unit(f"{name}.ext_conv{2 + old}", outputs, inner, 1, 1, prelu=old)
        end(name, outputs, old)
    for name, channels in (("regular4_1", 64), ("regular4_2", 64), ("regular5_1", 16)):
        bottleneck(name, channels, channels, old)
    state.transposed("transposed_conv", 16, 12, 3)


def _unet(state, width=4):
    state.conv("model.0.model.1", width, 3, 4, 4, bias=True)
    state.transposed("model.0.model.5", 2 * width, 3, 4, bias=True)
    state.conv("model.1", 1, 3, 1, 1, bias=True)
    for depth in range(4):
        name, outer = "model.0.model.2" + ".model.4" * depth + ".model", width * 2**depth
        state.conv(f"{name}.2", outer * (2 if depth < 3 else 1), outer, 4, 4, bias=True)
        if depth < 3:
            state.norm(f"{name}.3", 2 * outer)
        state.transposed(f"{name}.{5 + (depth < 3)}", outer * (4 if depth < 3 else 1), outer, 4, bias=True)
        state.norm(f"{name}.{6 + (depth < 3)}", outer)


def _stgcn(state, width=8):
    state["A"] = torch.rand(3, 18, 18) / 18
    state.norm("data_bn", 54)
    channels = [3] + [width] * 4 + [2 * width] * 3 + [4 * width] * 3
    for index in range(10):
        name, (inputs, outputs) = f"st_gcn_networks.{index}", channels[index : index + 2]
        state[f"edge_importance.{index}"] = 1 + torch.randn(3, 18, 18) / 10
        state.conv(f"{name}.gcn.conv", 3 * outputs, inputs, 1, 1, bias=True)
        state.conv(f"{name}.tcn.2", outputs, outputs, 9, 1, bias=True)
        for part in ("tcn.0", "tcn.3", *(["residual.1"] if index in (4, 7) else [])):
            state.norm(f"{name}.{part}", outputs)
        if index in (4, 7):
            state.conv(f"{name}.residual.0", outputs, inputs, 1, 1, bias=True)
    state.conv("fcn", 400, channels[-1], 1, 1, bias=True)


def _craft(state, width=8):
    def unit(name, number, outputs, inputs, side):
        state.conv(f"{name}.{number}", outputs, inputs, side, side, bias=True)
        state.norm(f"{name}.{number + 1}", outputs, 1.4)

    for part, numbers in enumerate([(0, 3, 7, 10), (14, 17), (20, 24, 27), (30, 34, 37)], 1):
        for number in numbers:
            unit(f"basenet.slice{part}", number, width, width if number else 3, 3)
    state.conv("basenet.slice5.1", width, width, 3, 3, bias=True)
    state.conv("basenet.slice5.2", width, width, 1, 1, bias=True)
    for index in range(1, 5):
        unit(f"upconv{index}.conv", 0, width, 2 * width, 1)
        unit(f"upconv{index}.conv", 3, width, width, 3)
    for number, side in zip(range(0, 9, 2), (3, 3, 3, 1, 1), strict=True):
        state.conv(f"conv_cls.{number}", width if number < 8 else 2, width, side, side, bias=True)


def weights_for(name):
    """ENet has its real widths; the others are narrow, which their configs allow."""
    torch.manual_seed(0)
    state = _State()
    if name.startswith("enet"):
        _enet(state, old=name == "enet_2018")
    else:
        {"unet": _unet, "stgcn": _stgcn, "craft": _craft}[name](state)
    return dict(state)
