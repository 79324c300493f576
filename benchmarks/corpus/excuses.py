"""For each of the judge's rules, a right subject that needs it, and the gross faults beside it that must fail."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from kit import randn, with_gradient

import opparity

NAN, INF = math.nan, math.inf


class Twins(NamedTuple):
    rule: str
    reference: Callable
    inputs: tuple
    right: Callable | None
    """None stands for the reference itself, on trial in eager."""
    wrong: tuple
    check: str

    def run(self, subject, **settings):
        reference = None if subject is None else self.reference
        inputs = [value.clone() if isinstance(value, torch.Tensor) else torch.tensor(value) for value in self.inputs]
        return opparity.check(subject or self.reference, *inputs, reference=reference, checks=[self.check], **settings)


TWINS = {}


def add(name, rule, reference, inputs, right, *wrong, check="forward"):
    TWINS[name] = Twins(rule, reference, tuple(inputs), right, wrong, check)


def times(factor, function):
    return lambda *inputs: function(*inputs) * factor


def steeper(factor, function):
    """The same values, and `factor` times the gradient."""
    return lambda *inputs: with_gradient(function(*inputs), function(*inputs) * factor)


def at(index, factor, function):
    def subject(*inputs):
        result = function(*inputs).clone()
        result[index] = result[index] * factor
        return result

    return subject


def spoilt(tensor, index, value=NAN):
    tensor[index] = value
    return tensor


def in_order(x):
    return functools.reduce(torch.add, x.unbind(-1))


# Ties.
def pool(x):
    return F.max_pool2d(x, 3, 2)


def last_winner(x):
    return pool(x.flip(-1, -2)).flip(-1, -2)


def windows(x):
    return x.unfold(-2, 3, 2).unfold(-2, 3, 2).flatten(-2)


def to_every_winner(x):
    top = windows(x).detach().amax(-1, keepdim=True)
    return top[..., 0] + ((windows(x) - top) * (windows(x) == top)).sum(-1)


COARSE, FLAT = randn(2, 2, 9, 9).round(), torch.ones(1, 1, 9, 9)
for name, image in (("some", COARSE), ("all", FLAT)):
    for how, right in (("last", last_winner), ("shared", lambda x: windows(x).amax(-1))):
        wrong = steeper(2, right), steeper(-1, right), steeper(0, right), to_every_winner
        add(f"pool_{name}_tied_{how}", "ties", pool, [image], right, *wrong, check="gradient")


def reflected(pooling):
    return lambda x: pooling(F.pad(x, (1, 1, 1, 1), "reflect"))


add(
    "pool_after_padding",
    "ties",
    reflected(pool),
    [COARSE],
    reflected(last_winner),
    steeper(2, reflected(last_winner)),
    check="gradient",
)


def positions(x):
    return F.max_pool1d(x, 2, return_indices=True)[1]


def last_positions(x):
    return x.size(-1) - 1 - positions(x.flip(-1)).flip(-1)


add("pool_indices", "ties", positions, [[[1.0, 1, 2, 3, 5, 4]]], last_positions, lambda x: last_positions(x) // 2 * 2)
add(
    "sort_indices",
    "ties",
    torch.argsort,
    [[3.0, 1, 3, 0, 7]],
    lambda x: 4 - x.flip(0).argsort(),
    lambda x: x.argsort(descending=True),
)


def top(x):
    return x.topk(3).values


add(
    "top_k_gradient",
    "ties",
    top,
    [[3.0, 1, 3, 0, 7, 3, 2]],
    lambda x: top(x.flip(0)),
    steeper(2, top),
    check="gradient",
)
add(
    "top_k_unsorted",
    "ties",
    lambda x: x.topk(40, sorted=False).values,
    [randn(99)],
    lambda x: x.topk(40).values.flip(0),
    lambda x: x.topk(40, largest=False).values,
)


# Non-finite operands.
def quotient_sign(x):
    return x / x.abs()


add("sign_of_nan", "nan-operand", torch.sign, [[NAN, 2.0, -3]], quotient_sign, at(1, 2, quotient_sign))
add(
    "sign_of_nan_in_one_row",
    "nan-operand",
    lambda x: x.sign().sum(1),
    [[[NAN, 2.0], [1, 1], [-1, -2]]],
    lambda x: quotient_sign(x).sum(1),
    lambda x: quotient_sign(x).sum(1) + 1,
)
add(
    "norm_of_order_0",
    "nan-operand",
    lambda x: torch.linalg.vector_norm(x, 0, 1),
    [[[NAN, 1.0], [2, 0]]],
    lambda x: (x.abs() > 0).sum(1).float(),
    lambda x: (x.abs() >= 0).sum(1).float(),
)
add(
    "index_among_nans",
    "nan-order",
    lambda x: x.argmax(1),
    [[[NAN, 1.0, NAN], [0, NAN, 1]]],
    lambda x: 2 - x.flip(1).argmax(1),
    lambda x: x.nan_to_num(0).argmax(1),
)
add(
    "sorted_nan",
    "nan-order",
    lambda x: x.sort().values,
    [[[NAN, 1.0], [2, 1]]],
    lambda x: -(-x).sort(descending=True).values,
    lambda x: x + 0,
    at((0, 0), 7, lambda x: x.sort().values),
    lambda x: x.sort().values.nan_to_num(7),
    lambda x: x.sort().values.nan_to_num(INF),
)
add(
    "sorted_nan_among_equals",
    "nan-order",
    lambda x: x.sort().values,
    [[[1.0, 1, NAN, 1, 1], [1, 2, 3, 4, 5]]],
    lambda x: x + 0,
    at((1, 2), NAN, lambda x: x + 0),
    at((0, 1), 3, lambda x: x + 0),
    at((0, 1), NAN, lambda x: x + 0),
    at(0, NAN, lambda x: x + 0),
    lambda x: x.nan_to_num(1),
)
add(
    "top_k_without_its_nan",
    "nan-order",
    lambda x: x.topk(2).values,
    [[[1.0, NAN, 3, 2], [1, 2, 3, 4], [8, 7, 6, 5]]],
    lambda x: x.nan_to_num(-INF).topk(2).values,
    at(0, NAN, lambda x: x.topk(2).values),
)
add(
    "sorted_nan_before_an_infinity",
    "nan-order",
    lambda x: x.sort().values,
    [[[NAN, -INF], [2, -INF]]],
    lambda x: x.gather(1, x.nan_to_num(-INF).argsort(stable=True)),
    lambda x: x + 0,
)


def plain_softmax(x):
    return x.exp() / x.exp().sum(1, keepdim=True)


add(
    "softmax_beside_infinity",
    "infinite-operand",
    lambda x: x.softmax(1),
    [[[INF, 1.0], [2, 1]]],
    plain_softmax,
    at(1, 2, plain_softmax),
)


def piecewise_hardswish(at_the_end):
    return lambda x: F.hardswish(x).masked_fill(x == -INF, at_the_end)


add(
    "hardswish_at_minus_infinity",
    "infinite-operand",
    F.hardswish,
    [[-INF, 1.0, 2, -1]],
    piecewise_hardswish(0),
    *map(piecewise_hardswish, (5, -0.1, INF, -INF)),
)
add(
    "root_of_minus_infinity",
    "infinite-operand",
    lambda x: x**0.5,
    [[-INF, 4.0, 2, -1]],
    lambda x: x ** torch.full_like(x, 0.5),
    lambda x: x.abs() ** 0.5,
    lambda x: (x**0.5).masked_fill(x == -INF, 3),
)
add(
    "reciprocal_root_of_minus_zero",
    "infinite-operand",
    lambda x: x**-0.5,
    [[-0.0, 4.0, 2, 0.0]],
    lambda x: x ** torch.full_like(x, -0.5),
    lambda x: (x**-0.5).nan_to_num(neginf=0, posinf=INF),
    at(3, -1, lambda x: x**-0.5),
)
FILTER = randn(2, 2, 3, seed=1)


def convolve(x):
    return F.conv1d(x, FILTER)


def by_transform(x):
    spectra = torch.fft.rfft(x.double())[:, None] * torch.fft.rfft(FILTER.double(), x.size(-1)).conj()
    return torch.fft.irfft(spectra.sum(2), x.size(-1))[..., :-2].float()


add(
    "nan_in_one_image",
    "non-finite-spread",
    convolve,
    [spoilt(randn(3, 2, 12), (0, 0, 0))],
    by_transform,
    at(1, 2, by_transform),
    at(1, NAN, by_transform),
    at((0, 0, -1), 2, convolve),
)
ATTENTION = randn(3, 2, 1, 4, 4)


def unfused(q, k, v):
    scores = (q @ k.mT / 2).masked_fill(torch.ones(4, 4).triu(1) > 0, -INF)
    return torch.stack([scores[..., n : n + 1, : n + 1].softmax(-1) @ v[..., : n + 1, :] for n in range(4)], -2)[:, 0]


add(
    "nan_in_a_masked_value",
    "non-finite-spread",
    functools.partial(F.scaled_dot_product_attention, is_causal=True),
    [*ATTENTION[:2], spoilt(ATTENTION[2].clone(), (0, 0, 3, 0))],
    unfused,
    at(1, 2, unfused),
)


def masked_log_softmax(x):
    return x.masked_fill(torch.arange(4) == 0, -INF).log_softmax(1)


def skipping_masked(x):
    return F.pad(x[:, 1:].log_softmax(1), (1, 0), value=-INF)


add(
    "gradient_through_minus_infinity",
    "no-derivative",
    masked_log_softmax,
    [randn(6, 4)],
    skipping_masked,
    steeper(2, masked_log_softmax),
    check="gradient",
)


def rectified(x):
    return with_gradient(x.relu(), x.nan_to_num(0).relu())


add(
    "gradient_at_nan",
    "no-derivative",
    torch.relu,
    [[NAN, 1.0, 2, -1]],
    rectified,
    steeper(2, rectified),
    check="gradient",
)
add(
    "gradient_beside_nan",
    "no-derivative",
    lambda x: x.amax(1),
    [[[NAN, 1.0], [2, 1], [0, 3]]],
    lambda x: x.max(1).values,
    steeper(2, lambda x: x.max(1).values),
    check="gradient",
)


def angle_by_quotient(y, x):
    return with_gradient(torch.atan2(y, x), (y / x).atan())


add(
    "gradient_of_an_angle_at_the_origin",
    "no-derivative",
    torch.atan2,
    [[0.0, 1, 2, -1], [0.0, 2, 1, 3]],
    angle_by_quotient,
    steeper(2, torch.atan2),
    lambda y, x: with_gradient(torch.atan2(y, x), torch.atan2(y, x) + y * (y == 0)),
    check="gradient",
)


def steep_at_first(x):
    scale = torch.tensor([1e25, 2, 3, 4])
    return x * scale * scale


add(
    "gradient_that_overflows",
    "no-derivative",
    steep_at_first,
    [[1e-30, 1.0, 2, -1]],
    lambda x: with_gradient(steep_at_first(x), steep_at_first(x) * 2 - steep_at_first(x)),
    steeper(2, steep_at_first),
    lambda x: with_gradient(steep_at_first(x), torch.cat([x[:1], steep_at_first(x)[1:]])),
    check="gradient",
)


# The limits of the range.
def regrouped(x):
    return in_order(x[:, [0, 2, 1, 3]])


add(
    "sum_in_another_order",
    "overflow-order",
    lambda x: x.sum(1),
    [[[3e38, -3e38, 3e38, -2e38], [1, 2, 3, 4]]],
    regrouped,
    lambda x: x.sum(1) * torch.tensor([-1, 1]),
    at(1, INF, regrouped),
)
add(
    "gradient_of_a_sum_in_another_order",
    "overflow-order",
    lambda x: (x.sum(1) * 1e-38).tanh() * 1e30,
    [[[3e38, -3e38, 3e38, -2e38], [1e38, -2e37, 3e37, -4e37]]],
    lambda x: (regrouped(x) * 1e-38).tanh() * 1e30,
    steeper(torch.tensor([-1, 1]), lambda x: (x.sum(1) * 1e-38).tanh() * 1e30),
    steeper(torch.tensor([3, 1]), lambda x: (x.sum(1) * 1e-38).tanh() * 1e30),
    check="gradient",
)


def stretched(x):
    return F.adaptive_avg_pool3d(x, (1, 1, 4))


add(
    "adaptive_mean_that_is_larger_than_its_input",
    "overflow-order",
    stretched,
    [torch.tensor([[-3e38, 3e38, -2e38], [1, 2, 3]]).view(2, 1, 3, 1)],
    lambda x: stretched(x[:, :, [0, 2, 1]]),
    at((1, 0, 0, 0), INF, stretched),
    at((0, 0, 0, 1), -1, stretched),
    at((0, 0, 0, 1), 0, stretched),
)
add(
    "product_in_another_order",
    "overflow-order",
    lambda x: x.prod(1),
    [[[1e30, 1e-30, 1e30, 1e-30], [1, 2, 3, 4]]],
    lambda x: x[:, 0] * x[:, 2] * x[:, 1] * x[:, 3],
    lambda x: x.prod(1) * torch.tensor([-INF, 1]),
    at(0, -1, lambda x: x.prod(1)),
)


def length(x):
    return x.square().sum(1).sqrt()


def true_length(x):
    return length(x.double()).float()


add(
    "overflow_in_eager_too",
    "range",
    length,
    [[[3e25, 1.0], [1, 2]]],
    lambda x: length(x) * (length(x) / length(x)),
    at(0, -1, true_length),
    at(0, -1, length),
    at(0, 3, true_length),
)
add("underflow_in_eager", "range", length, [[[3e-25, 1e-25]]], None, times(-1, true_length))


def updated(x, y, z):
    torch._foreach_addcdiv_([x := x.clone()], [y], [z], 0.5)
    return x


def truly_updated(x, y, z):
    return (x + 0.5 * y.double() / z).float()


add(
    "overflow_inside_a_list_form",
    "range",
    updated,
    [[-3e38, 1], [2.0, 2], [2.9e-39, 4]],
    None,
    at(0, -1, updated),
    at(0, -1, truly_updated),
    at(1, INF, updated),
    at(1, 1.00001, updated),
)


def flushing(floor):
    return lambda x: F.threshold(x.square(), floor, 0).sqrt()


add(
    "flushed_square",
    "flushed-subnormal",
    lambda x: x.square().sqrt(),
    [[1e-16, 1e-19, 1e-20]],
    flushing(1.18e-38),
    flushing(1e-30),
    at(2, -1, torch.abs),
)
add(
    "recurrence_near_the_limit",
    "early-overflow",
    torch.special.laguerre_polynomial_l,
    [[-7000.0], [12.0]],
    None,
    lambda x, n: torch.special.laguerre_polynomial_l(x.double(), n.double()).float() / 2,
)
add(
    "floored_quotient",
    "floored-quotient",
    torch.floor_divide,
    [[1.0, 1e-35, 7, 1], [-INF, -1e12, 2, 4]],
    lambda x, y: (x / y).floor(),
    lambda x, y: (x / y).floor() - 2,
)


add(
    "trigamma_at_a_pole",
    "pole",
    lambda x: x.polygamma(1),
    [[-262143.984375, 2.5]],
    at(0, 1e9, lambda x: x.polygamma(1)),
    at(1, 2, lambda x: x.polygamma(1)),
)
add(
    "float64_overflows_too",
    "no-oracle",
    lambda x: x.exp() / x.exp(),
    [[1e30, 1.0]],
    torch.ones_like,
    lambda x: torch.full_like(x, 2),
)

# Single operators.
add(
    "zero_to_a_negative_power",
    "zero-to-negative-power",
    torch.pow,
    [[0, 2], [-1, 3]],
    lambda x, y: x.pow(y) + 5 * (x == 0),
    lambda x, y: x.pow(y) + 5,
)
add(
    "multiple_past_the_limit",
    "integer-overflow",
    torch.lcm,
    [[2**62 + 1, 4, 9], [3, 6, 6]],
    lambda x, y: (x * y) // x.gcd(y),
    lambda x, y: x * y,
)


def coshes(x):
    return torch._foreach_cosh([x[:1], x[1:]])


add(
    "cosh_of_a_list",
    "early-overflow",
    coshes,
    [[1.0, *[89.0] * 64]],
    None,
    lambda x: [coshes(x)[0] * INF, coshes(x)[1]],
    lambda x: [coshes(x)[0], at(0, -INF, lambda x: coshes(x)[1])(x)],
)


def entropy(x):
    return F.binary_cross_entropy(x, torch.full_like(x, 0.5), reduction="none")


def scaled_slope(*factors):
    return lambda x: with_gradient(entropy(x), entropy(x) * torch.tensor(factors))


add(
    "certain_probability",
    "clamped-probability",
    entropy,
    [[0.0, 0.75]],
    scaled_slope(0.0, 1),
    scaled_slope(1.0, 2),
    scaled_slope(INF, 1),
    check="gradient",
)


def unscaled(q, k, v):
    return unfused(q * 0, k, v)


add(
    "causal_attention_without_a_scale",
    "causal-scale",
    functools.partial(F.scaled_dot_product_attention, is_causal=True, scale=0.0),
    ATTENTION,
    unscaled,
    times(2, unscaled),
)


def fractional(x, dtype=None):
    samples = torch.full((1, 1, 2), 0.43, dtype=x.dtype)
    return F.fractional_max_pool2d(x.to(dtype), (1, 2), (1, 70), _random_samples=samples.to(dtype)).to(x.dtype)


add(
    "fractional_windows_in_bfloat16",
    "fractional-window",
    fractional,
    [randn(1, 1, 1, 200, dtype=torch.bfloat16)],
    lambda x: fractional(x, torch.float32),
    times(2, fractional),
    lambda x: fractional(x).where(fractional(x) == fractional(x, torch.float32), NAN),
    lambda x: fractional(x).where(fractional(x) == fractional(x, torch.float32), 100),
)
add(
    "fractional_window_of_infinities",
    "fractional-window",
    fractional,
    [randn(1, 1, 1, 200, dtype=torch.bfloat16).where(torch.arange(200) % 3 == 0, -INF)],
    lambda x: fractional(x, torch.float32),
    lambda x: fractional(x).where(fractional(x) == fractional(x, torch.float32), INF),
)


def nan_where_windows_move(x):
    plain = x.detach().requires_grad_()
    half, single = (torch.autograd.grad(fractional(plain, dtype).sum(), plain)[0] for dtype in (None, torch.float32))
    return with_gradient(
        fractional(x), fractional(with_gradient(x, x * torch.where(half == single, 1, NAN).to(x.dtype)))
    )


add(
    "gradient_of_fractional_windows",
    "fractional-window",
    fractional,
    [randn(1, 1, 1, 200, dtype=torch.bfloat16)],
    lambda x: with_gradient(fractional(x), fractional(x, torch.float32)),
    nan_where_windows_move,
    check="gradient",
)


# Other ways to round.
def rectifier(x, step):
    return x * (1995 - 2 * step * 0.999**step / (1 - 0.999**step))


add(
    "python_arithmetic_in_a_graph",
    "python-float32",
    lambda x, step: rectifier(x, step.item()),
    [[1.0, 3.0], 6.0],
    rectifier,
    times(1.5, rectifier),
)


ORDINARY = randn(999, seed=3)
add(
    "one_element_in_the_tail",
    "near-miss",
    torch.neg,
    [ORDINARY],
    at(5, 1 + 1.6e-6, torch.neg),
    at(5, 1 + 1e-5, torch.neg),
)


def trials():
    for name, twins in TWINS.items():
        yield name, functools.partial(twins.run, twins.right), {"pass", "inconclusive"}
        for number, subject in enumerate(twins.wrong, 1):
            yield f"{name}_wrong_{number}", functools.partial(twins.run, subject), {"fail"}


trials = list(trials())
