"""The pointwise generators reach the calls that they promise, and none that PyTorch leaves undefined."""

import pytest
import torch

from opparity._cases.case import Tensor
from opparity._cases.generate import BALANCED, Generator, Key, Space
from opparity._cases.values import values_of
from opparity._catalog import lookup


def cases(name, dtypes, signatures, draws=1):
    generator = Generator(name, lookup.find(name).generate, Space(dtypes, layouts=False, modes=()), seed=0)
    return [generator.case(Key(BALANCED + index, draw)) for index in range(signatures) for draw in range(draws)]


def operand_kinds(x, y):
    if not isinstance(x, Tensor) or not isinstance(y, Tensor):
        return {"number on the right" if isinstance(x, Tensor) else "number on the left"}
    shape = torch.broadcast_shapes(x.shape, y.shape)
    kinds = {
        "left grows": x.shape != shape == y.shape,
        "right grows": x.shape == shape != y.shape,
        "both grow": shape not in (x.shape, y.shape),
        "0-d": x.ndim > y.ndim == 0,
        "mixed": x.dtype != y.dtype,
        "twice": x.storage is not None,
    }
    return {kind for kind, holds in kinds.items() if holds}


def test_binary_operands_come_in_every_kind():
    seen = set().union(*(operand_kinds(*case.args) for case in cases("mul", (torch.float32, torch.int64), 300)))
    numbers = {"number on the left", "number on the right"}
    assert seen == {"left grows", "right grows", "both grow", "0-d", "mixed", "twice", *numbers}


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod"])
def test_integer_division_nears_the_lowest_integer_but_cannot_trap(name):
    lowest = torch.iinfo(torch.int32).min
    dividends = set()
    for case in cases(name, (torch.int32,), 40, draws=4):
        x, y = (values_of(value) if isinstance(value, Tensor) else torch.tensor(value) for value in case.args)
        assert (y != 0).all()
        dividends |= {x.min().item()} if x.numel() else set()
    assert min(dividends) == lowest + 1


@pytest.mark.parametrize(("name", "target"), [("byte", torch.uint8), ("short", torch.int16), ("long", torch.int64)])
def test_floats_that_are_cast_fit_the_integer(name, target):
    info = torch.iinfo(target)
    for case in cases(f"Tensor.{name}", (torch.float32, torch.bfloat16), 30, draws=4):
        values = values_of(case.args[0]).double()
        assert ((values >= info.min) & (values < info.max + 1.0)).all()
