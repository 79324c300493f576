"""Large values are judged through windows, within limits on memory and time. Every element is still compared."""

import io
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from rich.console import Console

import opparity
from opparity._checks import subject as subjects
from opparity._core import progress
from opparity._core.settings import Settings
from opparity._judge.screening import Screen
from opparity._pipeline.pipeline import Pipeline
from opparity._pipeline.sources import Source
from opparity._pipeline.suites import Live
from opparity._reference import live
from opparity._report.terminal import Terminal

pytestmark = pytest.mark.usefixtures("unconfirmed")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def in_double(function, change=lambda result: None):
    """Right, and rounded otherwise than eager, until `change` writes to it."""

    def subject(*inputs):
        result = function(*(each.double() for each in inputs)).contiguous()
        change(result)
        return result.to(inputs[0].dtype)

    return subject


def forward(subject, reference, *inputs, **settings):
    return opparity.check(subject, *inputs, reference=reference, checks=["forward"], **{"shrink": False} | settings)


def chain(x, y):
    return F.silu(x) * y + x.tanh()


APART = {
    "product": (torch.mm, (800, 32), (32, 800)),
    "pointwise": (chain, (600, 1001), (1001,)),
    "rows": (lambda x, w: F.layer_norm(x, (64,), w).relu(), (3, 3000, 64), (64,)),
    "attention": (F.scaled_dot_product_attention, (1, 4, 2100, 64), (1, 4, 16, 64), (1, 4, 16, 64)),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), (40, 2, 32, 32), (14, 2, 3, 3)),
}


@pytest.fixture
def oracle_sizes(monkeypatch):
    sizes, original = [], live.oracle_for

    def counting(*arguments):
        oracle = original(*arguments)
        sizes.append(max(values.numel() for slot, values in oracle.values.items() if slot.kind != "input"))
        return oracle

    monkeypatch.setattr(live, "oracle_for", counting)
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize("name", APART)
def test_one_wrong_element_is_found_without_an_oracle_of_the_whole(name, oracle_sizes):
    reference, *shapes = APART[name]
    inputs = [randn(*shape) for shape in shapes]
    right = forward(in_double(reference), reference, *inputs)
    assert right.status == "pass" and right.resolution["float32"] < 1e-4
    whole = reference(*inputs)
    position = int(whole.flatten()[123_456:].gt(0.1).nonzero()[0]) + 123_456
    index = [int(each) for each in torch.unravel_index(torch.tensor(position), whole.shape)]
    for spoil in (lambda r: r.view(-1)[position].mul_(1.001), lambda r: r.view(-1)[position].fill_(torch.nan)):
        (finding,) = forward(in_double(reference, spoil), reference, *inputs).findings
        assert finding.message.startswith(f"result{index}: got")
    assert max(oracle_sizes) < whole.numel() / 3


def test_short_rows_are_screened_together_and_a_wrong_channel_still_stands_out():
    eager = randn(64, 32, 3, 3)
    eager[5, 7, 0] = 1e-6
    got = eager + 1e-7
    assert Screen(got, eager, pointwise=False).largest < 1e-6
    got[:, 11] += 1e-3
    assert Screen(got, eager, pointwise=False).furthest(1, 1).tolist() == [11]


@pytest.mark.slow
def test_a_fault_among_many_elements_that_cancel_is_found():
    def by_erf(x):
        return x * 0.5 * (1 + (x * 0.5**0.5).erf())

    def spoilt(x):
        result = by_erf(x)
        result[position] += 3e-5
        return result

    x = randn(600_000) - 3
    position = int((x < -4).nonzero()[40_000])
    assert forward(by_erf, F.gelu, x).status == "pass"
    (finding,) = forward(spoilt, F.gelu, x).findings
    assert finding.message.startswith(f"result[{position}]: got")


def test_a_wrong_tail_of_a_pointwise_function_is_found_however_small_it_is():
    x = randn(600_000).index_fill(0, torch.tensor([77]), -30)
    assert forward(lambda x: x.sigmoid().where(x > -20, 0), torch.sigmoid, x).status == "fail"


@pytest.mark.parametrize(
    "change",
    [lambda r: r.mul_(1.006), lambda r: r[345].mul_(1.02), lambda r: r[:, 678].mul_(1.02)],
    ids=["everywhere", "one row", "one column"],
)
def test_a_small_bias_is_still_seen(change):
    inputs = randn(800, 32, dtype=torch.bfloat16), randn(32, 800, dtype=torch.bfloat16)
    assert forward(in_double(torch.mm), torch.mm, *inputs).status == "pass"
    assert forward(in_double(torch.mm, change), torch.mm, *inputs).status == "fail"


