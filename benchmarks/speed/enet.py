"""ENet (Paszke et al., 2016) with the sizes of configs/enet.yaml, as a module that every converter can take."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def unit(convolution: nn.Conv2d | nn.ConvTranspose2d, activation: type[nn.Module]) -> nn.Module:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), activation())


def pointwise(inputs: int, outputs: int, activation: type[nn.Module]) -> nn.Module:
    return unit(nn.Conv2d(inputs, outputs, 1, bias=False), activation)


class Bottleneck(nn.Module):
    def __init__(
        self, channels: int, dilation: int = 1, asymmetric: bool = False, activation: type[nn.Module] = nn.PReLU
    ) -> None:
        super().__init__()
        inner = channels // 4
        windows = [((5, 1), (2, 0)), ((1, 5), (0, 2))] if asymmetric else [((3, 3), (dilation, dilation))]
        middle = [
            unit(nn.Conv2d(inner, inner, size, 1, pad, dilation, bias=False), activation) for size, pad in windows
        ]
        ends = pointwise(channels, inner, activation), pointwise(inner, channels, activation)
        self.branch, self.activation = nn.Sequential(ends[0], *middle, ends[1]), activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x + self.branch(x))


class Down(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        inner = inputs // 4
        self.branch = nn.Sequential(
            unit(nn.Conv2d(inputs, inner, 2, 2, bias=False), nn.PReLU),
            unit(nn.Conv2d(inner, inner, 3, padding=1, bias=False), nn.PReLU),
            pointwise(inner, outputs, nn.PReLU),
        )
        self.added, self.activation = outputs - inputs, nn.PReLU()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        main, indices = functional.max_pool2d(x, 2, return_indices=True)
        return self.activation(functional.pad(main, (0, 0, 0, 0, 0, self.added)) + self.branch(x)), indices


class Up(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        inner = inputs // 4
        self.main = pointwise(inputs, outputs, nn.Identity)
        self.branch = nn.Sequential(
            pointwise(inputs, inner, nn.ReLU),
            unit(nn.ConvTranspose2d(inner, inner, 2, 2, bias=False), nn.ReLU),
            pointwise(inner, outputs, nn.Identity),
        )

    def forward(self, x: Tensor, indices: Tensor) -> Tensor:
        return torch.relu(functional.max_unpool2d(self.main(x), indices, 2) + self.branch(x))


def context_stage() -> list[nn.Module]:
    """Regular, dilated, asymmetric, dilated; twice, with dilations from 2 to 16."""
    blocks: list[nn.Module] = []
    for dilation in (2, 4, 8, 16):
        blocks += [Bottleneck(128, asymmetric=dilation in (4, 16)), Bottleneck(128, dilation)]
    return blocks


class ENet(nn.Module):
    """Height and width must be multiples of 8."""

    def __init__(self, classes: int = 12) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 13, 3, 2, 1, bias=False)
        self.after_stem = nn.Sequential(nn.BatchNorm2d(16), nn.PReLU())
        self.down1, self.stage1 = Down(16, 64), nn.Sequential(*(Bottleneck(64) for _ in range(4)))
        self.down2, self.context = Down(64, 128), nn.Sequential(*context_stage(), *context_stage())
        self.up4, self.stage4 = Up(128, 64), nn.Sequential(*(Bottleneck(64, activation=nn.ReLU) for _ in range(2)))
        self.up5, self.stage5 = Up(64, 16), Bottleneck(16, activation=nn.ReLU)
        self.head = nn.ConvTranspose2d(16, classes, 3, 2, 1, output_padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.after_stem(torch.cat([self.stem(x), functional.max_pool2d(x, 3, 2, 1)], 1))
        x, indices1 = self.down1(x)
        x, indices2 = self.down2(self.stage1(x))
        x = self.stage4(self.up4(self.context(x), indices2))
        return self.head(self.stage5(self.up5(x, indices1)))
