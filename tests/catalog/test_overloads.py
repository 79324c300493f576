"""Entries for ATen overloads."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import opparity
from opparity._catalog import lookup, overloads

pytestmark = pytest.mark.usefixtures("unconfirmed", "unshrunk")
FEW = {"dtypes": ["float32"], "checks": ["forward"], "cases": 16}


@pytest.mark.parametrize("name", ["aten.add.Tensor", "aten.gelu_backward.default", "aten._foreach_mul.List"])
@pytest.mark.slow
def test_an_overload_passes_and_a_slightly_wrong_one_fails(name):
    op = overloads.overload(name)

    def wrong(*args, **kwargs):
        result = op(*args, **kwargs)
        return [each * 1.001 for each in result] if isinstance(result, list) else result * 1.001

    assert opparity.check_op(name, lambda *args, **kwargs: op(*args, **kwargs), **FEW).ok
    assert opparity.check_op(name, wrong, **FEW).status == "fail"


def test_a_size_is_not_passed_as_a_dtype():
    given = []
    assert opparity.check_op("aten.view.dtype", lambda x, dtype: given.append(dtype) or x.view(dtype), **FEW).ok
    assert set(given) == {torch.float32}


def test_an_integer_result_that_a_dispatch_mode_changes_is_no_finding():
    """Under any such mode, PyTorch leaves the `out` of `matrix_rank` unwritten."""
    x, out = torch.eye(3), torch.tensor(-1)
    assert opparity.check(lambda x, out: torch.linalg.matrix_rank(x, out=out), x, out, checks=["forward"]).ok
    wrong = opparity.check(
        lambda x, out: out.fill_(2), x, out, reference=lambda x, out: torch.linalg.matrix_rank(x, out=out)
    )
    assert wrong.status == "fail"


@pytest.mark.slow
def test_an_overload_that_few_calls_lead_to_has_cases():
    assert opparity.check_op("aten.bitwise_and.Scalar", lambda x, bits: x & bits, checks=["forward"], cases=8).ok


def test_an_in_place_twin_keeps_the_shape_of_what_it_writes_to():
    shapes = []

    def addbmm_(x, left, right, **scales):
        shapes.append((x.numel(), left.size(1) * right.size(2)))
        return x.addbmm_(left, right, **scales)

    assert opparity.check_op("aten.addbmm_.default", addbmm_, **FEW).ok
    assert shapes and all(written == needed for written, needed in shapes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["_fused_adam.default", "hspmm.default", "linear_backward.default", "slow_conv_dilated2d.default"]
)
def test_an_overload_with_a_generator_of_its_own_passes_and_a_slightly_wrong_one_fails(name):
    op = overloads.overload(name := f"aten.{name}")

    def wrong(*args, **kwargs):
        return tree_map_only(torch.Tensor, lambda each: each * 1.001, op(*args, **kwargs))

    assert opparity.check_op(name, lambda *args, **kwargs: op(*args, **kwargs), **FEW).ok
    assert opparity.check_op(name, wrong, **FEW).status == "fail"


def test_no_overload_is_both_derived_and_written():
    assert lookup.written_overloads() and not lookup.written_overloads().keys() & overloads.recipes().keys()