@pytest.mark.slow
@pytest.mark.parametrize(
    "reference",
    [lambda x: x + x.flatten().cumsum(0).view_as(x).sin() * 1e-5, lambda x: x - x.roll(1, 0).roll(1, 1)],
    ids=["slightly", "wholly"],
)
def test_elements_that_depend_on_each_other_are_judged_together(reference):
    x = randn(730, 730)
    assert forward(in_double(reference), reference, x).status == "pass"
    assert forward(in_double(reference, lambda r: r[5, 7].add_(0.01)), reference, x).status == "fail"


def test_a_large_gradient_is_judged_through_windows(oracle_sizes):
    def steeper(factor):
        def subject(x, w):
            x = x * 1
            if x.requires_grad:
                x.register_hook(lambda gradient: gradient.index_put((torch.tensor([700]),), gradient[700] * factor))
            return (x.double() @ w.double()).float()

        return subject

    inputs = randn(3000, 800).requires_grad_(), randn(800, 8)
    results = [
        opparity.check(steeper(f), *inputs, reference=torch.mm, checks=["gradient"], shrink=False) for f in (1, 1.01)
    ]
    assert [result.status for result in results] == ["pass", "fail"]
    assert results[1].findings[0].message.startswith("the gradient of x at [700, ")
    assert max(oracle_sizes) < 3000 * 800 / 3


def test_a_large_call_is_shrunk_in_size_first_and_run_once():
    sizes = []

    def subject(x):
        sizes.append(x.numel())
        return x.exp() * 1.01

    (finding,) = forward(subject, torch.exp, randn(1500, 1500), shrink=True).findings
    assert sizes.count(1500**2) == 1 and "float32[1, 1]" in finding.call


def test_a_fault_that_needs_the_whole_size_says_so():
    subject = in_double(torch.exp, lambda result: result[1_500_000:].zero_())
    (finding,) = forward(subject, torch.exp, randn(1_500_001), shrink=True).findings
    assert finding.trigger.startswith("not found: the call is large")


@pytest.mark.slow
def test_the_repro_of_a_bias_reads_the_same_sample():
    inputs = randn(800, 32, dtype=torch.bfloat16), randn(32, 800, dtype=torch.bfloat16)
    (finding,) = forward(lambda a, b: (a.float() @ b.float() * 1.007).to(a.dtype), torch.mm, *inputs).findings
    done = subprocess.run([sys.executable, finding.repro], capture_output=True, text=True)
    assert finding.message.startswith("a sample of result") and "relative_bias is 0.007" in done.stderr.replace(
        "0.0069", "0.007"
    )


@pytest.mark.parametrize("side", ["subject", "reference"])
def test_running_out_of_memory_is_named_and_is_no_finding(side):
    def greedy(x):
        return x + torch.empty(2**60, dtype=torch.uint8)[0]

    sides = {"subject": torch.neg, "reference": torch.negative} | {side: greedy}
    result = forward(sides["subject"], sides["reference"], randn(3))
    assert result.status == "inconclusive" and f"the {side} ran out of memory" in str(result)


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory allocating 68719476736 bytes.", "inconclusive"),
        ("Failed to allocate memory for requested buffer of size 68719476736", "inconclusive"),
        ("[Errno 12] Cannot allocate memory", "inconclusive"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "inconclusive"),
        ("Invalid buffer size: 19.38 GiB", "inconclusive"),
        ("Invalid buffer size: -4", "fail"),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED", "fail"),
        ("an illegal memory access was encountered", "fail"),
        ("The tensor has a non-zero number of elements, but its data is not allocated yet.", "fail"),
    ],
)
def test_a_runtimes_own_words_for_no_memory_are_no_finding_and_its_other_errors_are(message, status, unconfirmed):
    def raising(x):
        raise RuntimeError(message)

    assert forward(raising, torch.neg, randn(3)).status == status


def test_inputs_beyond_the_free_memory_are_refused_before_they_are_copied():
    with pytest.raises(
        opparity.UsageError, match=r"hold 4,096 GiB. A check needs at least 6 times that, and [\d.,]+ GiB"
    ):
        opparity.check(torch.neg, torch.zeros(1).expand(2**40))


def test_a_time_limit_returns_what_is_known():
    def slow(x):
        time.sleep(0.02)
        return -x

    result = opparity.check_op(torch.neg, slow, checks=["forward"], cases=10**6, time_limit=1)
    assert result.status == "pass" and 0 < result.cases < 1000


