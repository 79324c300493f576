"""Fused recurrent layers: their matrix products, without the gates. Layers that are not fused appear as their parts."""

import math
from typing import Any

from opparity._profile.arguments import Tensor
from opparity._profile.costs.model import Count, declare, like, model, read


def _tokens(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _products(x: Tensor, weights: tuple[Tensor, ...]) -> int:
    return 2 * _tokens(x) * sum(weight.numel for weight in weights if len(weight.shape) == 2)


@model("mkldnn_rnn_layer")
def layer(x: Tensor, *rest: Any) -> Count:
    """2 · steps · batch · elements of the weight matrices."""
    states = rest[4:6]
    return _products(x, rest[:2]), read(x, rest) + _tokens(x) * states[0].shape[-1] * x.itemsize + like(states)


@model("mkldnn_rnn_layer_backward")
def layer_backward(x: Tensor, *rest: Any) -> Count:
    """Twice the forward count."""
    return 2 * _products(x, rest[:2]), read(x, rest[:12]) + like(x, rest[:6])


def _stack(x: Tensor, weights: tuple[Tensor, ...], hidden: Tensor, cell: Tensor | None, bidirectional: bool) -> Count:
    result = _tokens(x) * hidden.shape[-1] * (2 if bidirectional else 1) * x.itemsize
    return _products(x, weights), read(x, weights, hidden, cell) + result + like(hidden, cell)


_STACK = "2 · steps · batch · elements of the weight matrices, over all layers and directions."
declare("_cudnn_rnn", lambda x, weights, *rest: _stack(x, weights, rest[2], rest[3], rest[11]), _STACK)
declare("miopen_rnn", lambda x, weights, *rest: _stack(x, weights, rest[1], rest[2], rest[9]), _STACK)


@model("_cudnn_rnn_backward miopen_rnn_backward")
def stack_backward(x: Tensor, weights: tuple[Tensor, ...], *rest: Any) -> Count:
    """The forward count, and again if the weights take a gradient."""
    trained = rest[-1][3]
    return (1 + trained) * _products(x, weights), read(x, weights, rest[2:8]) + like(x, rest[2:4]) + trained * like(
        weights
    )


@model("_thnn_fused_lstm_cell")
def lstm_gates(gates: Tensor, hidden_gates: Tensor, cell: Tensor, *biases: Any) -> Count:
    """The gates alone: 13 per hidden unit."""
    return 13 * cell.numel, read(gates, hidden_gates, cell, biases) + like(cell, cell, gates)


@model("_thnn_fused_lstm_cell_backward_impl")
def lstm_gates_backward(*arguments: Any) -> Count:
    """23 per hidden unit."""
    cell, workspace = arguments[2], arguments[4]
    return 23 * cell.numel, read(arguments) + like(workspace, cell)


@model("_thnn_fused_gru_cell")
def gru_gates(gates: Tensor, hidden_gates: Tensor, hidden: Tensor, *biases: Any) -> Count:
    """The gates alone: 10 per hidden unit."""
    return 10 * hidden.numel, read(gates, hidden_gates, hidden, biases) + 6 * like(hidden)


@model("_thnn_fused_gru_cell_backward")
def gru_gates_backward(grad: Tensor, workspace: Tensor, *_: Any) -> Count:
    """16 per hidden unit."""
    return 16 * grad.numel, read(grad, workspace) + 7 * like(grad)
