"""The catalog asks a subject only for what PyTorch's manual defines."""

import numpy as np
import pytest
import torch

from opparity._cases import recipes
from opparity._cases.case import Domain, Drawn, Tensor, substitute
from opparity._cases.generate import Generator, Key, Space
from opparity._cases.values import values_of
from opparity._catalog import lookup
from opparity._catalog.op import FLOATS, INTEGERS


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


def test_multigammaln_stays_above_its_bound():
    for x, dimension in calls("special.multigammaln", (*FLOATS, torch.int64)):
        assert (x.double() > (dimension - 1) / 2).all()


def test_an_integer_ramp_does_not_depend_on_how_its_step_is_rounded():
    for start, end, steps in calls("linspace", (torch.int32,)):
        single = np.float32(start) + np.float32((end - start) / max(steps - 1, 1)) * np.arange(steps, dtype=np.float32)
        assert single.astype(int)[:-1].tolist() == torch.linspace(start, end, steps, dtype=torch.int32)[:-1].tolist()
