"""The gradient, layout, mutation and errors checks."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opparity
from opparity._cases.given import describe
from opparity._catalog import lookup
from opparity._checks import errors, subject

pytestmark = pytest.mark.usefixtures("unconfirmed")


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_backward(function, backward):
    """`function`, with `backward(grad, *inputs)` for its gradient."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return function(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return backward(ctx, grad, *ctx.saved_tensors)

    return Custom.apply


def only_finding(result):
    assert len(result.findings) == 1, result
    return result.findings[0]


def test_random_cotangents_see_what_a_sum_does_not():
    subject = with_backward(lambda x: x.softmax(-1), lambda ctx, grad, x: torch.zeros_like(x))
    assert only_finding(opparity.check(subject, randn(3, 5), reference=lambda x: x.softmax(-1))).check == "gradient"


def test_cotangents_come_in_several_layouts():
    def backward(ctx, grad, x):
        return 2 * (grad if grad.is_contiguous() or grad.ndim < 2 else grad.mT.reshape(grad.shape))

    finding = only_finding(
        opparity.check(with_backward(lambda x: x * 2, backward), randn(3, 5), reference=lambda x: x * 2)
    )
    assert "the incoming gradient is transposed" in finding.trigger


@pytest.mark.parametrize(("dtype", "narrow"), [(torch.float32, torch.half), (torch.float64, torch.float32)])
def test_a_backward_pass_that_narrows_the_incoming_gradient(dtype, narrow, unconfirmed):
    def checked(through):
        subject = with_backward(torch.neg, lambda ctx, grad, x: -grad.to(through).to(dtype))
        return opparity.check(subject, randn(4).to(dtype), reference=torch.neg, checks=["gradient"], shrink=False)

    assert checked(dtype).ok and only_finding(checked(narrow)).severity == "imprecise"


@pytest.mark.parametrize("value", [1.0, 1e30])
def test_hardswish_may_not_give_any_number_at_minus_infinity(value, unconfirmed):
    def subject(x):
        return torch.nn.functional.hardswish(x).masked_fill(x.isinf(), value)

    x, reference = torch.tensor([-torch.inf, 1, 4, 2]), torch.nn.functional.hardswish
    assert opparity.check(subject, x, reference=reference, checks=["forward"], shrink=False).status == "fail"


def test_subsets_of_inputs_take_a_gradient():
    def backward(ctx, grad, x, y):
        return grad * y, grad * x * ctx.needs_input_grad[0]

    finding = only_finding(
        opparity.check(with_backward(torch.mul, backward), randn(4), randn(4, seed=1), reference=torch.mul)
    )
    assert "input takes no gradient" in finding.trigger


def test_finite_differences_judge_a_subject_with_no_reference():
    finding = only_finding(opparity.check(with_backward(torch.sin, lambda ctx, g, x: g * x.cos() * 1.02), randn(500)))
    assert "by finite differences" in finding.message
    assert opparity.check(with_backward(torch.sin, lambda ctx, g, x: g * x.cos()), randn(500)).ok


def test_finite_differences_find_one_bad_element_among_many():
    def backward(ctx, grad, x):
        return grad * x.cos() * (x != x.max())

    assert opparity.check(with_backward(torch.sin, backward), randn(2000) / 4, checks=["gradient"]).status == "fail"


def sin_with_gradient_times(scale):
    return with_backward(torch.sin, lambda ctx, grad, x: grad * x.cos() * scale)


@pytest.mark.parametrize(("scale", "blamed"), [(1, False), (1.5, True)])
def test_only_a_wrong_gradient_is_blamed_where_pytorchs_is_wrong(scratch_catalog, scale, blamed):
    entries = lookup.native()
    entries["sin"] = replace(entries["sin"], fn=sin_with_gradient_times(3))
    result = opparity.check_op("sin", sin_with_gradient_times(scale), dtypes=["float32"], checks=["gradient"], cases=4)
    assert result.status == ("fail" if blamed else "inconclusive"), result
    assert blamed or any("finite differences side with the subject" in note for note in result.notes)


