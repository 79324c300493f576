"""The catalog asks a subject only for what PyTorch's manual defines."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import opparity
from opparity._cases import recipes
from opparity._cases.case import Case, Domain, Drawn, Tensor, leaves, substitute
from opparity._cases.generate import Generator, Key, Space
from opparity._cases.values import values_of
from opparity._catalog import lookup, opinfo
from opparity._catalog.op import FLOATS, INTEGERS

pytestmark = pytest.mark.usefixtures("unconfirmed")


def calls(name, dtypes, count=60):
    generator = Generator(name, lookup.find(name).generate, Space(dtypes), seed=0)
    for number in range(count):
        case = generator.case(Key(number, number % 4))
        yield substitute(case.args, Tensor, values_of)


def test_a_shift_is_by_less_than_the_promoted_width():
    for x, count in calls("bitwise_right_shift", INTEGERS):
        counts, promoted = torch.as_tensor(count), torch.result_type(x, count)
        # The reference rejects a Python float.
        assert promoted.is_floating_point or ((counts >= 0) & (counts < 8 * promoted.itemsize)).all()


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS], ids=str)
def test_boundaries_strictly_increase(dtype):
    for recipe in (*recipes.ORDINARY, *recipes.HOSTILE):
        values = values_of(Tensor((256,), dtype, Drawn(recipe), Domain(finite=True, structure="increasing")))
        assert values.isfinite().all()
        assert (values[1:] > values[:-1]).all()


@pytest.mark.parametrize(
    ("name", "factors"), [("einsum", 3), ("linalg.multi_dot", 3), ("nn.functional.bilinear", 3), ("nn.Bilinear", 2)]
)
def test_a_chain_of_products_does_not_depend_on_its_grouping(name, factors):
    chains = [
        tensors for args in calls(name, (torch.float32,), 160) if len(tensors := leaves(args, torch.Tensor)) >= factors
    ]
    assert len(chains) > 10
    assert all((tensor.abs() < 1e9).all() for tensors in chains for tensor in tensors)


def test_a_fractional_pool_does_not_depend_on_which_axis_gets_which_sample():
    name = "nn.functional.fractional_max_pool3d"
    generator = Generator(name, lookup.find(name).generate, Space((torch.float32,)), seed=0)
    samples = [values_of(generator.case(Key(number, 0)).kwargs["_random_samples"]) for number in range(20)]
    assert all(torch.equal(each, each.flip(-1)) for each in samples)
    assert any(each.unique().numel() > 1 for each in samples)


def test_multigammaln_stays_above_its_bound():
    for x, dimension in calls("special.multigammaln", (*FLOATS, torch.int64)):
        assert (x.double() > (dimension - 1) / 2).all()


def test_the_length_of_a_range_does_not_depend_on_rounding():
    generator = Generator("arange", lookup.find("arange").generate, Space((torch.float32,)), seed=0)
    ranges = [case for number in range(200) if len((case := generator.case(Key(number, 0))).args) == 2]
    assert any(case.kwargs.get("step") == 0.1 for case in ranges)
    for case in ranges:
        start, end, step = *case.args, case.kwargs.get("step", 1)
        steps = (Fraction(end) - Fraction(start)) / Fraction(step)
        assert steps.denominator == 1 or abs(steps - round(steps)) > 0.25


def test_an_integer_ramp_does_not_depend_on_how_its_step_is_rounded():
    for start, end, steps in calls("linspace", (torch.int32,)):
        single = np.float32(start) + np.float32((end - start) / max(steps - 1, 1)) * np.arange(steps, dtype=np.float32)
        assert single.astype(int)[:-1].tolist() == torch.linspace(start, end, steps, dtype=torch.int32)[:-1].tolist()


def largest_mode(x, **keywords):
    values, indices = torch.mode(-x, **keywords)
    return -values, indices


def maximum_for_mode(x, dim=-1, keepdim=False):
    return tuple(torch.max(x, dim, keepdim))


def test_any_mode_will_do_but_no_other_value():
    assert opparity.check_op("mode", largest_mode, dtypes=["float32"], checks=["forward"], cases=30).ok
    assert opparity.check_op("mode", maximum_for_mode, dtypes=["int64"], checks=["forward"], cases=30).findings


def other_signs(x):
    q, r = torch.linalg.qr(x)
    return -q, -r


def other_order(x):
    return tuple(part.flip(-1) for part in torch.linalg.eig(x))


def statistics_in_evaluation(x, *args):
    output, mean, deviation = torch.native_batch_norm(x, *args)
    return (output, mean, deviation) if args[-3] else (output, x.new_ones(x.size(1)), x.new_ones(x.size(1)))


@pytest.mark.slow
@pytest.mark.skipif(not opinfo.available(), reason="needs the opinfo extra")
@pytest.mark.parametrize(
    ("name", "subject"),
    [("qr", other_signs), ("linalg.eig", other_order), ("native_batch_norm", statistics_in_evaluation)],
)
def test_a_bridged_result_may_differ_where_it_is_open(name, subject):
    if name not in opinfo.variants():
        pytest.skip("this release of PyTorch has removed it")
    assert opparity.check_op(name, subject, dtypes=["float32"], checks=["forward"], cases=20).ok


@pytest.mark.skipif(not opinfo.available(), reason="needs the opinfo extra")
@pytest.mark.slow
def test_a_copy_of_a_view_need_not_take_strides_that_a_view_rejects():
    result = opparity.check_op("view_copy", lambda x, size: x.view(size).clone(), dtypes=["float32"], cases=120)
    assert result.ok, result


@pytest.mark.parametrize(
    ("name", "shape", "layout", "keywords", "fatal"),
    [
        ("fft.fft2", (3, 129, 5), "contiguous", {"dim": (0, 1)}, True),
        ("fft.fft2", (5, 3, 129), "permuted", {}, True),
        ("fft.fft2", (3, 7, 5), "contiguous", {"dim": (0, 1), "s": (3, 40)}, True),
        ("fft.ihfftn", (3, 513, 6), "contiguous", {}, True),
        ("fft.irfftn", (3, 513, 6), "transposed", {}, True),
        ("fft.fft2", (3, 7, 500), "contiguous", {"dim": (0, 1)}, False),
        ("fft.fft2", (5, 3, 129), "transposed", {}, False),
        ("fft.fft2", (), "contiguous", {}, False),
        ("fft.fftn", (3, 513, 6), "contiguous", {}, False),
        ("fft.irfft2", (3, 513, 6), "permuted", {}, False),
    ],
)
def test_transforms_that_corrupt_the_heap_are_known_and_no_others(name, shape, layout, keywords, fatal):
    case = Case(name, (Tensor(shape, torch.float32).laid_out(layout),), keywords)
    assert lookup.find(name).fatal(case) is fatal


def test_a_reflection_does_not_depend_on_whether_the_cut_comes_first():
    name = "nn.functional.pad"
    generator = Generator(name, lookup.find(name).generate, Space((torch.float32,)), seed=0)
    cases = [generator.case(Key(number, 0)) for number in range(300)]
    cut = [case for case in cases if case.kwargs.get("mode") == "reflect" and min(case.args[1]) < 0]
    assert len(cut) > 5
    for case in cut:
        x, widths = values_of(case.args[0]), case.args[1]
        smaller = torch.nn.functional.pad(x, [min(width, 0) for width in widths])
        torch.testing.assert_close(
            torch.nn.functional.pad(smaller, [max(width, 0) for width in widths], "reflect"),
            torch.nn.functional.pad(x, widths, "reflect"),
            equal_nan=True,
        )
