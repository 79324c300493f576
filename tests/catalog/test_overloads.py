"""Entries for ATen overloads, whose calls are derived from those of other entries."""

import pytest
import torch

import opparity
from opparity._catalog import overloads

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
