"""The PyTorch models of `ringreduce bench train`, with random data for each."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ringreduce.bench.training import PERCEPTRONS


class Model(NamedTuple):
    make: Callable[[], nn.Module]
    sample_shape: tuple[int, ...]
    batch_size: int


def _perceptron(layers: int, width: int) -> nn.Module:
    linears = [nn.Linear(width, width) for _ in range(layers)]
    for linear in linears:  # Without this, gradients fade to subnormal numbers, which are slow.
        nn.init.kaiming_normal_(linear.weight, nonlinearity="relu")
    return nn.Sequential(*(part for linear in linears for part in (linear, nn.ReLU())))


def _transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _convolution(inputs, width, 1),
            nn.ReLU(),
            _convolution(width, width, 3, stride),
            nn.ReLU(),
            _convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.shortcut = nn.Identity() if same else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return torch.relu(self.body(images) + self.shortcut(images))


def _resnet50() -> nn.Module:
    layers, channels = [_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(_Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


MODELS = {
    **{
        name: Model(functools.partial(_perceptron, layers, width), (width,), 32)
        for name, (layers, width) in PERCEPTRONS.items()
    },
    "transformer": Model(_transformer, (64, 512), 4),
    "resnet50": Model(_resnet50, (3, 224, 224), 2),
}
