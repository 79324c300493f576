"""Rounding passes and wrong values fail, for the kinds of function that people write."""

import collections
import dataclasses
import math

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from torch import nn

import opparity

pytestmark = pytest.mark.usefixtures("unconfirmed")
SPARED = ("pass", "inconclusive")


def randn(*shape, seed=0, scale=1.0, shift=0.0, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale + shift).to(dtype)


def forward(subject, reference, *inputs, **settings):
    return opparity.check(subject, *inputs, reference=reference, checks=["forward"], **settings)


def in_order(x):
    return torch.from_numpy(np.cumsum(x.numpy(), -1)[..., -1].copy())


def rms_norm(x, eps=1e-6):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def online_softmax(x):
    peak, total = torch.full_like(x[:, :1], -math.inf), torch.zeros_like(x[:, :1])
    for block in x.split(16, 1):
        new = torch.maximum(peak, block.amax(1, keepdim=True))
        total, peak = total * (peak - new).exp() + (block - new).exp().sum(1, keepdim=True), new
    return (x - peak).exp() / total


def conv_by_unfold(x, w):
    return (w.flatten(1) @ F.unfold(x, 3)).view(len(x), len(w), x.size(2) - 2, -1)


def dft(x):
    k = torch.arange(x.size(-1), dtype=torch.float64)
    return x.to(torch.complex64) @ torch.exp(-2j * math.pi * k[:, None] * k / len(k)).to(torch.complex64)


def erf_gelu(x):
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def sum_rows(x):
    return x.sum(-1)


BF16, HALF = torch.bfloat16, torch.float16
FMOD_FAULT = torch.full((64,), 1e36), torch.full((64,), 3e-4)
HONEST = {
    "sum in order": (in_order, sum_rows, randn(32, 3000, scale=20)),
    "positive sum in order": (in_order, sum_rows, randn(8, 20_000, shift=5)),
    "online softmax": (online_softmax, lambda x: x.softmax(1), randn(8, 200, scale=10)),
    "convolution by unfold": (conv_by_unfold, F.conv2d, randn(2, 16, 9, 9, scale=1e6), randn(8, 16, 3, 3, seed=1)),
    "gelu's cancelling tail": (erf_gelu, F.gelu, randn(2000, scale=3)),
    "dft by matrix": (dft, torch.fft.fft, randn(4, 96)),
    "solve by inverse": (lambda a, b: a.inverse() @ b, torch.linalg.solve, randn(12, 12), randn(12, 3, seed=1)),
    "reference casts inside": (
        lambda x: x * torch.rsqrt(x.square().mean(-1, True) + 1e-6),
        rms_norm,
        randn(16, 64, dtype=BF16),
    ),
    "reference widens": (lambda x: x * x.sigmoid(), lambda x: F.silu(x.double()).to(x.dtype), randn(999, dtype=HALF)),
    "division by reciprocal": (lambda x: x * (1 / 7.0), lambda x: x / 7, randn(999)),
    "floor of a product": (lambda x: (x * 0.1 * 30).floor(), lambda x: (x * 3).floor(), torch.arange(-500, 500) / 7),
    "cast to integers": (lambda x: (x / 0.1).long(), lambda x: (x * 10).long(), torch.arange(-500, 500) / 30),
    "tied top-k": (lambda x: x.size(1) - 1 - x.flip(1).topk(9)[1], lambda x: x.topk(9)[1], randn(4, 99, dtype=BF16)),
    "float64": (in_order, sum_rows, randn(32, 3000, dtype=torch.float64) / 3),
}
WRONG = {
    "tanh for erf": (lambda x: F.gelu(x, approximate="tanh"), F.gelu, randn(500)),
    "wrong epsilon": (lambda x: rms_norm(x, 1e-3), rms_norm, randn(16, 64, scale=0.02, dtype=BF16)),
    "biased variance": (lambda x: x.var(1, correction=0), lambda x: x.var(1), randn(4, 3000)),
    "last term dropped": (lambda x: x[:, :-1].sum(1), sum_rows, randn(4, 8192, scale=0.1, shift=1)),
    "sum through half": (lambda x: x.half().sum(1, dtype=torch.float32), sum_rows, randn(4, 64)),
    "promoted add in half": (lambda x, y: (x + y.half()).float(), torch.add, randn(99, dtype=HALF), randn(99, seed=1)),
    "log of one plus": (lambda x: (1 + x).log(), torch.log1p, randn(99, scale=1e-5)),
    "naive softmax": (lambda x: x.exp() / x.exp().sum(), lambda x: x.softmax(0), randn(9, scale=100)),
    "NaN at the edge of a domain": (lambda x: (x * 1.000001).acos(), torch.acos, torch.ones(3)),
    "integers through floats": (lambda x: (x.double() + 1).long(), lambda x: x + 1, torch.tensor([2**60])),
    "last of tied maxima": (lambda x: 2 - x.flip(0).argmax(), torch.argmax, torch.tensor([3.0, 1, 3])),
    "conjugated": (lambda x: torch.fft.fft(x).conj(), torch.fft.fft, randn(16)),
    "tiny outputs": (lambda x: x * x * 1.01, torch.square, randn(99, scale=1e-12)),
}


