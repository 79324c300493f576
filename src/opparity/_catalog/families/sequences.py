"""Recurrent, attention and transformer modules. Their dropout is zero in training, so that results are not random."""

import functools
from typing import Any

import torch

from opparity._cases.case import Case, Domain, Tensor
from opparity._cases.draw import OMIT, Arguments, Draw, call
from opparity._catalog.stateful import Both, module, module_op

_MILD = Domain(mild=True)


def _sequence(d: Draw, length: int, batch: tuple[int, ...], width: int, batch_first: bool) -> Tensor:
    return d.tensor((*batch, length, width) if batch_first else (length, *batch, width), _MILD)


def _recurrent(kind: str, d: Draw) -> Both:
    inputs, hidden, batch = d.size(1, 67), d.size(1, 35), d.shape((1, 0), least=1, most=35)
    layers, both_ways, batch_first = d.maybe(1, 2), d.maybe(False, True), d.maybe(False, True)
    projected = d.maybe(0, hidden - 1) if kind == "LSTM" else OMIT
    made = call(
        inputs,
        hidden,
        num_layers=layers,
        nonlinearity=d.maybe("tanh", "relu") if kind == "RNN" else OMIT,
        bias=d.maybe(True, False),
        batch_first=batch_first,
        bidirectional=both_ways,
        proj_size=projected,
    )
    stacked = (layers or 1) * (2 if both_ways else 1)
    start, cell = (d.tensor((stacked, *batch, width), _MILD) for width in (projected or hidden, hidden))
    x = _sequence(d, d.size(1, 9), batch, inputs, batch_first)
    return made, call(x, hx=d.maybe((start, cell) if kind == "LSTM" else start))


def _cell(kind: str, d: Draw) -> Both:
    inputs, hidden, batch = d.size(1, 257), d.size(1, 67), d.shape((1, 0), most=257)
    nonlinearity = d.maybe("tanh", "relu") if kind == "RNN" else OMIT
    start, cell = (d.tensor((*batch, hidden)) for _ in range(2))
    made = call(inputs, hidden, bias=d.maybe(True, False), nonlinearity=nonlinearity)
    return made, call(d.tensor((*batch, inputs)), hx=d.maybe((start, cell) if kind == "LSTM" else start))


def _ranks_differ(case: Case) -> bool:
    """An unbatched input with a batched state gets past the cells' own checks."""
    return len({tensor.ndim for tensor in case.arguments.values()}) > 1


for _kind in ("RNN", "LSTM", "GRU"):
    module(f"nn.{_kind}", functools.partial(_recurrent, _kind), modes=True)
    module(f"nn.{_kind}Cell", functools.partial(_cell, _kind), fatal=_ranks_differ)


def _causal(d: Draw, queries: int, keys: int) -> Tensor:
    """True where a query may not look. Each sees the first key, since a row with none has no defined result."""
    return d.constant(torch.ones(queries, keys).triu(1), torch.bool)


def _padding(d: Draw, batch: tuple[int, ...], keys: int) -> Tensor:
    lengths = (keys - torch.arange(batch[0] if batch else 1)).clamp(min=1)
    return d.constant((torch.arange(keys) >= lengths[:, None]).view(*batch, keys), torch.bool)


@module_op("nn.MultiheadAttention", modes=True)
def _attention(d: Draw) -> Both:
    heads, batch_first = d.pick(1, 2, 3), d.maybe(False, True)
    width, batch = heads * d.size(1, 17), d.shape((1, 0), least=1, most=9)
    queries = keys = d.size(1, 129)
    query, key, value = (*d.twice(x := _sequence(d, queries, batch, width, batch_first)), d.twice(x)[0])
    key_width = value_width = OMIT
    if d.chance(0.6):
        keys, key_width, value_width = d.size(1, 129), d.maybe(3), d.maybe(5)
        query, key, value = x, *(_sequence(d, keys, batch, n or width, batch_first) for n in (key_width, value_width))
    made = call(
        width,
        heads,
        bias=d.maybe(True, False),
        add_bias_kv=d.maybe(False, True),
        add_zero_attn=d.maybe(False, True),
        kdim=key_width,
        vdim=value_width,
        batch_first=batch_first,
    )
    return made, call(
        query,
        key,
        value,
        key_padding_mask=d.maybe(_padding(d, batch, keys)),
        need_weights=d.maybe(True, False),
        attn_mask=d.maybe(_causal(d, queries, keys), d.tensor((queries, keys), Domain(mild=True, grad=False))),
        average_attn_weights=d.maybe(True, False),
    )


def _layer(d: Draw) -> tuple[Arguments, tuple[int, ...], Any]:
    """The constructor's arguments, the batch shape, and a function from a length to an input."""
    heads, batch_first, batch = d.pick(1, 2), d.maybe(False, True), d.shape((1, 0), least=1, most=9)
    width = heads * d.size(3, 17)
    made = call(
        width,
        heads,
        dim_feedforward=d.size(1, 67),
        dropout=0.0,
        activation=d.maybe("relu", "gelu"),
        layer_norm_eps=d.maybe(1e-5, 0.1),
        batch_first=batch_first,
        norm_first=d.maybe(False, True),
        bias=d.maybe(True, False),
    )
    return made, batch, lambda length: _sequence(d, length, batch, width, batch_first)


@module_op("nn.TransformerEncoderLayer", modes=True)
def _encoder_layer(d: Draw) -> Both:
    (made, batch, sequence), length = _layer(d), d.size(1, 67)
    mask = d.maybe(_causal(d, length, length))
    padding, is_causal = d.maybe(_padding(d, batch, length)), d.maybe(False, *[True] * (mask is not OMIT))
    return made, call(sequence(length), src_mask=mask, src_key_padding_mask=padding, is_causal=is_causal)


@module_op("nn.TransformerDecoderLayer", modes=True)
def _decoder_layer(d: Draw) -> Both:
    (made, batch, sequence), length, memory = _layer(d), d.size(1, 67), d.size(1, 67)
    mask, padding = d.maybe(_causal(d, length, length)), d.maybe(_padding(d, batch, memory))
    return made, call(sequence(length), sequence(memory), tgt_mask=mask, memory_key_padding_mask=padding)
