"""Writes outside a tensor, whether the subject was given it or allocated it, by pointers and by Triton kernels."""

import ctypes
import json
import subprocess
import sys

import pytest
import torch

import opparity
from opparity._cases.buffers import poisoned, same_bits

X = torch.randn(6, generator=torch.Generator().manual_seed(0))


def cell(tensor, index):
    return ctypes.c_float.from_address(tensor.data_ptr() + 4 * index)


def writing_at(index, allocate):
    def kernel(x):
        y = allocate(x).copy_(x)
        cell(y, index).value = x[0].item()
        return y

    return kernel


def findings(subject):
    return opparity.check(subject, X, reference=torch.clone, checks=["forward", "mutation"], shrink=False).findings


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.clone, lambda x: x.new_zeros(6), lambda x: torch.ones(6)])
def test_a_write_beside_a_new_tensor_is_found(allocate, unconfirmed):
    assert not findings(writing_at(0, allocate))
    assert findings(writing_at(6, allocate))[0].message == "memory past the end of a float32[6] tensor is written"
    assert findings(writing_at(-1, allocate))[0].message.startswith("memory before the start of")


def doubling_past_the_end(x):
    cell(x, len(x)).value *= 2
    return x.clone()


@pytest.mark.slow
def test_arithmetic_past_the_end_of_an_input_is_found_and_reproduced():
    (finding,) = findings(doubling_past_the_end)
    assert finding.check == "mutation" and finding.repro_confirmed


def test_a_custom_operators_own_allocations_are_guarded(unconfirmed):
    kernel = writing_at(7, torch.empty_like)
    made = torch.library.custom_op("opparity_tests::overrun", kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    assert [finding.check for finding in findings(made)] == ["mutation"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_the_poison_spoils_what_reads_it_and_changes_under_arithmetic(dtype):
    poison = poisoned(40, dtype)
    assert poison.shape == (40,) and poison.isnan().all()
    assert same_bits(poison, poison.clone()) and not same_bits(poison, poison * 2)


def test_a_write_to_a_gap_by_strides_is_found(unconfirmed):
    def doubling_the_gaps(x):
        if x.stride() == (2,):
            x.as_strided(x.shape, (2,), 1).mul_(2)
        return x.clone()

    (finding,) = opparity.check(doubling_the_gaps, X, reference=torch.clone, checks=["layout", "mutation"]).findings
    assert "memory outside x is written" in finding.message


KERNEL = """
import json, sys, torch, triton, triton.language as tl, opparity

@triton.jit
def _double(X, Y, n, BLOCK: tl.constexpr, MASKED: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(Y + at, tl.load(X + at, mask=at < n) * 2, mask=at < (n if MASKED else BLOCK))

def double(x, masked=True):
    y = torch.empty_like(x)
    _double[(1,)](x, y, len(x), triton.next_power_of_2(len(x)), masked)
    return y

@triton.jit
def _broken(X, Y, BLOCK: tl.constexpr):
    tl.store(Y + tl.arange(0, BLOCK), tl.load(X + tl.arange(0, 2 * BLOCK)))

def broken(x):
    y = torch.empty_like(x)
    _broken[(1,)](x, y, len(x))
    return y

def report(subject, vary):
    checks, x = ["forward", "mutation"], torch.randn(16, device=sys.argv[1])
    result = opparity.check(subject, x, reference=lambda x: x * 2, vary=vary, checks=checks)
    return [[f.message, f.trigger, f.repro_confirmed, len(f.repro.read_text().splitlines())] for f in result.findings]

print(json.dumps([report(double, "sizes"), report(lambda x: double(x, False), "sizes"), report(broken, False)]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_triton_kernels_in_the_interpreter_and_on_a_gpu(tmp_path, monkeypatch, device):
    pytest.importorskip("triton")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no cuda device")
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device == "cpu")))
    (tmp_path / "kernel.py").write_text(KERNEL)
    right, (overrun,), (error,) = json.loads(
        subprocess.check_output([sys.executable, tmp_path / "kernel.py", device], timeout=300)
    )
    assert not right
    assert overrun[1] == "only when: x.shape[0] is not a power of two" and overrun[2] and overrun[3] < 120
    assert "it comes from kernel.py:16 (tl.store(Y + tl.arange(0, BLOCK)" in error[0] and error[2] and error[3] < 50
