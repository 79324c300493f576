import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import opparity
from opparity._cases import codec
from opparity._cases.case import Drawn
from opparity._cases.generate import Generator, Key, Space
from opparity._catalog import lookup, opinfo
from opparity._core.errors import UsageError
from opparity._torch_private import op_infos

pytestmark = pytest.mark.skipif(not opinfo.available(), reason="needs the opinfo extra")


def cases(name, count=20, dtype=torch.float32):
    """From a new entry, so that its samples are made afresh."""
    entry = opinfo.entry.__wrapped__(name)
    generator = Generator(name, entry.generate, Space((dtype,)), seed=0)
    return [generator.case(Key(number, 0)) for number in range(count)]


def test_every_opinfo_name_is_found_and_native_entries_win():
    listed = lookup.everything()
    for info in op_infos():
        assert lookup.find(info.name) in listed.values()
    assert all(listed[name] is entry for name, entry in lookup.native().items())
    assert {entry.source for entry in lookup.select("@opinfo")} == {"opinfo"}
    assert lookup.find("expand").name == "Tensor.expand"
    assert lookup.find(torch.t_copy).name == "t_copy"


def test_backend_flags_can_still_be_set():
    lookup.find("t_copy")
    assert not torch.backends.flags_frozen()


def test_samples_neither_depend_on_the_random_state_nor_change_it():
    def seeded(seed):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)

    def next_draws():
        return torch.rand(1).item(), random.random(), np.random.rand()

    seeded(1)
    untouched = next_draws()
    seeded(1)
    first = cases("masked.sum") + cases("bernoulli")
    assert next_draws() == untouched
    seeded(2)
    assert cases("masked.sum") + cases("bernoulli") == first
    assert [codec.decode(codec.encode(case)) for case in first] == first


def test_samples_do_not_depend_on_the_order_in_which_opinfo_makes_them(monkeypatch):
    (info,) = opinfo.variants()["t_copy"]
    sample = type(next(iter(info.sample_inputs("cpu", torch.float32))))

    def made_in(order):
        monkeypatch.setattr(info, "sample_inputs_func", lambda *_: (sample(torch.randn(shape)) for shape in order))
        return cases("t_copy")

    assert made_in([(2, 3), (3, 2)]) == made_in([(3, 2), (2, 3)])


def test_noise_gets_our_recipes_while_indices_and_structure_are_kept():
    puts = cases("put")
    assert sum(isinstance(case.args[0].values, Drawn) for case in puts) >= 10
    assert not any(isinstance(case.args[1].values, Drawn) for case in puts)
    assert not any(isinstance(case.args[0].values, Drawn) for case in cases("linalg.ldl_solve"))


def test_bounds_of_a_sample_are_respected():
    domains = [case.args[0].domain for case in cases("bernoulli") if isinstance(case.args[0].values, Drawn)]
    assert domains
    assert all((domain.low, domain.high, domain.strict) == (0, 1, True) for domain in domains)


def test_arguments_are_in_the_order_of_the_public_function():
    assert opinfo.entry("where").fn is None
    assert all(case.args[0].dtype == torch.bool for case in cases("where", 5))


def test_operators_that_read_the_storage_keep_their_layout():
    for name in ("as_strided", "Tensor.resize_"):
        assert all(case.args[0].layout == "contiguous" for case in cases(name))


@pytest.mark.parametrize("name", ["empty_permuted", "svd", "cholesky", "as_strided_copy", "mT"])
def test_undefined_parts_of_a_result_raise_no_alarm(name):
    if name == "cholesky" and torch.__version__ >= (2, 14):
        pytest.skip("torch 2.14 has removed torch.cholesky")
    result = opparity.check_op(name, dtypes=["float32"], cases=12)
    assert result.ok
    assert "weaker judge" not in str(result)


def test_singular_vectors_may_differ_in_sign():
    def flipped(x, **kwargs):
        u, s, v = torch.svd(x, **kwargs)
        return -u, s, -v

    assert opparity.check_op("svd", flipped, dtypes=["float32"], checks=["forward"], cases=12).ok


def test_an_implementation_need_not_have_the_operators_name():
    def mine(*args, **kwargs):
        return torch.masked.amax(*args, **kwargs)

    assert opparity.check_op("masked.amax", mine, dtypes=["float32"], checks=["forward"], cases=12).ok


@pytest.mark.parametrize("name", ["jiterator_unary", "sparse.sampled_addmm"])
def test_an_entry_without_a_usable_sample_has_no_cases(name):
    result = opparity.check_op(name, cases=5)
    assert result.status in ("unsupported", "inconclusive")
    assert not any(result.counts.values())


@pytest.mark.slow
def test_a_fault_is_found_and_its_repro_does_not_import_opinfo():
    def off_by_a_little(x, **kwargs):
        return torch.linalg.tensorinv(x, **kwargs) * 1.01

    result = opparity.check_op("linalg.tensorinv", off_by_a_little, dtypes=["float32"], checks=["forward"], cases=12)
    script = result.findings[0].repro.read_text()
    assert "torch.linalg.tensorinv" in script
    assert "torch.testing._internal" not in script
    assert "Replace the ..." not in script


@pytest.mark.slow
def test_without_the_extra_only_the_bridge_is_missing():
    script = """
import sys
from opparity._catalog import lookup
lookup.find("sin"), lookup.find("view"), lookup.select("@view")
assert "torch.testing._internal.common_methods_invocations" not in sys.modules
sys.modules["expecttest"] = None
assert {entry.source for entry in lookup.select("*")} == {"native", "derived", "written"}
lookup.find("t_copy")
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False).stderr
    assert "Unknown operator 't_copy'" in errors
    assert 'pip install ".[opinfo]"' in errors


def test_a_mistyped_name_suggests_a_bridged_one():
    with pytest.raises(UsageError, match="Did you mean unfold_copy"):
        lookup.find("unfold_cpy")
