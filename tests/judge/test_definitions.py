"""On ordinary inputs a subject is held to eager, and may round as the formula in PyTorch's manual does."""

import math

import pytest
import torch
import torch.nn.functional as F
from corpus_files import load

import opparity
from opparity._aten import formulas
from opparity._targets import registry
from opparity._targets.base import Script, Target

pytestmark = pytest.mark.usefixtures("unconfirmed", "unshrunk")
NAN, INF = math.nan, math.inf
SPARED = ("pass", "inconclusive")


def status(subject, reference, *inputs):
    return opparity.check(subject, *map(torch.as_tensor, inputs), reference=reference, checks=["forward"]).status


def last_of_ties(x):
    values, indices = F.max_pool1d(x.flip(-1), 2, return_indices=True)
    return values.flip(-1), x.size(-1) - 1 - indices.flip(-1)


def stretched(x, align_corners=True, antialias=False):
    return F.interpolate(x, size=(5, 1), mode="bilinear", align_corners=align_corners, antialias=antialias)


def widened(x, scale):
    return torch.ops.aten._upsample_bilinear2d_aa(x, (3, 3), False, scales_w=scale)


def documented_elu(x):
    return torch.where(x > 0, x, x.exp() - 1)


@pytest.mark.parametrize(
    ("subject", "reference", "inputs"),
    [
        (documented_elu, F.elu, [[-1e-4, -1.0, 2.0]]),
        (documented_elu, lambda x: F.elu(x.clone(), inplace=True), [[-1e-4, -1.0, 2.0]]),
        (lambda x: x.sigmoid().log(), F.logsigmoid, [[12.0, 1.0, -3.0]]),
        (lambda x: (1 + x.exp()).log(), F.softplus, [[-12.0, 1.0, 3.0]]),
        (lambda x, y: (x.exp2() + y.exp2()).log2(), torch.logaddexp2, [[1e-5, 1.0], [-20.0, 2.0]]),
    ],
    ids=["elu", "elu in place", "logsigmoid", "softplus", "logaddexp2"],
)
def test_the_manuals_formula_may_round_as_it_does(subject, reference, inputs):
    tensors = [torch.tensor(values) for values in inputs]
    assert not torch.allclose(subject(*tensors), reference(*tensors), rtol=1e-4, atol=0)
    assert status(subject, reference, *inputs) == "pass"


@pytest.mark.parametrize("activation", [F.elu, F.celu, F.selu])
@pytest.mark.parametrize(("stray", "expected"), [(0, "pass"), (1e-5, "fail")])
def test_a_gradient_may_be_taken_from_the_result_as_the_in_place_form_does(activation, stray, expected):
    def in_place(x):
        return activation(x.clone(), inplace=True) + stray * (x - x.detach())

    x = torch.tensor([-1.0, -3.0, -8.0, -20.0], requires_grad=True)
    ours, theirs = (torch.autograd.grad(function(x).sum(), x)[0] for function in (in_place, activation))
    assert not torch.allclose(ours, theirs, rtol=0.1, atol=0)
    assert opparity.check(in_place, x, reference=activation, checks=["gradient"], shrink=False).status == expected


@pytest.mark.parametrize(
    "function", [F.elu, lambda x: F.binary_cross_entropy_with_logits(x, 0 * x.detach(), reduction="none")]
)
@pytest.mark.parametrize(("dtype", "cut"), [(torch.bfloat16, -4), (torch.float32, -12)])
def test_a_gradient_that_may_cancel_may_not_lose_its_tail(function, dtype, cut):
    def subject(x):
        return function(x.where(x > cut, x.detach()))

    x = torch.linspace(-24, 2, 256).to(dtype).requires_grad_()
    assert opparity.check(subject, x, reference=function, checks=["gradient"]).status == "fail"


@pytest.mark.parametrize(("stray", "expected"), [(0, "pass"), (1e-5, "fail")])
def test_the_gradient_of_the_manuals_logistic_loss_may_cancel_and_no_more(stray, expected):
    def documented(x, target):
        return (1 - target) * x - F.logsigmoid(x) + stray * (x - x.detach())

    def reference(x, target):
        return F.binary_cross_entropy_with_logits(x, target, reduction="none")

    x, target = torch.tensor([-12.0, -16.0, -20.0], requires_grad=True), torch.tensor([0.005, 0, 0])
    ours, theirs = (torch.autograd.grad(loss(x, target).sum(), x)[0] for loss in (documented, reference))
    assert not torch.allclose(ours, theirs, rtol=0.1, atol=0)
    result = opparity.check(lambda x: documented(x, target), x, reference=lambda x: reference(x, target))
    assert ("fail" if result.findings else "pass") == expected