@pytest.mark.parametrize("name", HONEST)
def test_rounding_passes(name):
    subject, reference, *inputs = HONEST[name]
    assert not torch.equal(subject(*inputs), reference(*inputs))
    result = forward(subject, reference, *inputs)
    assert result.status == "pass", result


@pytest.mark.slow
@pytest.mark.parametrize("name", WRONG)
def test_wrong_values_fail(name):
    assert forward(*WRONG[name]).status == "fail"


@pytest.mark.parametrize(
    ("name", "severity"),
    [("tanh for erf", "imprecise"), ("naive softmax", "wrong"), ("integers through floats", "edge")],
)
def test_severity(name, severity):
    assert [finding.severity for finding in forward(*WRONG[name]).findings] == [severity]


def test_fail_on_names_the_mildest_severity_that_counts():
    result = forward(*WRONG["tanh for erf"], fail_on="edge")
    assert result.ok
    assert len(result.findings) == 1


def test_noise_is_inconclusive():
    def noise(x):
        return (x - x.mean(1, keepdim=True)).sum(1)

    result = forward(lambda x: noise(x.flip(1)), noise, randn(16, 300))
    assert result.status == "inconclusive"
    assert not result


def test_drift_of_a_long_constant_sum_is_not_blamed():
    assert forward(in_order, sum_rows, torch.full((2, 200_000), 0.1)).status == "pass"
    assert forward(lambda x: in_order(x) * 1.05, sum_rows, torch.full((2, 200_000), 0.1)).status == "fail"


def test_overflow_that_depends_on_order_is_not_blamed():
    x = torch.tensor([[3e38, -3e38, 3e38, -2e38]])
    assert forward(lambda x: in_order(x[:, [0, 2, 1, 3]]), sum_rows, x).status in SPARED


@pytest.mark.upstream
def test_agreeing_with_eager_is_never_blamed_but_eager_alone_is():
    x = randn(2, 4, 6, 6, shift=3000).contiguous(memory_format=torch.channels_last)

    def reference(x):
        return F.group_norm(x, 2)

    agreeing = forward(lambda x: reference(x), reference, x)
    assert agreeing.ok
    assert any("eager itself" in note for note in agreeing.notes)
    assert forward(reference, None, x).status == "fail"


@pytest.mark.upstream
def test_a_subject_is_not_blamed_where_eager_is_wrong_too():
    x = randn(2, 4, 6, 6, shift=3000).contiguous(memory_format=torch.channels_last)
    assert forward(lambda x: F.group_norm(x, 2) * 50, lambda x: F.group_norm(x, 2), x).status == "fail"
    assert forward(lambda a, b: torch.fmod(a, b).nan_to_num(7), torch.fmod, *FMOD_FAULT).status == "inconclusive"


def test_a_pass_says_what_it_would_have_caught():
    x = randn(64, 64)
    error = forward(lambda x: x @ x, lambda x: x.mm(x), x).resolution["float32"]
    assert 1e-7 < error < 1e-4
    assert forward(lambda x: x @ x * (1 + 3 * error), lambda x: x.mm(x), x).status == "fail"


def test_precision_can_be_granted():
    def tf32(a, b):
        return torch.mm(*((x.view(torch.int32) & -8192).view(torch.float32) for x in (a, b)))

    inputs = randn(16, 64), randn(64, 16, seed=1)
    assert forward(tf32, torch.mm, *inputs).status == "fail"
    granted = forward(tf32, torch.mm, *inputs, precision="tf32")
    assert granted.ok
    assert "tf32 precision is granted" in granted.notes
    assert forward(lambda x: x.half().float().exp(), torch.exp, randn(99), precision="tf32").status == "fail"
    assert forward(lambda x: x.bfloat16().exp().float(), torch.exp, randn(99), precision="bfloat16").ok


def test_tolerances_replace_the_envelope():
    x = randn(99)
    assert forward(lambda x: x.exp() * 1.001, torch.exp, x, rtol=2e-3).ok
    assert forward(lambda x: x.exp(), torch.exp, x, rtol=0, atol=0).ok
    assert not forward(lambda x: x.exp() * (1 + 2**-22), torch.exp, x, rtol=0, atol=0).ok


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "reference",
    [lambda x: scipy.special.softmax(x.numpy(), -1), lambda x: scipy.special.softmax(x.astype(np.float64), axis=-1)],
    ids=["takes tensors", "takes arrays"],
)
def test_numpy_references(reference, dtype):
    x = randn(4, 50, dtype=dtype)
    result = opparity.check(lambda x: x.softmax(-1), x, reference=reference)
    assert result.ok, result
    assert any("weaker judge" in note for note in result.notes)
    assert forward(lambda x: x.softmax(0), reference, x).status == "fail"


