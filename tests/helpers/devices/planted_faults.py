"""Plants one fault at a time on the toy device and prints, as JSON, what opparity makes of each.

Every scenario is run twice: with its fault, where it must fail, and without, where it must pass.
"""

import json
import math
import sys
from typing import NamedTuple
from unittest import mock

import torch
import toy_device
from torch import nn

import opparity
from opparity._explain import causes
from opparity._pipeline import findings

aten = torch.ops.aten
SCENARIOS = {}


class Scenario(NamedTuple):
    kernels: list[str]
    fault: object
    run: object


def fault(kernels, run):
    return lambda body: SCENARIOS.setdefault(body.__name__, Scenario(kernels.split(), body, run))


def generated(op, cases=120, **settings):
    return lambda: opparity.check_op(op, device="toy", cases=cases, **settings)


def given(subject, *inputs, **settings):
    return lambda: opparity.check(subject, *inputs, device="toy", **settings)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def packed(tensor):
    """What a kernel reads when it ignores strides."""
    if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + tensor.numel()) * tensor.element_size():
        return tensor
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape).stride())


def at_start(tensor):
    """What a kernel reads when it ignores the storage offset."""
    return tensor.as_strided(tensor.shape, tensor.stride(), 0)


F32 = {"dtypes": ["float32"]}

# Tensor methods


@fault("exp", generated("exp", dtypes=["float16"]))
def half_result_is_off(op, x, **out):
    return op(x * 1.1, **out)


@fault("maximum", generated("maximum", **F32))
def argument_is_overwritten(op, x, y, **out):
    result = op(x, y, **out)
    if y.is_contiguous() and y is not out.get("out") and y.untyped_storage() is not x.untyped_storage():
        y.zero_()
    return result


@fault("sin_", generated("sin", **F32))
def receiver_is_not_updated(op, x):
    return x


# Modules and criteria


@fault("native_batch_norm", generated("nn.BatchNorm2d", **F32))
def running_variance_is_stale(op, x, weight, bias, mean, variance, *rest, **out):
    return op(x, weight, bias, mean, variance if variance is None else variance.clone(), *rest, **out)


@fault("native_batch_norm", given(nn.BatchNorm1d(3).eval(), randn(8, 3)))
def eval_uses_batch_statistics(op, x, weight, bias, mean, variance, training, *rest):
    return op(x, weight, bias, None, None, True, *rest)


@fault("convolution_backward", generated("nn.Conv2d", 200, checks=["gradient"], **F32))
def frozen_weight_loses_the_bias_gradient(op, *args):
    x, weight, bias = op(*args)
    return x, weight, bias * 0 if args[-1][2] and not args[-1][1] else bias


@fault("add_", given(nn.Linear(3, 2), randn(4, 3)))
def gradients_do_not_accumulate(op, x, y, **kwargs):
    return x.copy_(y)


@fault("mse_loss_backward", generated("nn.MSELoss", 200, checks=["gradient"], **F32))
def criterion_misreads_a_strided_gradient(op, grad, *rest, **out):
    return op(packed(grad), *rest, **out)


@fault("_weight_norm_interface_backward", given(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), randn(4, 3)))
def weight_norm_gradient_is_doubled(op, *args):
    v, g = op(*args)
    return v, g * 2


@fault(
    "tanh_backward",
    given(lambda x: torch.autograd.grad(x.tanh().sum(), x, create_graph=True), randn(4).requires_grad_()),
)
def second_derivative_is_off(op, grad, output, **out):
    return op(grad if (grad == 1).all() else -grad, output, **out)


@fault("bernoulli_", generated("F.dropout", **F32))
def generator_state_is_ignored(op, x, p=0.5, **kwargs):
    return op(x, p, generator=torch.Generator().manual_seed(next(_SEEDS)))


_SEEDS = iter(range(10**9))

# Views


@fault("fill_", generated("Tensor.fill_", **F32))
def fill_ignores_the_offset(op, x, value):
    op(at_start(x), value)
    return x