def test_a_time_limit_is_no_budget_to_spend():
    assert opparity.check_op(torch.neg, checks=["errors"], dtypes=["int8"], time_limit="1h").cases <= 1600


def test_a_call_that_the_limit_left_unjudged_does_not_pass():
    result = opparity.check(lambda x: time.sleep(0.05) or -x, randn(3), reference=torch.neg, time_limit=0.01)
    assert result.status == "inconclusive" and "time limit" in str(result)


@pytest.mark.parametrize("value", [0, -1, True, float("nan"), "soon"])
def test_a_time_limit_must_be_a_duration(value):
    with pytest.raises(opparity.UsageError, match="time_limit"):
        opparity.check(torch.neg, randn(3), time_limit=value)


@pytest.mark.parametrize(("quiet", "shown"), [(0, True), (600, False)])
def test_a_function_shows_progress_on_a_terminal_after_a_while(quiet, shown, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(progress, "Console", lambda stderr: Console(file=screen, force_terminal=True))
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    assert opparity.check_op(torch.neg, checks=["forward"], cases=200)
    assert ("/200" in screen.getvalue()) == shown


def test_an_interrupt_shows_the_failures_that_are_not_findings_yet():
    def subject(x):
        if x.numel() < 5:
            raise KeyboardInterrupt
        return x + 1

    screen, source = io.StringIO(), Source(live=subjects.for_inputs(subject, [torch.zeros(5)], {}, torch.clone, 0))
    with pytest.raises(KeyboardInterrupt):
        Pipeline(Settings(checks=frozenset({opparity.Check.FORWARD})), emit=Terminal(screen)).run([Live(source)])
    assert "subject: 1 failing case so far, such as result[0]: got 1, expected 0" in screen.getvalue()


def test_a_large_forward_only_kernel_is_noted_and_a_large_wrong_gradient_fails():
    x = randn(2**21 + 1)
    result = opparity.check(lambda x: x.detach().exp(), x, reference=torch.exp)
    assert result.ok and any("forward-only" in note for note in result.notes)
    result = opparity.check(lambda x: x.exp() + (x - x.detach()), x, reference=torch.exp, shrink=False)
    assert [finding.check for finding in result.findings] == ["gradient"]


@pytest.mark.slow
def test_a_heavy_module_that_writes_to_its_weights_is_still_caught():
    class Decaying(torch.nn.Linear):
        def forward(self, x):
            result = super().forward(x)
            self.weight.data[-1, -1] += 1
            return result

    right, wrong = torch.nn.Linear(4096, 2049), Decaying(4096, 2049)
    wrong.load_state_dict(right.state_dict())
    before, checks = right.weight.clone(), ["forward", "mutation", "repeat"]
    assert opparity.check(right, randn(1, 4096), target="export", checks=checks).ok
    result = opparity.check(wrong, randn(1, 4096), reference=right, checks=checks, shrink=False)
    assert [finding.check for finding in result.findings] == ["mutation"]
    assert torch.equal(right.weight, before)


@pytest.mark.slow
@pytest.mark.parametrize("forgets", [False, True])
def test_a_costly_call_is_repeated_twice_and_uninitialised_memory_is_still_found(forgets):
    calls = []

    def double(x):
        calls.append(len(x))
        # Without the fill, whatever the memory holds is lost in the product.
        unwritten = torch.empty(1) if forgets and torch.are_deterministic_algorithms_enabled() else torch.zeros(1)
        return x * 2 + unwritten * 0

    result = opparity.check(double, randn(2**21 + 1), reference=lambda x: x * 2, shrink=False)
    if forgets:
        assert "uninitialised memory" in result.findings[0].message
    else:
        # The given call, two repeats, a layout, a gradient, and the gradient on filled memory.
        assert (result.status, len(calls)) == ("pass", 6)


def test_an_oracle_device_that_does_not_exist_is_refused():
    with pytest.raises(opparity.UsageError, match="'warp' cannot be used"):
        opparity.check(torch.exp, randn(3), oracle_device="warp")


def test_a_large_result_that_a_replay_keeps_may_be_written_to_later():
    def chain(x, last=3):
        first = x.exp()
        kept = first * 2
        first.t().mul_(last)
        return (kept + first).sum(0)

    x = torch.randn(300, 300, generator=torch.manual_seed(0))
    assert opparity.check(lambda x: 5 * x.exp().sum(0), x, reference=chain, checks=["forward"]).status == "pass"
    wrong = opparity.check(lambda x: chain(x, 3.001), x, reference=chain, checks=["forward"], shrink=False)
    assert wrong.status == "fail"
