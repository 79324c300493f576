"""Faults that no single element shows, the honest roundings that resemble them, and what a finding says of each."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from corpus_files import CORPUS, load

import opparity
from opparity._judge import tiles

sys.path.insert(0, str(CORPUS / "precision"))
kernels = load("kernels")
BF, H, S = kernels.BF, kernels.H, kernels.S
A, B = kernels.ab(BF, 64, 512, 64)
QKV = kernels.qkv(BF, 32, 64, 16, 4)
pytestmark = pytest.mark.usefixtures("unconfirmed")


def check(subject, reference, *inputs, **settings):
    return opparity.check(subject, *inputs, reference=reference, checks=["forward"], **settings)


def times(factor, reference, where=...):
    """Rounds once, after the factor."""

    def subject(*inputs):
        result = reference(*(each.double() for each in inputs))
        result[where] *= factor
        return result.to(inputs[0].dtype)

    return subject


def product(**options):
    return lambda a, b: kernels.mm(a, b, **options)


def softmax(x):
    return x.softmax(-1)


def rounding_down(a, b):
    exact = a.float() @ b.float()
    nearest = exact.to(BF)
    return torch.where(nearest > exact, nearest.nextafter(nearest - 1), nearest)


DIAGNOSES = {
    "0.50% too large everywhere": (times(1.005, torch.mm), torch.mm, A, B),
    "2.0% too small everywhere": (times(0.98, torch.mm), torch.mm, A, B),
    "3 times the expected value everywhere": (times(3, torch.mm), torch.mm, A, B),
    "rounds toward zero": (product(bug="rtz"), torch.mm, A, B),
    "rounds down": (rounding_down, torch.mm, A, B),
    "as if accumulated in bfloat16": (product(acc=BF, bk=16), torch.mm, A, B),
    "as if the operands were TF32": (product(bug="tf32"), torch.mm, *kernels.ab(S, 16, 128, 16)),
    "as if the last term of each sum were left out": (product(bug="last"), torch.mm, A, B),
    "as if GELU were its tanh approximation": (kernels.gelu_tanh, F.gelu, kernels.rn(1, S, 500)),
    "only the last 16 columns": (times(1.02, torch.mm, (..., slice(48, None))), torch.mm, A, B),
    "only row 5 ": (times(1.03, torch.mm, 5), torch.mm, A, B),
    "only head 3 ": (times(1.05, kernels.sdpa, (0, 3)), kernels.sdpa, *QKV),
    "rows are off by a factor": (lambda x: kernels.softmax(x, bug="stale"), softmax, kernels.rn(1, BF, 16, 256)),
}


@pytest.mark.parametrize("diagnosis", DIAGNOSES)
def test_a_fault_is_caught_and_named(diagnosis, unshrunk):
    (finding,) = check(*DIAGNOSES[diagnosis]).findings
    assert finding.diagnosis.startswith(diagnosis)
    assert finding.diagnosis in str(finding)


def test_errors_that_fit_no_description_get_none(unshrunk):
    noise = 1 + kernels.rn(9, S, 64, 64, s=0.05)
    (finding,) = check(times(noise, torch.mm), torch.mm, A, B).findings
    assert finding.diagnosis is None


@pytest.mark.parametrize(
    ("subject", "reference", "inputs"),
    [
        (times(1 + 0.95 * 2**-8, torch.mm), torch.mm, (A, B)),
        (times(1 - 0.72 * 2**-8, torch.mm), torch.mm, (A, B)),
        (product(split=4, part=BF), torch.mm, (A, B)),
        (lambda x: (x.double() / 3).to(H), lambda x: x * (1 / 3), (torch.full((4096,), 1.01, dtype=H),)),
        (lambda x: x.exp() * x.exp().sum(-1, keepdim=True).reciprocal(), softmax, (kernels.rn(1, BF, 3, 4096),)),
        (lambda x, w: kernels.winograd(x, w, 2), kernels.conv_ref, kernels.xw(H, 8)),
    ],
    ids=["a shared factor", "one like truncation", "half partial sums", "equal values", "a row's sum", "Winograd"],
)
def test_one_rounding_that_many_elements_share_passes(subject, reference, inputs):
    assert check(subject, reference, *inputs).status == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF, H, S])
@pytest.mark.parametrize(
    ("reference", "shapes"),
    [
        (torch.mm, [(64, 512), (512, 64)]),
        (torch.mm, [(2, 300), (300, 2)]),
        (softmax, [(8, 300)]),
        (lambda x: F.layer_norm(x, (200,)), [(3, 200)]),
        (F.silu, [(20,)]),
        (lambda x: x.square().mean(), [(100,)]),
        (kernels.sdpa, [(1, 2, 16, 8)] * 3),
    ],
)
def test_an_error_as_large_as_the_resolution_is_caught(reference, shapes, dtype, unshrunk):
    inputs = [kernels.rn(number, dtype, *shape) for number, shape in enumerate(shapes)]
    (resolution,) = check(times(1, reference), reference, *inputs).resolution.values()
    assert resolution < 200 * torch.finfo(dtype).eps
    for sign in (1, -1):
        assert check(times(1 + sign * resolution, reference), reference, *inputs).status == "fail"


def folded_norm(x, weight, bias):
    return F.batch_norm(x, torch.zeros_like(bias), torch.ones_like(bias), weight, bias)


def sampled(x, grid):
    return F.grid_sample(x, grid.tanh(), align_corners=False)


def second_moment(average, gradient, beta=0.999):
    return average.abs() * 1e-4 * beta + gradient.square() * (1 - beta)


@pytest.mark.parametrize(
    ("reference", "fault", "shapes", "dtype"),
    [
        (folded_norm, lambda x, w, b: folded_norm(x, w * 1.03, b), [(64, 32), (32,), (32,)], BF),
        (folded_norm, lambda x, w, b: folded_norm(x, w, b * 0.9), [(64, 32), (32,), (32,)], BF),
        (sampled, lambda x, g: sampled(x, g.flip(-1)), [(2, 4, 5, 5), (2, 9, 9, 2)], BF),
        (second_moment, lambda a, g: second_moment(a, g, 0.999001), [(512,), (512,)], S),
    ],
)
def test_a_fault_beside_an_allowance_for_a_kernels_insides_fails(reference, fault, shapes, dtype, unshrunk):
    inputs = [torch.randn(shape, generator=torch.manual_seed(n)).to(dtype) for n, shape in enumerate(shapes)]
    assert check(times(1, reference), reference, *inputs).status == "pass"
    assert check(fault, reference, *inputs).status == "fail"


def test_shrinking_keeps_the_diagnosis_of_the_whole_call():
    (finding,) = check(times(1.5, torch.mm, (..., slice(48, None))), torch.mm, A, B).findings
    assert finding.diagnosis.startswith("only the last 16 columns of shape [64, 64]")
    assert "[64, 512]" not in finding.call


def test_the_plot_shows_which_bands_of_an_axis_are_wrong(unshrunk):
    (finding,) = check(times(1.5, torch.mm, (..., slice(48, None))), torch.mm, A, B).findings
    rows, columns = finding._evidence.sample.axes
    assert all(band.wrong for band in rows)
    assert [band.position for band in columns if band.wrong] == list(range(48, 64, 2))


def test_a_gradient_is_diagnosed_too(unshrunk):
    def steeper(x):
        return x.tanh().detach() + (x.float().tanh() - x.float().tanh().detach()).mul(1.02).to(x.dtype)

    (finding,) = opparity.check(steeper, kernels.rn(1, H, 999), reference=torch.tanh, checks=["gradient"]).findings
    assert finding.diagnosis == "2.0% too large everywhere"


@pytest.mark.slow
def test_a_bias_in_one_number_shows_across_draws(unshrunk):
    def run(factor):
        return opparity.check_op(torch.dot, times(factor, torch.dot), dtypes=[BF], checks=["forward"], cases=24)

    assert run(1).status == "pass"
    assert "24 draws" in run(1.012).findings[0].message


SUBJECT = """
import torch
FACTOR = {factor}
def make_inputs(): return [torch.randn(shape).bfloat16() for shape in {shapes}]
reference = torch.matmul
def fn(a, b): return (a.float() @ b.float() * FACTOR).to(a.dtype)
"""


@pytest.mark.slow
def test_the_repro_asserts_the_statistic_and_passes_once_the_fault_is_gone(command, tmp_path):
    file, shapes = tmp_path / "kernel.py", [(200, 64), (64, 200)]
    file.write_text(SUBJECT.format(factor=1.006, shapes=shapes))
    assert command("check", file, "--check", "forward", "--no-shrink", "--out", "run").returncode == 1
    (repro,) = (tmp_path / "run").rglob("kernel*-*.py")
    done = subprocess.run([sys.executable, repro], capture_output=True, text=True)
    assert "AssertionError: relative_bias is 0.00" in done.stderr
    file.write_text(SUBJECT.format(factor=1, shapes=shapes))
    assert subprocess.run([sys.executable, repro]).returncode == 0


def test_the_parts_of_each_tiling_cover_every_element_once():
    values = torch.arange(3 * 40 * 70.0).view(3, 40, 70).double()
    for part in tiles.tilings(values.shape):
        sums = tiles.sums(values, part)
        last = tuple(size - 1 for size in sums.shape)
        assert sums.sum() == values.sum() and sums[last] == values[tiles.region(values.shape, part, last)].sum()