@fault("cat", generated("stack", **F32))
def stack_ignores_the_offset(op, tensors, *rest, **out):
    return op([at_start(tensor) for tensor in tensors], *rest, **out)


@fault("copy_", generated("Tensor.copy_", 600, checks=["layout"]))
def casting_copy_ignores_the_offset(op, target, source):
    return op(target, at_start(source) if source.dtype != target.dtype else source)


@fault("native_batch_norm", generated("F.batch_norm", **F32))
def batch_norm_ignores_the_offset(op, x, *rest, **out):
    return op(at_start(x), *rest, **out)


@fault("copy_", given(lambda x: x[1:].reshape(2, 6).t()[1:].expand(2, 5, 2).contiguous(), randn(4, 4)))
def view_chain_loses_its_offset(op, target, source):
    return op(target, at_start(source) if 0 in source.stride() else source)


@fault("masked_fill_", generated("masked_fill", **F32))
def mask_is_read_as_contiguous(op, x, mask, value):
    return op(x, packed(mask), value)


@fault("addcdiv", generated("addcdiv", 300, checks=["layout"], **F32))
def strided_out_is_not_written(op, *args, out=None, **kwargs):
    if out is None or out.is_contiguous():
        return op(*args, **kwargs) if out is None else op(*args, out=out, **kwargs)
    return out


@fault("mse_loss", generated("F.mse_loss", **F32))
def loss_misreads_strided_outputs(op, x, *rest, **out):
    return op(packed(x), *rest, **out)


@fault("equal", given(torch.equal, torch.ones(1, dtype=torch.int8).expand(4), torch.ones(4, dtype=torch.int8)))
def expanded_int8_is_unequal(op, x, y):
    return x.stride() == y.stride() and op(x, y)


# Values and sizes


@fault("triu", generated("triu", 200, checks=["forward"], **F32))
def triu_multiplies_by_a_mask(op, x, *rest, **out):
    return op(x, *rest, **out).add_(x * 0)


@fault("avg_pool2d", generated("F.avg_pool2d", 200, **F32))
def ceil_mode_divides_by_the_whole_window(
    op, x, kernel, stride=(), pad=0, ceil=False, include=True, divisor=None, **out
):
    return op(
        x, kernel, stride, pad, ceil, include, divisor or (kernel[0] * kernel[-1] if ceil and include else None), **out
    )


@fault("exp", generated("exp", rtol=0, atol=0, **F32))
def exp_is_one_bit_off(op, x, **out):
    result = op(x, **out)
    return result.copy_(result.nextafter(result * 2))


@fault("sum", generated("sum", **F32))
def sum_of_nothing_is_nan(op, x, *rest, **kwargs):
    result = op(x, *rest, **kwargs)
    return result.fill_(math.nan) if x.numel() == 0 and result.is_floating_point() else result


@fault("fill_", generated("Tensor.fill_", dtypes=["complex64"]))
def fill_drops_the_imaginary_part(op, x, value):
    return op(x, value.real if isinstance(value, complex) else value)


@fault("linalg_vector_norm", generated("linalg.vector_norm", 300, checks=["forward"], **F32))
def fractional_order_is_truncated(op, x, order=2, *rest, **kwargs):
    return op(x, 3 if order == 3.5 else order, *rest, **kwargs)


@fault("linalg_vector_norm", generated("linalg.vector_norm", 300, checks=["forward"], **F32))
def order_zero_is_order_one(op, x, order=2, *rest, **kwargs):
    return op(x, order or 1, *rest, **kwargs)


@fault("div", generated("div", dtypes=["int64"]))
def floor_division_truncates(op, *args, **kwargs):
    return op(*args, **kwargs | ({"rounding_mode": "trunc"} if kwargs.get("rounding_mode") else {}))


@fault("cumsum", generated("cumsum", dtypes=["bool"]))
def cumsum_wraps_at_16_bits(op, *args, **kwargs):
    result = op(*args, **kwargs)
    return result.copy_(result.short()) if result.dtype == torch.int64 else result


@fault("sum", generated("sum", dtypes=["int64"]))
def sum_goes_through_double(op, *args, **kwargs):
    result = op(*args, **kwargs)
    return result.copy_(result.double()) if result.dtype == torch.int64 else result


