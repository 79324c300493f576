"""Small networks in the shapes of well-known ones. Each takes images with three channels."""

from collections.abc import Callable

import torch
from torch import nn

from opparity._cases.case import Domain
from opparity._cases.draw import Draw, call
from opparity._catalog.stateful import Both, module

_CLASSES = 5


def _unit(
    inputs: int, outputs: int, kernel: int, activation: Callable[[], nn.Module], stride: int = 1, groups: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


def _classifier(width: int, *layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, _CLASSES))


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.shortcut(x)


class Branches(nn.Module):
    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


class Shuffled(nn.Module):
    """Half of the channels go through the branch, and then the halves are interleaved."""

    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kept, changed = x.chunk(2, 1)
        joined = torch.cat([kept, self.branch(changed)], 1)
        return joined.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


class SqueezeExcite(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Conv2d(width, 2, 1), nn.SiLU(), nn.Conv2d(2, width, 1), nn.Sigmoid())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.gate(x.mean((2, 3), keepdim=True))


def lenet(width: int) -> nn.Module:
    first = nn.Conv2d(3, width, 5, padding=2), nn.Tanh(), nn.AvgPool2d(2)
    second = nn.Conv2d(width, width, 3, padding=1), nn.Tanh(), nn.AdaptiveMaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(4 * width, 8), nn.Tanh(), nn.Linear(8, _CLASSES))


def resnet(width: int) -> nn.Module:
    body = nn.Sequential(_unit(width, 2 * width, 3, nn.ReLU, stride=2), _unit(2 * width, 2 * width, 3, nn.Identity))
    block = Residual(body, _unit(width, 2 * width, 1, nn.Identity, stride=2))
    return _classifier(2 * width, _unit(3, width, 3, nn.ReLU), nn.MaxPool2d(3, 2, 1), block, nn.ReLU(inplace=True))


def mobilenet_v2(width: int) -> nn.Module:
    wide = 2 * width
    expanded = _unit(width, wide, 1, nn.ReLU6), _unit(wide, wide, 3, nn.ReLU6, groups=wide)
    block = Residual(nn.Sequential(*expanded, _unit(wide, width, 1, nn.Identity)), nn.Identity())
    return _classifier(width, _unit(3, width, 3, nn.ReLU6, stride=2), block)


def shufflenet_v2(width: int) -> nn.Module:
    branch = nn.Sequential(_unit(width, width, 3, nn.Identity, groups=width), _unit(width, width, 1, nn.ReLU))
    return _classifier(2 * width, _unit(3, 2 * width, 3, nn.ReLU, stride=2), Shuffled(branch))


def googlenet(width: int) -> nn.Module:
    pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1, ceil_mode=True), nn.Conv2d(width, width, 1))
    inception = Branches(nn.Conv2d(width, width, 1), _unit(width, width, 3, nn.ReLU), pooled)
    return _classifier(3 * width, _unit(3, width, 3, nn.ReLU), nn.MaxPool2d(3, 2, ceil_mode=True), inception)


def efficientnet(width: int) -> nn.Module:
    body = _unit(width, width, 5, nn.SiLU, groups=width), SqueezeExcite(width), _unit(width, width, 1, nn.Identity)
    return _classifier(width, _unit(3, width, 3, nn.SiLU, stride=2), Residual(nn.Sequential(*body), nn.Identity()))


def _images(d: Draw) -> Both:
    # Batch norm in training needs several values a channel, even after two strides.
    shape = (d.size(2, 4), 3, d.size(8, 19), d.size(8, 19))
    return call(d.size(2, 17)), call(d.tensor(shape, Domain(mild=True, finite=True)))


_LIMITS = {
    "errors": "an invalid call is a matter for the one layer that gets it",
    "strided state": "a weight's layout is a matter for the one layer that holds it",
    "finite_differences": "every layer's gradient is differenced in its own entry, away from the others' kinks",
}
for _make in (lenet, resnet, mobilenet_v2, shufflenet_v2, googlenet, efficientnet):
    module(f"models.{_make.__name__}", _images, modes=_make is not lenet, fn=_make, limits=_LIMITS)
