"""The shrinker's contract, on planted faults: a small case that tells the same story, and a trigger that names it."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import opparity
from opparity._cases.case import Case, Tensor
from opparity._checks.outcome import OUT_OF_RANGE, Failure, Mismatch
from opparity._core.vocabulary import Check, Severity
from opparity._explain.ablate import _axis_texts
from opparity._explain.shrink import keeps_symptom

pytestmark = pytest.mark.usefixtures("unconfirmed")


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def finding_of(subject, reference, *inputs, **settings):
    result = opparity.check(subject, *inputs, reference=reference, **{"checks": ["forward"]} | settings)
    (finding,) = result.findings
    return finding


def numbers_in(finding):
    return [float(text) for text in re.search(r"got (\S+), expected ([^,; ]+)", finding.message).groups()]


def is_plain(finding):
    return all(math.isfinite(number) and number for number in numbers_in(finding))


def unbiased_norm(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subject", "reference", "shape"),
    [
        (lambda x: x.var(-1, correction=0), lambda x: x.var(-1), "[1, 2]"),
        (lambda x: x.std(0), lambda x: x.std(0, correction=0), "[2, 1]"),
        (unbiased_norm, lambda x: F.layer_norm(x, x.shape[-1:]), "[1, 2]"),
        (lambda x: x[:, :-1].sum(-1), lambda x: x.sum(-1), "[1, 2]"),
        (lambda x: x[:, 1:].amax(-1), lambda x: x.amax(-1), "[1, 2]"),
        (lambda x: x.sum(-1) / (x.size(-1) - 1), lambda x: x.mean(-1), "[1, 2]"),
        (lambda x: x * 3, lambda x: x * 2, "[1, 1]"),
    ],
    ids=["var", "std", "norm", "zero", "raise", "infinity", "scale"],
)
def test_a_wrong_number_is_not_traded_for_what_a_degenerate_call_gives(subject, reference, shape):
    finding = finding_of(subject, reference, randn(24, 16))
    assert is_plain(finding), finding
    assert (finding.severity, finding.call) == (
        "wrong",
        f"<lambda>(x) with x: float32{shape}".replace("<lambda>", finding.op),
    )


@pytest.mark.slow
def test_a_search_shows_a_wrong_number_although_its_smallest_failure_is_a_nan():
    def var(x, dim=None, keepdim=False):
        return x.var(dim, keepdim=keepdim, correction=0)

    result = opparity.check_op("var", var, dtypes=["float32"], checks=["forward"], cases=600)
    assert is_plain(result.findings[0]), result


def test_an_exception_is_not_traded_for_another_of_its_type():
    def subject(x):
        if x.size(-1) > 32 or x.size(-1) < 4:
            raise ValueError("too wide" if x.size(-1) > 32 else "unaligned")
        return x + 1

    finding = finding_of(subject, lambda x: x + 1, randn(3, 100))
    assert "too wide" in finding.message
    assert finding.trigger == "only when: x.shape[1] is 33 or more"


def first_rows(activations, weight):
    return F.pad(activations @ weight[:, :32], (0, max(weight.size(1) - 32, 0)), value=7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subject", "trigger"),
    [
        (first_rows, "weight.shape[1] is 33 or more"),
        (lambda a, b: a[:, :16] @ b[:16], "a.shape[1] and b.shape[0] are 17 or more"),
        (lambda a, b: a[:1].expand_as(a) @ b, "a.shape[0] is 2 or more"),
    ],
)
def test_a_trigger_names_the_axis_that_decides(subject, trigger):
    assert finding_of(subject, torch.mm, randn(48, 48), randn(48, 48, seed=1)).trigger == f"only when: {trigger}"


def test_a_trigger_counts_elements_where_no_axis_decides():
    finding = finding_of(lambda x: x + 1 + (x.numel() > 32), lambda x: x + 1, randn(4, 48))
    assert re.fullmatch(r"only when: x has 3[3-6] or more elements", finding.trigger)


@pytest.mark.slow
def test_a_trigger_names_the_last_axis_of_an_operator_that_takes_any_rank():
    def softmax(logits, dim):
        return logits.softmax(dim) * (2 if logits.ndim and logits.size(-1) > 32 else 1)

    (finding,) = opparity.check_op(torch.softmax, softmax, dtypes=["float32"], checks=["forward"], cases=600).findings
    assert finding.trigger == "only when: logits.shape[-1] is 33 or more"


def test_a_trigger_names_an_axis_of_length_one():
    finding = finding_of(lambda x: x + 1 + (x.size(0) == 1), lambda x: x + 1, randn(1, 8))
    assert finding.trigger == "only when: x.shape[0] is 1"


def test_an_ignored_mask_is_wrong_and_shrinks_to_two_keys():
    attention, mask = F.scaled_dot_product_attention, torch.full((8, 8), -math.inf).triu(1)
    inputs = [randn(1, 2, 8, 4, seed=seed) for seed in range(3)]
    finding = finding_of(lambda q, k, v, mask: attention(q, k, v), attention, *inputs, mask)
    assert finding.severity == "wrong" and finding.call.endswith("mask: float32[1, 2]")


@pytest.mark.slow
def test_a_trigger_says_always_only_if_nothing_passed():
    def tanh(x):
        return x.tanh() + (x.dtype != torch.float64 or x.numel() < 100)

    assert finding_of(lambda x: x + 2, lambda x: x + 1, randn(8)).trigger.startswith("always")
    (finding,) = opparity.check_op("tanh", tanh, dtypes=["float32", "float64"], checks=["forward"], cases=400).findings
    assert re.fullmatch(r"no condition was found: .*, although \d+ other cases passed", finding.trigger)


def failure(got, expected, severity=Severity.WRONG, manner="", shape=(2,)):
    case = Case("op", (Tensor(shape, torch.float32),))
    facts = {"values": (got, expected), "expected": ("float32", expected), "manner": manner}
    return Failure(Mismatch(Check.FORWARD, "output value", "", **facts), severity, case, case)


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        (failure("1", "2"), failure("3", "4"), True),
        (failure("0", "2"), failure("3", "4"), True),
        (failure("1", "2"), failure("0", "4"), False),
        (failure("nan", "2"), failure("1", "2"), False),
        (failure("1", "2"), failure("1", "2", shape=(0,)), False),
        (failure("1", "2"), failure("1", "2", Severity.EDGE), False),
        (failure("1", "2", Severity.EDGE), failure("1", "2"), True),
        (failure("1", "2"), failure("1", "2", manner=OUT_OF_RANGE), False),
        (failure("1", "2", manner=OUT_OF_RANGE), failure("1", "2"), True),
    ],
)
def test_what_a_candidate_may_change(old, new, kept):
    assert keeps_symptom(old, new) is kept


def test_a_gross_error_on_huge_values_is_not_put_down_to_overflow():
    finding = finding_of(lambda x: x.var(-1) * 2, lambda x: x.var(-1), randn(4, 8) * 1e18)
    assert is_plain(finding) and "range" not in finding.message


@pytest.mark.parametrize(
    ("subject", "remarked"),
    [
        (lambda x: x.sin().float().double(), True),
        (lambda x: x.sin() * (1 + 5e-6), False),
        (lambda x: x.sin() * (1 + 1e-12), False),
    ],
)
def test_only_an_error_of_the_size_of_its_rounding_is_put_down_to_float32(subject, remarked):
    assert ("float32" in finding_of(subject, torch.sin, randn(8).double()).message) is remarked


def test_keys_and_values_of_attention_are_never_cut_to_different_lengths(unconfirmed):
    lengths = []

    def subject(q, k, v):
        lengths.append((k.size(2), v.size(2)))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v) * (1 + (k.size(2) > 4))

    reference = torch.nn.functional.scaled_dot_product_attention
    result = opparity.check(subject, *torch.randn(3, 1, 2, 16, 8), reference=reference, checks=["forward"])
    assert result.status == "fail" and (5, 5) in lengths
    assert all(keys == values for keys, values in lengths)


def test_a_trigger_names_only_the_first_few_of_many_axes():
    def case(length):
        return Case("cat", ([Tensor((length, length), torch.float32)] * 5,))

    assert _axis_texts(case(2), [case(1)]) == ["x.shape[0], x.shape[1], y.shape[0] and 7 more are 2 or more"]