@fault("nll_loss_forward", generated("F.nll_loss", 200, checks=["forward"], **F32))
def ignore_index_must_be_a_class(op, x, target, weight, reduction, ignore, **out):
    return op(x, target.clamp(0, x.size(-1) - 1), weight, reduction, ignore, **out)


@fault("argmax", generated("argmax", **F32))
def argmax_takes_the_last_tie(op, x, dim=None, keepdim=False, **out):
    if dim is None or x.ndim == 0:
        return op(x, dim, keepdim, **out)
    return op(x.flip(dim), dim, keepdim, **out).neg_().add_(x.size(dim) - 1)


@fault("repeat_interleave", generated("repeat_interleave", **F32))
def repeats_come_out_reversed(op, *args, **kwargs):
    return op(*args, **kwargs).flip(0)


@fault("_fft_c2r", given(lambda x: torch.fft.irfft(torch.fft.rfft(x)), randn(16), checks=["forward"]))
def round_trip_is_not_normalised(op, x, dims, normalization, size):
    return op(x, dims, 0, size)


@fault("arange", generated("fft.fftfreq", 40, **F32))
def negative_frequencies_are_shifted(op, start, end, *rest, **kwargs):
    return op(start + (start < 0), end + (start < 0), *rest, **kwargs)


@fault("convolution", generated("F.conv1d", None, checks=["forward"], **F32))
def channels_wrap_at_16_bits(op, x, weight, *rest):
    return op(x, weight, *rest).mul_(max(x.size(1), weight.size(0)) <= 2**16)


def past_the_limit():
    """The limit is lowered from 2^31, which would take 10 GB."""
    with mock.patch("opparity._cases.case.HUGE", 2**23):
        return opparity.check_op("neg", device="toy", cases=4, checks=["forward"], huge=True)


@fault("neg", past_the_limit)
def indices_overflow(op, x, **out):
    result = op(x, **out)
    result.view(-1)[2**23 :] = 0
    return result


# Errors

ERRORS = {"checks": ["errors"], **F32}


@fault("", generated("add", **ERRORS))
def operands_on_two_devices_are_accepted():
    toy_device.LENIENT.add("add")


@fault("convolution", generated("F.conv2d", **ERRORS))
def integer_weights_are_accepted(op, x, weight, *rest):
    return op(x, weight.to(x.dtype), *rest)


@fault("glu", generated("F.glu", **ERRORS))
def odd_glu_axis_is_accepted(op, x, dim=-1, **out):
    return op(x.narrow(dim, 0, x.size(dim) // 2 * 2), dim, **out)


@fault("glu", generated("F.glu", **ERRORS))
def glu_axis_wraps_around(op, x, dim=-1, **out):
    return op(x, dim % x.ndim, **out)


@fault("softshrink", generated("F.softshrink", **ERRORS))
def negative_threshold_is_accepted(op, x, threshold=0.5, **out):
    return op(x, abs(threshold), **out)


# Memory

_LEAKED = []


@fault("cos", generated("cos", checks=["repeat"], **F32))
def memory_grows(op, x, **out):
    _LEAKED.append(torch.ones(2**18))
    return op(x, **out)


def outcome(scenario, faulty):
    toy_device.KERNELS.clear()
    toy_device.LENIENT.clear()
    if faulty and not scenario.kernels:
        scenario.fault()
    toy_device.KERNELS.update(dict.fromkeys(scenario.kernels * faulty, scenario.fault))
    result = scenario.run()
    return {"status": result.status, "text": str(result)}


def main(names):
    # Whether a fault is caught is the question here. Shrinking and repros have tests of their own.
    findings.confirm = lambda *_: "not run"
    causes.Explainer._explain = lambda self, failure: causes.Cause(failure, causes.Trigger())
    for name in names or SCENARIOS:
        print(
            json.dumps(
                {"name": name, "faulty": outcome(SCENARIOS[name], True), "healthy": outcome(SCENARIOS[name], False)}
            ),
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
