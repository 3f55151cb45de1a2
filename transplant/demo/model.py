"""A small segmenter with the two operations on which converters fail: unpooling, and a bilinear resize."""

import torch
from torch import nn
from torch.nn import functional


class ConvBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.bn(self.conv(x)).relu()


class Segmenter(nn.Module):
    def __init__(self, classes: int = 3) -> None:
        super().__init__()
        self.stem = ConvBlock(3, 16, stride=2)
        self.pool = nn.MaxPool2d(2, return_indices=True)
        self.body = nn.Sequential(ConvBlock(16, 16), ConvBlock(16, 16), ConvBlock(16, 16))
        self.unpool = nn.MaxUnpool2d(2)
        self.mix = ConvBlock(32, 16)
        self.head = nn.Conv2d(16, classes, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        stem = self.stem(image)
        pooled, indices = self.pool(stem)
        unpooled = self.unpool(self.body(pooled), indices, output_size=stem.shape[2:])
        scores = self.head(self.mix(torch.cat([unpooled, stem], dim=1)))
        return functional.interpolate(scores, size=image.shape[2:], mode="bilinear")