@pytest.mark.slow
def test_functions_may_create_tensors_and_close_over_weights():
    weight = randn(32, 32, seed=3)

    def reference(x):
        return (x + torch.arange(32) * 0.1 + torch.ones(32)) @ weight

    def spread_out(x, shift=1.0):
        return x @ weight + (torch.arange(32) * 0.1 + shift) @ weight

    result = opparity.check(spread_out, randn(8, 32), reference=reference)
    assert result.ok, result
    assert not any("weaker" in note for note in result.notes)
    assert forward(lambda x: spread_out(x, 1.001), reference, randn(8, 32)).status == "fail"


def test_defaults_that_depend_on_the_dtype_are_kept():
    x = randn(4, 16, scale=1e-4)
    x[0, 0] = math.inf
    assert opparity.check(lambda x: (F.rms_norm(x[1:], (16,)), x.nan_to_num()), x).ok


def test_a_reference_that_reads_bits():
    assert opparity.check(lambda x: (x.view(torch.int32) & -8192).view(torch.float32) * 3, randn(99)).ok


def test_a_recurrent_layer_gets_the_full_judge():
    result = opparity.check(nn.LSTM(4, 5), randn(3, 2, 4), checks=["forward"])
    assert result.ok, result
    assert not any("weaker" in note for note in result.notes)


@dataclasses.dataclass
class Output:
    loss: torch.Tensor
    extras: dict


Pair = collections.namedtuple("Pair", "left right")


def report(pair, options, *, mean=torch.mean, label="ok"):
    loss = mean(pair.left * pair.right) * options["scale"]
    return Output(loss, {"value": loss.item(), "half": loss.item() / 2, "label": label, "count": 3, "none": None})


def test_nested_inputs_and_outputs():
    inputs = Pair(randn(300), randn(300, seed=1)), {"scale": 2}
    assert opparity.check(
        lambda *a: report(*a, mean=lambda x: x.flip(0).cumsum(0)[-1] / 300), *inputs, reference=report
    ).ok
    (finding,) = forward(lambda *a: report(*a, label="bad"), report, *inputs).findings
    assert finding.message == "result.extras['label']: got 'bad', expected 'ok'"


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        (lambda x: x.double(), "dtype of result: got float64, expected float32"),
        (lambda x: x[None], "shape of result: got (1, 1), expected (1,)"),
        (lambda x: (x, x), "got result[0], result[1]; expected result"),
        (lambda x: None, "type of result: got NoneType, expected Tensor"),
        (lambda x: x[9], "raises IndexError"),
    ],
)
def test_structure_dtype_and_shape_must_match(subject, message):
    (finding,) = forward(subject, torch.clone, randn(4)).findings
    assert message in finding.message


@pytest.mark.parametrize("name", ["F.ctc_loss", "F.affine_grid"])
def test_constants_that_pytorch_makes_in_cpp_do_not_weaken_the_judge(name):
    result = opparity.check_op(name, dtypes=["float32"], checks=["gradient"], cases=24)
    assert result.ok, result
    assert not any("outside PyTorch's dispatcher" in note for note in result.notes)


def _eager(op, *inputs, **kwargs):
    return opparity.check(op, *inputs, kwargs=kwargs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "subject",
    [
        lambda: _eager(lambda: torch.blackman_window(2, periodic=False)),
        lambda: _eager(nn.BatchNorm1d(1), torch.tensor([[31000.3], [31001.1]])),
        lambda: _eager(torch.clamp, *(torch.zeros(1, requires_grad=True) for _ in range(3))),
        lambda: _eager(
            torch.addbmm, *(torch.tensor(v).half() for v in ([[0.0]], [[[4.0]], [[-3.0]]], [[[2e4]], [[2e4]]]))
        ),
        lambda: _eager(
            F.grid_sample,
            torch.ones(1, 1, 1, 1),
            torch.tensor([[[[0.3, -0.7]]]], requires_grad=True),
            mode="bicubic",
            padding_mode="border",
            align_corners=False,
        ),
        lambda: _eager(
            F.ctc_loss,
            torch.tensor(
                [[[-4.0698164e-05, -10.109348]], [[-3.7623696e-08, -17.095633]], [[-13.233976, -1.78878e-06]]]
            ),
            *map(torch.tensor, ([[1]], [3], [1])),
        ),
    ],
    ids=[
        "window near zero",
        "batch norm's shift",
        "triple tie",
        "partial sum in half",
        "flat image's slope",
        "sure path",
    ],
)
def test_eager_is_not_blamed_for_rounding_or_convention(subject):
    assert subject().status in SPARED


