"""Cases are plain data that follow from their key, and reach every axis on a small budget."""

import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opparity._cases import codec, layouts, recipes
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Domain, Drawn, Tensor
from opparity._cases.generate import Generator, Key, Space
from opparity._cases.values import allows, values_of, with_values
from opparity._catalog import lookup
from opparity._catalog.op import ALL, FLOAT8, REAL

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.integers(0, 4), max_size=4).map(tuple)
any_recipe = st.sampled_from([*recipes.ORDINARY, *recipes.HOSTILE])


def generator(name, seed=0):
    op = lookup.find(name)
    return Generator(op.name, op.generate, Space(ALL, op.forms, producers=True), seed)


@pytest.fixture(scope="module")
def additions():
    source = generator("add")
    return [source.case(Key(signature, draw)) for signature in range(200) for draw in range(4)]


def test_a_case_follows_from_its_key_alone():
    keys = [Key(3, 1), Key(40, 0), Key(500, 2)]
    forwards, backwards = generator("sum"), generator("sum")
    assert [forwards.case(key) for key in keys] == [backwards.case(key) for key in reversed(keys)][::-1]
    assert [forwards.case(key) for key in keys] != [generator("sum", seed=1).case(key) for key in keys]


def test_draws_share_their_signature(additions):
    assert len({case.signature for case in additions[4:8]}) == 1
    assert len({case.tensors["x"].values for case in additions[4:8]}) == 4


def test_a_small_budget_reaches_every_axis(additions):
    tensors = [tensor for case in additions for tensor in case.tensors.values()]
    lengths = {length for tensor in tensors for length in tensor.shape}
    assert {tensor.dtype for tensor in tensors} == set(ALL)
    assert {tensor.layout for tensor in tensors} == set(layouts.NAMES)
    assert {tensor.values.recipe for tensor in tensors} == {*recipes.ORDINARY, *recipes.HOSTILE}
    assert {tensor.ndim for tensor in tensors} == {0, 1, 2, 3, 4}
    assert {0, 1} <= lengths
    assert all(
        any(low < n <= high for n in lengths) for low, high in [(8, 32), (64, 4096), (4096, 2**16), (2**16, math.inf)]
    )
    assert {case.form for case in additions} == {"function", "method", "inplace", "out"}
    assert {case.producer for case in additions} == {None, "neg"}
    taking = {tuple(t.requires_grad for t in case.tensors.values()) for case in additions if len(case.tensors) == 2}
    assert len(taking) == 4
    assert any(len({tensor.dtype for tensor in case.tensors.values()}) > 1 for case in additions)


def test_cases_survive_json(additions):
    for case in additions[::7]:
        case = case.with_tensor("x", with_values(case.tensors["x"], values_of(case.tensors["x"])))
        assert codec.decode(json.loads(json.dumps(codec.encode(case), allow_nan=False))) == case


@pytest.mark.parametrize("data", [{"torch": "load"}, {"eval": "1"}, {"Popen": {}}])
def test_decoding_builds_only_case_data(data):
    with pytest.raises(ValueError, match="cannot hold"):
        codec.decode(data)


@quick
@given(shapes, st.sampled_from(layouts.NAMES), st.sampled_from(ALL), any_recipe)
def test_a_layout_holds_the_values_and_poisons_the_gaps(shape, layout, dtype, recipe):
    spec = Tensor(shape, dtype, Drawn(recipe)).laid_out(layout)
    material = InputBuffers({"x": spec})
    built = material.fresh().tensors["x"]
    assert (built.stride(), built.storage_offset()) == spec.geometry[:2]
    torch.testing.assert_close(built, values_of(spec), rtol=0, atol=0, equal_nan=True)
    if spec.inexact:
        assert material.buffers["x"][material.gaps("x")].isnan().all()


@pytest.mark.parametrize("layout", layouts.OVERLAPPING)
def test_reading_an_expanded_tensor_as_dense_finds_poison(layout):
    built = InputBuffers({"x": Tensor((3, 4), torch.float32).laid_out(layout)}).fresh().tensors["x"]
    assert built.as_strided((12,), (1,))[4:].isnan().all()


@quick
@given(shapes, st.sampled_from(REAL[:-1]), any_recipe, st.integers(0, 99), st.booleans())
def test_a_strict_domain_holds_under_every_recipe(shape, dtype, recipe, seed, nonzero):
    domain = Domain(0, 5, strict=True, nonzero=nonzero)
    assert allows(domain, values_of(Tensor(shape, dtype, Drawn(recipe, seed), domain)))


@pytest.mark.parametrize("dtype", [*FLOAT8, torch.float8_e8m0fnu])
def test_every_recipe_can_be_drawn_in_float8(dtype):
    drawn = {recipe: values_of(Tensor((3, 4), dtype, Drawn(recipe))) for recipe in recipes.FLOATING}
    assert {(values.shape, values.dtype) for values in drawn.values()} == {((3, 4), dtype)}
    assert (drawn["near_one"].float().abs() <= 2).all()


def test_a_draw_knows_the_same_of_itself_as_a_fresh_copy(additions):
    for case in additions:
        fresh = codec.decode(codec.encode(case))
        for name in ("signature", "digest", "dtype", "strided", "elements", "arguments", "tensors"):
            assert getattr(case, name) == getattr(fresh, name)
