"""Float8 as inputs, outputs and a granted precision; quantisers inside a reference; quantised weights."""

import pytest
import torch
import torch.nn.functional as F

import opparity

pytestmark = pytest.mark.usefixtures("unconfirmed", "unshrunk")
E4, E5 = torch.float8_e4m3fn, torch.float8_e5m2
X, W = torch.randn(2, 32, 256, generator=torch.Generator().manual_seed(0))


def status(subject, reference, *inputs, **settings):
    return opparity.check(subject, *inputs, reference=reference, checks=["forward"], **settings).status


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [E4, E5])
def test_an_operator_without_a_float8_kernel_is_held_to_float32(dtype):
    def run(factor):
        def kernel(x):
            return (x.float().tanh() * factor).to(x.dtype)

        return opparity.check_op(torch.tanh, kernel, dtypes=[dtype], checks=["forward"], cases=24).status

    assert (run(1), run(0.9)) == ("pass", "fail")


@pytest.mark.parametrize("dtype", [E4, E5])
def test_a_float8_result_must_be_rounded_to_the_nearest(dtype):
    def truncated(x):
        return (x.view(torch.int32) & -(1 << (20 if dtype == E4 else 21))).view(torch.float32).to(dtype)

    assert status(lambda x: x.bfloat16().to(dtype), lambda x: x.to(dtype), X) == "pass"
    assert status(truncated, lambda x: x.to(dtype), X) == "fail"


def test_a_cast_past_the_range_may_saturate_or_not_but_keeps_its_sign():
    x = torch.tensor([1e6, -1e6, 1, 2, 3])
    assert status(lambda x: x.clamp(-57344, 57344).to(E5), lambda x: x.to(E5), x) == "pass"
    assert status(lambda x: x.abs().clamp(max=57344).to(E5), lambda x: x.to(E5), x) == "fail"


def quantised_product(dtype, factor=1.0, by_reciprocal=False):
    def product(x, w):
        scale = x.abs().amax(-1, keepdim=True) / (448 if dtype == E4 else 127)
        scaled = x * scale.reciprocal() if by_reciprocal else x / scale
        steps = scaled.clamp(-448, 448).to(E4) if dtype == E4 else scaled.round().to(dtype)
        return steps.float() @ w.T * scale * factor

    return product


@pytest.mark.parametrize("dtype", [E4, torch.int8])
def test_a_quantiser_may_flip_at_a_step_and_no_more(dtype):
    on_the_steps = (X * 16).round() / 16
    reference = quantised_product(dtype)
    assert status(quantised_product(dtype, by_reciprocal=True), reference, on_the_steps, W) == "pass"
    assert status(quantised_product(dtype, 1.001), reference, X, W) == "fail"


def test_float8_operands_can_be_granted():
    def product(factor):
        return lambda x, w: x.to(E4).float() @ w.to(E4).float().T * factor

    verdicts = [status(product(factor), F.linear, X, W, precision="float8_e4m3fn") for factor in (1, 1.2)]
    assert [status(product(1), F.linear, X, W), *verdicts] == ["fail", "pass", "fail"]


def plain_scaled_mm(x, y, scale_x, scale_y, bias=0, out_dtype=None):
    return (x.float() @ y.float() * scale_x * scale_y + bias), out_dtype


def plain_int4(x, weight, group, scales_and_zeros):
    scales, zeros = scales_and_zeros.float().repeat_interleave(group, 0).unbind(-1)
    return x.float() @ ((weight.T - 8) * scales + zeros), x.dtype


PLAIN = {
    "_scaled_mm": plain_scaled_mm,
    "_weight_int8pack_mm": lambda x, weight, scales: (x.float() @ weight.float().T * scales, x.dtype),
    "_weight_int4pack_mm": plain_int4,
    "_weight_int4pack_mm_for_cpu": plain_int4,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PLAIN)
def test_a_packed_product_has_a_full_oracle(name):
    def run(factor):
        def kernel(*args, out=None, **kwargs):
            result, dtype = PLAIN[name](*args, **kwargs)
            return (result * factor).to(dtype)

        return opparity.check_op(name, kernel, checks=["forward"], cases=8)

    right = run(1)
    assert right.status == "pass" and "weaker judge" not in str(right), right
    assert run(1.02).status == "fail"


@pytest.mark.slow
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_a_torchao_tensor_is_an_input(config):
    quantization = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(256, 64)).bfloat16()
    quantization.quantize_(model, getattr(quantization, config)())
    inputs = X.bfloat16(), model[0].weight
    assert status(lambda x, w: F.linear(x, w.dequantize()), F.linear, *inputs) == "pass"
    assert status(lambda x, w: F.linear(x, w) * 1.03, F.linear, *inputs) == "fail"