def test_a_users_reference_need_not_be_the_derivative():
    straight_through = with_backward(torch.sin, lambda ctx, g, x: g)
    result = opparity.check_op("sin", reference=straight_through, dtypes=[torch.float32], checks=["gradient"], cases=20)
    assert result.status == "fail"


@pytest.mark.parametrize(
    ("later", "blamed"),
    [(lambda y: y + 100, False), (lambda y: y.nextafter(torch.zeros_like(y)), True)],
    ids=["wrong when rerun", "rounds otherwise when rerun"],
)
def test_a_subject_is_not_held_to_an_eager_run_that_was_right_by_luck(scratch_catalog, later, blamed):
    used = set()

    def kernel(x):
        used.add(x.numpy().tobytes())
        return 100 - x

    @torch.library.custom_op("opparity_tests::reads_stale_memory", mutates_args=())
    def reads_stale_memory(x: torch.Tensor) -> torch.Tensor:
        return later(-x) if x.dtype == torch.float32 and x.numpy().tobytes() in used else -x

    entries = lookup.native()
    entries["neg"] = replace(entries["neg"], fn=reads_stale_memory)
    result = opparity.check_op("neg", kernel, dtypes=[torch.float32], checks=["forward"], cases=20)
    counts = result.counts
    assert counts["fail" if blamed else "inconclusive"] == result.cases - counts["pass"] > 10, result
    assert any("when it is run again" in note for note in result.notes) != blamed


def stops_gradient(x):
    with torch.no_grad():
        scale = x.abs().max()
    return x / scale + x * x.detach() + x * x.sum().item()


@pytest.mark.parametrize(
    "subject",
    [
        torch.relu,
        torch.abs,
        torch.amax,
        torch.median,
        torch.floor,
        stops_gradient,
        lambda x: x + (x.round() - x).detach(),
        lambda x: F.embedding(torch.tensor([0, 1, 1]), x, padding_idx=1),
        lambda x: F.embedding(torch.tensor([0, 1, 1]), x, scale_grad_by_freq=True),
    ],
)
def test_kinks_and_stopped_gradients_are_no_findings(subject):
    result = opparity.check(subject, torch.tensor([[0.0, 1, 1], [1, -2, 0.3]]), checks=["gradient"])
    assert result.ok, result


def test_second_derivatives():
    subject = with_backward(torch.exp, lambda ctx, grad, x: grad * (x.exp().detach() + x - x.detach()))
    assert "second derivative" in only_finding(opparity.check(subject, randn(4), reference=torch.exp)).message


def test_a_backward_that_is_marked_once_differentiable_is_not_blamed():
    backward = torch.autograd.function.once_differentiable(lambda ctx, grad, x: grad * x.exp())
    result = opparity.check(with_backward(torch.exp, backward), randn(4), reference=torch.exp)
    assert result.ok, result


def test_a_backward_that_destroys_what_it_saved():
    subject = with_backward(torch.square, lambda ctx, grad, x: x.data.mul_(2) * grad)
    result = opparity.check(lambda x: subject(x.clone()), randn(4), reference=torch.square, checks=["gradient"])
    assert any("backward runs twice" in finding.trigger for finding in result.findings)


def test_checkpointing_exposes_a_forward_that_cannot_be_replayed():
    source = torch.Generator().manual_seed(0)

    def subject(x):
        sign = torch.randint(2, x.shape, generator=source) * 2.0 - 1
        undo = with_backward(lambda y: y * sign, lambda ctx, grad, y: grad * sign)
        return undo(x * sign)

    result = opparity.check(subject, randn(40), reference=torch.clone, checks=["gradient"])
    assert [finding.cases for finding in result.findings] == [1]
    assert "checkpoint(" in result.findings[0].repro.read_text()


@pytest.mark.slow
def test_a_forward_only_kernel_is_noted_unless_a_gradient_is_wanted():
    def kernel(x):
        return x.detach().exp()

    result = opparity.check(kernel, randn(4), reference=torch.exp)
    assert result.ok
    assert any("forward-only" in note for note in result.notes)
    assert "missing" in only_finding(opparity.check(kernel, randn(4).requires_grad_(), reference=torch.exp)).message
    assert opparity.check_op("exp", kernel, cases=100).ok
    assert not opparity.check_op("exp", kernel, checks=["gradient"], cases=20).ok


