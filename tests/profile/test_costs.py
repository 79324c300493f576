"""The cost models, against counts made another way."""

import math

import cost_table
import pytest
import torch
import torch.nn.functional as F
from functional_calls import NAMES, references
from paths import ROOT
from torch.utils.flop_counter import FlopCounterMode

import opparity
from opparity._cases.observation import identical
from opparity._profile.arguments import UNRECORDED, Tensor
from opparity._profile.costs import MODELS, cost


def recorded(function, op=None):
    with opparity.profile() as p:
        function()
    return [row for row in p.rows if op is None or row.op == f"aten::{op}"]


def counts(function, op):
    (row,) = recorded(function, op)
    return row.flops, row.bytes


@pytest.mark.slow
def test_every_functional_operator_has_a_cost_both_ways_and_keeps_its_results():
    covered = set()
    for name, dtype, reference in references(variants=4):
        with opparity.profile() as p:
            run = reference.run(reference.case.seed)
        assert not {row.op for row in p.rows if row.flops is None or row.bytes is None}, (name, dtype)
        assert all(row.forward is not None for row in p.rows if row.direction == "backward"), name
        for kind in ("output", "gradient"):
            pairs = zip(run.of_kind(kind).values(), reference.eager.of_kind(kind).values(), strict=True)
            assert all(identical(a, b) for a, b in pairs if isinstance(a, torch.Tensor)), (name, dtype)
        covered |= {(name, row.direction) for row in p.rows}
    assert {name for name in NAMES if {(name, "forward"), (name, "backward")} - covered} == {"one_hot"}


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("groups", "stride", "dilation"), [(1, 1, 1), (2, 2, 1), (4, 3, 2)])
def test_convolution_counts_the_products_that_a_convolution_of_ones_adds_up(rank, transposed, groups, stride, dilation):
    x = torch.ones(2, 4, *(7, 8, 6)[:rank], requires_grad=True)
    weight = torch.ones(*((4, 8 // groups) if transposed else (8, 4 // groups)), *(3, 2, 2)[:rank], requires_grad=True)
    convolve = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    with opparity.profile() as p:
        y = convolve(x, weight, stride=stride, dilation=dilation, groups=groups)
        y.backward(torch.ones_like(y))
    forward, backward = (row for row in p.rows if "convolution" in row.op)
    assert forward.flops == 2 * y.sum()
    assert backward.flops == 2 * (x.grad.sum() + weight.grad.sum())
    assert forward.bytes == x.nbytes + weight.nbytes + y.nbytes


def test_products_and_padded_convolutions_agree_with_pytorchs_counter():
    a, b = torch.randn(3, 2, 5, 7, requires_grad=True), torch.randn(7, 4, requires_grad=True)
    weight = torch.randn(2, 2, 3, 3, requires_grad=True)

    def step():
        parts = [a @ b, a @ a.mT, F.linear(a, b.t(), b[0]), torch.einsum("abij,abkj->aik", a, a)]
        parts += [F.conv2d(a, weight, b[0, :2], 2, 1), F.conv_transpose2d(a, weight, None, 2, 1, 1)]
        torch.autograd.grad(parts, [a, b, weight], [torch.ones_like(part) for part in parts])

    with FlopCounterMode(display=False) as counter:
        step()
    products = [row for row in recorded(step) if row.op.endswith("mm") or "convolution" in row.op]
    assert sum(row.flops for row in products) == counter.get_total_flops()


@pytest.mark.parametrize(("queries", "keys", "causal"), [(5, 7, False), (6, 6, True), (4, 7, True), (7, 4, True)])
def test_attention_counts_the_pairs_that_are_not_masked(queries, keys, causal):
    q, k, v = (torch.randn(2, 3, n, 8, requires_grad=True) for n in (queries, keys, keys))
    rows = recorded(lambda: F.scaled_dot_product_attention(q, k, v, is_causal=causal).sum().backward())
    pairs = 2 * 3 * (torch.ones(queries, keys).tril().sum() if causal else queries * keys)
    assert [row.flops for row in rows if "attention" in row.op] == [4 * 8 * pairs, 10 * 8 * pairs]


def test_fused_layers_count_the_products_of_their_unfused_forms():
    def products(function):
        return sum(row.flops for row in recorded(function) if row.op.endswith(("mm", "layer", "fwd", "_for_cpu")))

    lstm, x = torch.nn.LSTM(8, 6, num_layers=2, bidirectional=True, batch_first=True), torch.randn(3, 5, 8)
    assert products(lambda: lstm(x)) == 2 * 15 * sum(p.numel() for p in lstm.parameters() if p.dim() == 2)
    assert all(row.flops is not None for row in recorded(lambda: lstm(x)[0].sum().backward()))
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    unfused = products(lambda: layer(x))
    with torch.no_grad():
        assert counts(lambda: layer(x), "_transformer_encoder_layer_fwd")[0] == unfused


@pytest.mark.parametrize("size", range(4, 10))
def test_pooling_counts_its_windows(size):
    x = torch.ones(1, 2, size, 9)
    y = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)
    assert counts(lambda: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), "avg_pool2d") == (
        9 * y.numel(),
        x.nbytes + y.nbytes,
    )
    rows = sum(math.ceil((i + 1) * size / 6) - i * size // 6 for i in range(6))
    assert counts(lambda: F.adaptive_avg_pool2d(x, (6, 3)), "_adaptive_avg_pool2d")[0] == 2 * rows * 9


def test_bytes_are_what_is_read_and_written():
    x, row, index = torch.ones(10, 6), torch.ones(6, dtype=torch.float16), torch.tensor([1, 1, 4])
    assert {(r.flops, r.bytes) for r in recorded(lambda: x.t()[1:].unsqueeze(0).expand(3, -1, -1))} == {(0, 0)}
    assert counts(lambda: x + row.expand(10, 6), "add") == (60, 240 + 12 + 240)
    assert counts(lambda: torch.mul(x, 2, out=x), "mul") == (60, 480)
    assert counts(lambda: x > 0, "gt") == (60, 240 + 60)
    assert counts(lambda: (x > 0).sum(-1), "sum") == (60, 60 + 80)
    assert counts(x.half, "_to_copy") == (0, 240 + 120)
    assert counts(lambda: x[index], "index") == counts(lambda: F.embedding(index, x), "embedding") == (0, 24 + 2 * 72)


@pytest.mark.parametrize("form", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_optimizer_steps_have_a_cost(form):
    parameter = torch.nn.Parameter(torch.ones(1000))
    parameter.grad = torch.ones(1000)
    for kind, options in ((torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9}), (torch.optim.Adagrad, {})):
        rows = recorded(kind([parameter], lr=0.1, **options, **form).step)
        assert all(row.flops is not None and row.bytes is not None for row in rows)
        assert 2000 <= sum(row.flops for row in rows) < 20_000


def test_unknown_is_none():
    x = torch.eye(4)
    assert counts(lambda: torch.linalg.svd(x), "_linalg_svd") == (None, None)
    assert counts(lambda: x.to_sparse() @ x, "mm") == (None, None)
    assert counts(lambda: x[x > 0], "index") == (0, None)
    assert cost("aten::mm", (Tensor((2, 3)), Tensor((3, 4)))) == (48, None)
    assert cost("aten::convolution", (Tensor((1, 2, 5)), Tensor((2, 2, 3)), *[UNRECORDED] * 7)) == (None, None)


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, device="meta", dtype=dtype)


def by_name(op, **given):
    """The cost of a call that only a GPU can run, with its arguments placed by PyTorch's schema."""
    from opparity._profile.live import describing

    return cost(op.name(), describing.arguments(describing.operator(op), (), given))


@pytest.mark.parametrize(
    "backend", ["flash_attention", "efficient_attention", "cudnn_attention", "fused_attention_overrideable"]
)
def test_gpu_attention_arguments_are_read_from_the_right_places(backend):
    for suffix, each in (("", 4), ("_backward", 10)):
        op = getattr(torch.ops.aten, f"_scaled_dot_product_{backend}{suffix}").default
        operands = dict.fromkeys(("query", "key", "value"), meta(1, 1, 4, 8))
        assert [by_name(op, **operands, is_causal=flag).flops for flag in (False, True)] == [each * 128, each * 80]


@pytest.mark.parametrize("name", ["_cudnn_rnn", "miopen_rnn"])
def test_gpu_recurrent_arguments_are_read_from_the_right_places(name):
    given = {"input": meta(5, 3, 8), "weight": [meta(24, 8), meta(24, 6), meta(24)], "hx": meta(1, 3, 6)}
    forward = by_name(getattr(torch.ops.aten, name).default, **given, bidirectional=False)
    assert forward == (2 * 15 * 24 * 14, 2 * (120 + 24 * 15 + 18 + 90 + 18))
    backward = by_name(getattr(torch.ops.aten, f"{name}_backward").default, **given, output_mask=[True] * 4)
    assert backward.flops == 2 * forward.flops


def test_equal_numbers_of_different_types_make_tensors_of_different_sizes():
    rows = recorded(lambda: [torch.full((5,), value) for value in (1, 1.0, True)], "full")
    assert [row.bytes for row in rows] == [40, 20, 5]
    assert [row.bytes for row in recorded(lambda: (torch.arange(5), torch.arange(5.0)), "arange")] == [40, 20]


def test_every_model_is_of_a_real_operator_and_is_documented():
    assert [name for name in MODELS if not (hasattr(torch.ops.aten, name) or hasattr(torch.ops.aten, f"{name}_"))] == []
    assert all(model.text for model in MODELS.values())
    assert (ROOT / "docs/costs.md").read_text(encoding="utf-8") == cost_table.page(), "make docs"