@pytest.mark.parametrize(
    ("subject", "reference", "inputs"),
    [
        (lambda x: x.exp() - 1, torch.expm1, [[-1e-4]]),
        (lambda x: documented_elu(x) * 1.001, F.elu, [[-1.0]]),
        (lambda x, y: (x.exp() + y.exp()).log(), torch.logaddexp, [[200.0], [1.0]]),
        (lambda x: x.sign() + 1, torch.sign, [[2.0]]),
        (lambda x: x.nan_to_num(0).argmax(), torch.argmax, [[1.0, NAN, 0.0]]),
        (lambda x, y: x // y + 1, torch.floor_divide, [[7.5], [2.0]]),
        (lambda x: x.nan_to_num(0).quantile(0.5), lambda x: x.nanquantile(0.5), [[NAN, 1.0, 2.0]]),
        (lambda x: x * 0.98, lambda x: F.interpolate(x, scale_factor=1.0, mode="linear"), [[[[0.0, 1.0]]]]),
        (lambda x: x.repeat(1, 1, 3, 3) / 2, lambda x: widened(x, 3.5), [[[[[1.0]]]]]),
        (stretched, lambda x: stretched(x, align_corners=False, antialias=True), [[[[[1.0], [-3.0]]]]]),
        (lambda x: last_of_ties(x)[1] * 0, lambda x: F.max_pool1d(x, 2, return_indices=True)[1], [[[1.0, 2.0]]]),
        (lambda x: last_of_ties(x)[0] + 1, lambda x: F.max_pool1d(x, 2), [[[1.0, 1.0]]]),
    ],
)
def test_nothing_more_is_excused(subject, reference, inputs):
    assert status(subject, reference, *inputs) == "fail"


@pytest.mark.parametrize(
    ("subject", "reference", "inputs"),
    [
        (lambda x: (x.sum(-1, True) + 1) // 2, lambda x: F.avg_pool1d(x, 2), [[[1, 2]]]),
        (lambda x: x * 0.98, lambda x: F.interpolate(x, scale_factor=1.05, mode="linear"), [[[[0.0, 1.0]]]]),
        (stretched, lambda x: stretched(x, antialias=True), [[[[[1.0], [-3.0]]]]]),
        (lambda x: x.repeat(1, 1, 3, 3), lambda x: widened(x, 0.9), [[[[[1.0]]]]]),
        (lambda x, y: x - (x / y).floor() * y, torch.remainder, [[24.67], [0.1369]]),
        (lambda x, y: (x / y).floor(), torch.floor_divide, [[1.0], [0.1]]),
        (lambda x, y: x // y - 1, torch.floor_divide, [[6.0], [2.0]]),
    ],
    ids=["integer average", "scale", "antialiased corners", "other scale", "remainder", "quotient", "exact quotient"],
)
def test_on_ordinary_inputs_eager_is_the_specification(subject, reference, inputs):
    assert status(subject, reference, *inputs) == "fail"


@pytest.mark.parametrize(
    ("subject", "reference", "inputs"),
    [
        (lambda x: x.exp() / 2, torch.cosh, [[89.0]]),
        (lambda x: x.square().sum().sqrt(), torch.linalg.vector_norm, [torch.tensor([2000.0, 1]).half()]),
        (lambda x: x.square().mean() - x.mean().square(), lambda x: x.var(correction=0), [[1e30, 1e30]]),
        (lambda x: x * 4 / 8, lambda x: x / 2, [[1e38]]),
    ],
    ids=["cosh", "norm in float16", "variance", "near the limit"],
)
def test_a_result_that_is_not_finite_where_eagers_is_right_is_a_finding(subject, reference, inputs):
    assert status(subject, reference, *inputs) == "fail"


@pytest.mark.parametrize(
    ("subject", "reference", "inputs"),
    [
        (lambda x, y: x * y + 1, torch.heaviside, [[NAN], [0.5]]),
        (lambda x: x + 0, torch.special.i1, [[INF]]),
        (lambda x: x + 0, torch.msort, [[NAN, 1.0]]),
    ],
)
def test_what_the_manual_leaves_open_is_not_blamed(subject, reference, inputs):
    assert status(subject, reference, *inputs) == "inconclusive"


@pytest.mark.slow
def test_eager_may_round_inside_a_half_precision_kernel():
    generator = torch.Generator().manual_seed(0)
    image, grid = (torch.randn(shape, generator=generator).half() for shape in ((2, 3, 5, 20), (2, 13, 10, 2)))
    options = {"mode": "bicubic", "padding_mode": "border", "align_corners": False}
    assert (
        opparity.check(F.grid_sample, image, grid.requires_grad_(), kwargs=options, checks=["gradient"]).status
        in SPARED
    )


def test_the_oracle_returns_from_a_series_that_jitter_would_make_endless():
    x = torch.tensor([-3e12, 2.5])
    assert status(lambda x: x.polygamma(2) + 1, lambda x: x.polygamma(2), x) == "fail"


def test_finite_differences_have_no_opinion_beside_a_singular_matrix():
    rows = [
        [-1.000000000000092, 1.000000000000237, 1.0],
        [-1.0000000000000975, -1.0000000000001008, 1.0],
        [-1.0000000000001035, -0.9999999999997754, 1.0],
    ]
    assert opparity.check(torch.slogdet, torch.tensor(rows, dtype=torch.float64), checks=["gradient"]).status in SPARED


def test_python_arithmetic_may_be_done_in_the_tensors_precision():
    def corrected(x, step):
        return x / (1 - 0.999 ** step.item())

    def in_a_graph(x, step):
        return x / (1 - 0.999**step)

    assert status(in_a_graph, corrected, [1.0, 3.0], 2.0) == "inconclusive"
    assert status(lambda x, step: in_a_graph(x, step) * 1.001, corrected, [1.0, 3.0], 2.0) == "fail"


def test_python_arithmetic_that_cancels_may_lose_as_many_digits_as_it_would_in_a_graph():
    def rectified(x, step):
        return x * (1995 - 2 * step * 0.999**step / (1 - 0.999**step))

    def in_python(x, step):
        return rectified(x, step.item())

    assert not torch.allclose(rectified(1, torch.tensor(6.0)), in_python(torch.ones(()), torch.tensor(6.0)), rtol=1e-3)
    assert status(rectified, in_python, [1.0, 3.0], 6.0) == "inconclusive"
    assert status(lambda x, step: rectified(x, step) * 1.5, in_python, [1.0, 3.0], 6.0) == "fail"


def test_a_recurrence_may_overflow_just_before_its_result_does():
    x, degree = torch.tensor([-7000.0]), torch.tensor([12.0])
    assert opparity.check(torch.special.laguerre_polynomial_l, x, degree).status in SPARED


@pytest.mark.parametrize("x", [-8.795408e22, -262143.984375], ids=["at", "beside"])
def test_nobody_is_blamed_at_a_pole(x):
    def trigamma(x):
        return x.polygamma(1)

    assert opparity.check(trigamma, torch.tensor([x]), checks=["forward"]).status in SPARED
    assert status(lambda x: trigamma(x) * 1e9, trigamma, [x]) == "inconclusive"


def test_a_transform_may_take_a_longer_algorithm_but_not_lose_a_digit_more():
    def off_by(error):
        return lambda x: torch.fft.hfft(x) + error * torch.arange(28).remainder(2)

    allowed = next(
        error
        for error in (1e-6 * 1.3**n for n in range(40))
        if status(off_by(error), torch.fft.hfft, [1.0] * 15) != "pass"
    )
    verdicts = [status(off_by(allowed * factor), torch.fft.hfft, [1.0] * 15) for factor in (4, 40)]
    assert verdicts == ["inconclusive", "fail"]


def test_the_sign_of_a_singular_determinant_is_nobodys_fault():
    def sign(x):
        return torch.slogdet(x).sign

    rows = torch.tensor([[0.3, 0.7, 1.1], [-1.3, 3.1, 0.9]])
    x = torch.cat([rows, rows[:1] * 0.1 + rows[1:] * 0.7])
    for seed in range(12):
        assert opparity.check(lambda x: -sign(x), x, reference=sign, checks=["forward"], seed=seed).status in SPARED
    assert status(lambda x: -sign(x), sign, torch.eye(3)) == "fail"


def test_attention_may_keep_its_scores_in_half_precision_as_its_formula_does(monkeypatch):
    def verdict(scale, *inputs):
        class Documented(Target):
            def prepare(self, batch):
                return lambda q, k, v: [((q @ k.mT * scale).float().softmax(-1) @ v.float()).to(v.dtype)]

            def script(self, case):
                return Script("run = fn")

        monkeypatch.setattr(registry, "create", lambda name, options, device: Documented("", {}, device))
        halves = (each.bfloat16() for each in inputs)
        return status(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, scale=0.3), None, *halves)

    key = torch.tensor([[[3.0, 6.0, -9.0, -10.0, -9.0], [3.0, -5.0, -2.0, -9.0, -5.0]]])
    assert verdict(0.3, torch.ones(1, 1, 5), key, torch.tensor([[[-4.5], [3.8]]])) in SPARED
    ordinary = torch.randn(3, 2, 16, 8, generator=torch.Generator().manual_seed(0))
    assert (verdict(0.3, *ordinary), verdict(0.32, *ordinary)) == ("pass", "fail")


@pytest.mark.parametrize(
    ("corner", "error", "expected"),
    [(INF, torch.linalg.LinAlgError, "inconclusive"), (2.0, torch.linalg.LinAlgError, "fail"), (INF, KeyError, "fail")],
)
def test_a_solver_may_refuse_a_matrix_that_is_not_finite(corner, error, expected):
    def refusing(x):
        raise error("the algorithm failed to converge")

    assert status(refusing, torch.linalg.inv, [[corner, 0.0], [0.0, 1.0]]) == expected


@pytest.mark.parametrize("leading", [(1, 1), ()], ids=["fused", "unfused"])
@pytest.mark.parametrize("fill", [-INF, -1e9])
def test_a_wholly_masked_row_is_zero(leading, fill):
    def documented(q, k, v, mask):
        return (q @ k.mT / 2).masked_fill(~mask, fill).softmax(-1) @ v

    q, k, v = torch.randn(3, *leading, 4, 4, generator=torch.Generator().manual_seed(0))
    mask = torch.ones(4, 4, dtype=torch.bool).tril(-1)
    assert status(documented, F.scaled_dot_product_attention, q, k, v, mask) == "fail"
    zeroed = status(
        lambda *a: documented(*a).nan_to_num(0) * mask.any(-1, True), F.scaled_dot_product_attention, q, k, v, mask
    )
    assert zeroed == "pass"


@pytest.mark.slow
def test_cubic_weights_may_round_in_half_precision_in_eagers_gradient_of_an_image():
    def sampled(image, grid):
        return F.grid_sample(image, grid, mode="bicubic")

    image = torch.ones(1, 3, 4, 132, dtype=torch.bfloat16, requires_grad=True)
    grid = torch.tensor([[[[-0.902, 1.734]]]], dtype=torch.bfloat16)
    for seed in range(6):
        assert opparity.check(sampled, image, grid, checks=["gradient"], seed=seed).status in SPARED


def test_a_likelihood_adds_one_term_for_each_sample():
    x, labels = torch.randn(4, 30_000).log_softmax(1), torch.arange(4)
    assert opparity.check(F.nll_loss, x, labels, checks=["forward"]).resolution["float32"] < 1e-4


def test_a_trigamma_that_is_more_accurate_than_pytorchs_passes():
    x = torch.tensor([0.3, 1.7, 2.5], dtype=torch.float64)

    def trigamma(x):
        return torch.polygamma(1, x)

    assert not torch.allclose(torch.special.zeta(2, x), trigamma(x), rtol=1e-12, atol=0)
    assert status(lambda x: torch.special.zeta(2, x), trigamma, x) == "pass"
    assert status(lambda x: torch.special.zeta(2, x) * (1 + 1e-7), trigamma, x) == "fail"


@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (1.005, "fail")])
def test_a_division_by_a_constant_may_multiply_by_its_rounded_reciprocal(factor, expected):
    x, sixth = torch.linspace(-2.9, 2.9, 4096).half(), torch.tensor(factor / 6).half()
    assert status(lambda x: (x + 3).clamp(0, 6) * sixth, F.hardsigmoid, x) == expected


