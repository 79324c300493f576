import math

import pytest
import torch

from opparity._repro.literals import Sidecar, literal, tensor_literal

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
OTHERS = [torch.complex64, torch.complex128, torch.int8, torch.uint8, torch.int64, torch.uint64]


def assert_rebuilt(tensor, folder):
    sidecar = Sidecar(folder / "it's data.bin")
    source = tensor_literal(tensor, sidecar)
    sidecar.write()
    namespace = {"torch": torch, "__file__": str(folder / "repro.py")}
    exec(f"{sidecar.prelude}\nresult = {source}", namespace)
    result = namespace["result"]
    assert (result.dtype, result.shape, result.is_contiguous()) == (tensor.dtype, tensor.shape, True)
    assert repr(result.tolist()) == repr(tensor.tolist())
    assert sidecar.path.exists() == source.startswith("load(")


@pytest.mark.parametrize(
    "value",
    [
        [None, True, -0.0, math.inf, math.nan, complex(-0.0, math.inf), "it's \"\n", b"\0", ...],
        {(1,): slice(None, 2), "a": range(3), 2: set(), 3: {1}, 4: {}, 5: frozenset({2})},
        (torch.half, torch.device("cuda:1"), torch.channels_last, torch.strided, torch.Size([2])),
    ],
)
def test_literals_round_trip(value):
    assert repr(eval(literal(value))) == repr(value)


def test_other_values_are_refused():
    with pytest.raises(TypeError, match="object"):
        literal([object()])


@pytest.mark.parametrize("dtype", FLOATS + OTHERS, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (16, 16), (3, 100)], ids=str)
def test_random_bits_round_trip(dtype, shape, tmp_path):
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(256, (300 * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    assert_rebuilt(bits.view(dtype)[: math.prod(shape)].reshape(shape), tmp_path)


@pytest.mark.parametrize("dtype", FLOATS + OTHERS, ids=str)
def test_constant_extremes_round_trip(dtype, tmp_path):
    inexact = dtype.is_floating_point or dtype.is_complex
    info = torch.finfo(dtype) if inexact else torch.iinfo(dtype)
    for number in [info.min, info.max, 0, 1, *([-0.0, math.nan, math.inf] if inexact else [])]:
        assert_rebuilt(torch.tensor([number] * 3, dtype=dtype), tmp_path)


def test_views_round_trip(tmp_path):
    assert_rebuilt(torch.tensor([[1j, 2], [3, 4j]]).T.conj(), tmp_path)
    assert_rebuilt(torch.arange(4.0)[::4], tmp_path)


@pytest.mark.parametrize(
    ("tensor", "source"),
    [
        (torch.tensor([0.1, 2.0]), "torch.tensor([0.1, 2.0])"),
        (torch.tensor(0.1, dtype=torch.bfloat16), "torch.tensor(0.1, dtype=torch.bfloat16)"),
        (torch.tensor([True, False]), "torch.tensor([True, False])"),
        (torch.zeros(999, dtype=torch.int64), "torch.zeros((999,), dtype=torch.int64)"),
        (torch.full((2, 2), 7), "torch.full((2, 2), 7)"),
    ],
)
def test_tensors_read_naturally(tensor, source, tmp_path):
    assert tensor_literal(tensor, Sidecar(tmp_path / "data.bin")) == source