def test_an_element_that_is_excused_does_not_count_against_a_near_miss():
    def airy(*values):
        return opparity.check(torch.special.airy_ai, torch.tensor([2.0568368, *values]), checks=["forward"]).status

    assert airy() in SPARED and airy(-2.041694e38) in SPARED


@pytest.mark.slow
def test_an_intermediate_at_the_limit_may_round_past_it():
    """This seed gives RAdam a float16 gradient of 65504, which it multiplies by 0.1 and then divides by it."""
    result = opparity.check_op("optim.RAdam", cases=48, seed=51)
    assert result.ok, result
    assert any("an intermediate overflows" in note for note in result.notes)


def test_an_error_that_only_overflow_explains_says_so():
    def norm(x):
        return torch.linalg.vector_norm(x, dim=-1)

    (finding,) = forward(lambda x: (x * x).sum(-1).sqrt(), norm, torch.tensor([[3e25]])).findings
    assert finding.message.endswith("an intermediate leaves the range")
    (finding,) = forward(lambda x: x + 1, torch.abs, torch.tensor([3.0])).findings
    assert "range" not in finding.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "inputs", "kwargs"),
    [
        (torch.cdist, [[[2e11]], [[1.0]]], {"p": 3.5}),
        (torch.clamp, [[2.0]], {"min": 2, "max": 2}),
        (torch.histc, [[-6e-8, 1e-8]], {"min": -2, "max": 2}),
        (lambda x: torch.ldexp(x, torch.tensor([-1200], dtype=torch.int32)), [[math.inf]], {}),
        (torch.special.hermite_polynomial_he, [[5e25], [12.0]], {}),
        (lambda n: torch.special.shifted_chebyshev_polynomial_t(0.5, n), [[11.0]], {}),
    ],
    ids=[
        "a high power overflows",
        "bounds meet",
        "edge of a bin",
        "only float64 gives NaN",
        "overflows anyway",
        "root",
    ],
)
def test_eager_is_not_blamed_where_nothing_is_defined(op, inputs, kwargs):
    assert _eager(op, *map(torch.tensor, inputs), **kwargs).status in SPARED


@pytest.mark.slow
def test_a_precision_granted_to_recurrent_layers_reaches_their_products(monkeypatch):
    class Coarse(nn.RNN):
        def forward(self, x):
            return super().forward((x.view(torch.int32) & -8192).view(torch.float32))

    torch.manual_seed(0)
    reference, subject, x = nn.RNN(4, 4), Coarse(4, 4), randn(3, 2, 4)
    subject.load_state_dict(reference.state_dict())
    assert forward(subject, reference, x).status == "fail"
    monkeypatch.setattr("opparity._aten.precision._flags", lambda device: {"rnn": "tf32"})
    assert forward(subject, reference, x).ok


def test_a_float_argument_that_is_no_operand_leaves_integers_exact():
    x = torch.tensor([2**62 + 1, -(2**63) + 1])
    assert opparity.check(lambda x: x.nan_to_num(0.5), x, checks=["forward"]).ok
    assert opparity.check(lambda x: torch.nan_to_num(x, 0.5, out=torch.empty_like(x)), x, checks=["forward"]).ok
    wrong = opparity.check(lambda x: x - 1, x, reference=lambda x: x.nan_to_num(0.5), checks=["forward"])
    assert wrong.status == "fail" and not any("weaker" in note for note in wrong.notes)


@pytest.mark.parametrize("op", [torch.sum, torch.nansum, torch.cumsum])
def test_a_reduction_may_round_the_integers_that_it_converts(op):
    x = torch.tensor([[2**62 + 2**37], [3 * 10**15 - 2**62]]).repeat(1, 40)

    def reduce(x):
        return op(x, 0, dtype=torch.float32)

    assert forward(reduce, None, x).status == "pass"
    assert forward(lambda x: reduce(x) + 1e14, reduce, x).status == "fail"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ulps", [0, 3, 30, 300, 3000])
def test_stopping_the_replays_early_changes_no_verdict(monkeypatch, dtype, ulps):
    def subject(x, w):
        return (x.double() @ w.double() * (1 + ulps * torch.finfo(dtype).eps / 16)).to(dtype)

    def status():
        inputs = randn(16, 256, dtype=dtype), randn(256, 16, seed=1, dtype=dtype)
        return opparity.check(subject, *inputs, reference=torch.mm, checks=["gradient"], shrink=False).status

    early = status()
    monkeypatch.setattr("opparity._reference.envelope._EARLY_STOPS", ())
    assert early == status()
    assert {0: "pass", 3000: "fail"}.get(ulps, early) == early