@pytest.mark.parametrize(("rival", "spared"), [(0.25, True), (8.0, False)])
def test_rounding_inside_a_half_precision_product_may_decide_a_maximum(rival, spared):
    x = torch.tensor([[[60.0, -61.0, 59.0, -58.0, rival, 0, 0, 0]]]).bfloat16()

    def winner(x):
        return F.max_pool1d(F.conv1d(x, x.new_ones(1, 1, 4), stride=4), 2, return_indices=True)[1]

    assert (status(lambda x: 1 - winner(x), winner, x) in SPARED) == spared


@pytest.mark.parametrize(("factor", "spared"), [(1, True), (2, False)])
def test_a_gradient_may_go_to_where_a_fractional_window_lies_in_a_wider_dtype(factor, spared):
    def pool(x, dtype=torch.bfloat16):
        samples = torch.full((1, 1, 2), 0.43).bfloat16().to(dtype)
        return F.fractional_max_pool2d(x.to(dtype), 1, (1, 70), _random_samples=samples).bfloat16()

    def wide(x):
        result = pool(x, torch.float32)
        return result + (factor - 1) * (result - result.detach())

    result = opparity.check(wide, torch.ones(1, 1, 1, 200).bfloat16(), reference=pool, checks=["gradient"])
    assert (result.status in SPARED) == spared, result


