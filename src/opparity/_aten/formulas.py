"""The formulas in PyTorch's manual. A subject that follows one rounds as it does, though eager may use a better one."""

import math

import torch
from torch import Tensor


def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return scale * torch.where(x > 0, x, alpha * ((x * input_scale).exp() - 1))


def celu(x: Tensor, alpha: float = 1) -> Tensor:
    return elu(x, alpha, 1, 1 / alpha)


def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (1 + (x * beta).exp()).log() / beta)


def mish(x: Tensor) -> Tensor:
    return x * softplus(x, 1, math.inf).tanh()