def test_layouts():
    def ignores_strides(x):
        return x.as_strided(x.shape, torch.empty(x.shape).stride()) * 2

    assert opparity.check(ignores_strides, randn(3, 4), reference=lambda x: x * 2, checks=["forward"]).ok
    finding = only_finding(opparity.check(ignores_strides, randn(3, 4), reference=lambda x: x * 2, checks=["layout"]))
    assert finding.check == "layout"
    assert "x is transposed" in finding.trigger


def test_given_strides_offsets_and_aliasing_reach_the_subject():
    base, seen = randn(6, 6), []

    def subject(a, b, c):
        seen.append((a.stride(), b.storage_offset(), a.untyped_storage() is b.untyped_storage(), a is c))
        return a + b

    view = base[:5].t()
    opparity.check(subject, view, base[1:].t(), view, reference=lambda a, b, c: a + b, checks=["forward"])
    assert set(seen) == {((1, 6), 6, True, True)}


def test_an_input_that_is_overwritten():
    finding = only_finding(
        opparity.check(lambda x: x.exp_().clone(), randn(4), reference=torch.exp, checks=["mutation"])
    )
    assert (finding.check, finding.message) == (
        "mutation",
        "x is changed by the call, but the reference leaves it alone",
    )


def test_a_write_that_is_lost():
    result = opparity.check(lambda x: x + 1, randn(4), reference=lambda x: x.add_(1))
    assert "x after the call" in only_finding(result).message


def test_a_write_outside_the_tensor():
    def overruns(x):
        end = x.storage_offset() + x.numel()
        if x.is_contiguous() and x.untyped_storage().nbytes() > end * x.element_size():
            x.data.as_strided((1,), (1,), end).zero_()
        return x.neg()

    findings = opparity.check_op("neg", overruns, cases=400).findings
    assert {finding.message.partition(",")[0] for finding in findings} == {"memory outside x is written"}


def test_an_output_that_is_its_input():
    def shortcut(x):
        return x if x.dtype == torch.uint8 else x.abs()

    assert (
        "shares memory with x" in only_finding(opparity.check_op("abs", shortcut, dtypes=["uint8"], cases=20)).message
    )


def test_buffers_are_compared():
    result = opparity.check(nn.BatchNorm1d(3, momentum=0.2), randn(8, 3), reference=nn.BatchNorm1d(3))
    assert "self.running_mean after the call" in only_finding(result).message


def test_what_the_reference_rejects_the_subject_rejects():
    def wraps_the_axis(x, dim):
        return torch.softmax(x, dim % max(x.ndim, 1))

    result = opparity.check_op("softmax", wraps_the_axis, dtypes=["float32"], checks=["errors"], cases=60)
    assert {finding.check for finding in result.findings} == {"errors"}
    assert opparity.check_op("softmax", lambda x, dim: x.softmax(dim), checks=["errors"], cases=60).ok


@pytest.mark.parametrize(("index", "dim", "risky"), [(7, 0, True), (0, 5, False)], ids=["bad index", "bad dim"])
def test_only_a_rejection_of_values_may_break_a_gpu(index, dim, risky):
    case, _ = describe("index_select", (torch.ones(3), dim, torch.tensor([index])), {}, {}, 0)
    index_select = subject.for_op(lookup.find("index_select"))
    assert errors.may_break_device(index_select, case, "cuda") is risky
    assert not errors.may_break_device(index_select, case, "cpu")


@pytest.mark.parametrize(
    "message",
    [
        "HalfTensor is not supported",
        "getCudnnDataTypeFromScalarType() not supported for Long",
        "cudnn RNN backward can only be called in training mode",
    ],
)
def test_a_gpus_refusals_are_not_findings(message):
    assert errors.declined(RuntimeError(message))
    assert not errors.declined(RuntimeError("tensor does not have a device"))