def kernel(name):
    return getattr(load("precision.kernels"), name)


@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (1.02, "fail")])
@pytest.mark.parametrize(
    ("dtype", "tile", "channels", "size"), [(torch.float32, 4, 1, 1), (torch.float16, 2, 32, 4e-5)], ids=str
)
def test_winograds_method_may_have_one_channel_or_subnormal_weights(dtype, tile, channels, size, factor, expected):
    dice = torch.Generator().manual_seed(0)
    x, w = torch.randn(1, channels, 16, 16, generator=dice) - 1, torch.randn(9, channels, 3, 3, generator=dice) * size
    winograd = kernel("winograd")
    assert status(lambda x, w: winograd(x, w, tile) * factor, kernel("conv_ref"), x.to(dtype), w.to(dtype)) == expected


@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (1.0001, "fail")])
def test_a_convolution_by_fft_may_have_one_tap(factor, expected):
    x, fft = torch.tensor([[[2e-4, 5.0, -3.0, 1e-3]]]), kernel("fftconv")
    assert status(lambda x, w: fft(x, w) * factor, F.conv1d, x, torch.ones(1, 1, 1)) == expected


@pytest.mark.parametrize(("scale", "spared"), [(0.125, True), (0.25, False)])
def test_each_large_score_of_a_fused_attention_may_round_its_own_way(scale, spared):
    q, k, v = torch.randn(3, 1, 8, 32, 64, generator=torch.Generator().manual_seed(0))
    inputs = (q.round() + 2).bfloat16(), (k / 2 - 3).bfloat16(), v.bfloat16()
    found = status(lambda q, k, v: (q @ k.mT * scale).softmax(-1) @ v, F.scaled_dot_product_attention, *inputs)
    assert (found in SPARED) == spared


@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (1.05, "fail"), (0, "fail")])
def test_paddings_gradient_may_add_in_half_precision_and_must_hold_every_copy(factor, expected):
    def pad(x):
        return F.pad(x, (3, 3), "replicate")

    def gathered(x):
        result = x[..., torch.arange(-3, x.size(-1) + 3).clamp(0, x.size(-1) - 1)]
        edge = torch.arange(result.size(-1)) < 4
        return result + (factor - 1) * edge * (result - result.detach())

    x = torch.randn(8, 16, 6, generator=torch.Generator().manual_seed(0)).half()
    assert opparity.check(lambda x: gathered(x).half(), x, reference=pad, checks=["gradient"]).status == expected


@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (1.0001, "fail")])
def test_the_formula_of_glus_second_derivative_excuses_only_rounding(factor, expected):
    dice, kernel = torch.Generator().manual_seed(0), torch.ops.aten.glu_backward_jvp
    x, dx, grad, dgrad = (torch.randn(32, width, generator=dice) for width in (16, 16, 8, 8))
    inputs = torch.ops.aten.glu_backward(grad, x, 1), grad, x, dgrad, dx
    assert status(lambda *a: formulas.glu_backward_jvp(*a, 1) * factor, lambda *a: kernel(*a, 1), *inputs) == expected


@pytest.mark.slow
def test_jitter_that_moves_a_computed_index_past_the_end_is_no_error():
    result = opparity.check_op("aten.upsample_trilinear3d.default", cases=24, seed=108)
    assert (result.counts["error"], result.status) == (0, "pass"), result
