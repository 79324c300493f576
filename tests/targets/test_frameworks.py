"""JAX and MLX, in this interpreter and in another. `make test-oneflow` adds OneFlow."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import jax
import mlx.core as mx
import pytest
import torch

import opparity
from opparity._targets.frameworks.table import TABLE

os.environ.setdefault("JAX_PLATFORMS", "cpu")
X = torch.randn(4, 64, generator=torch.manual_seed(0))
ONEFLOW = {"python": os.environ.get("ONEFLOW_PYTHON")}
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]


@pytest.fixture(scope="module")
def other_python(tmp_path_factory):
    """A second environment that has NumPy and MLX, and neither torch nor opparity."""
    folder, packages = tmp_path_factory.mktemp("environment"), Path(sysconfig.get_path("purelib"))
    venv.create(folder, symlinks=True)
    (own,) = folder.glob("lib/*/site-packages")
    for package in (*packages.glob("numpy*"), *packages.glob("mlx*")):
        (own / package.name).symlink_to(package)
    return str(folder / "bin" / "python")


@pytest.mark.parametrize("target", ["mlx", "jax", "jax:jit"])
@pytest.mark.parametrize("op", ["argmax", "cumsum", "tanh", "matmul", "F.relu"])
def test_conventions_are_stated_and_are_no_findings(target, op):
    result = opparity.check_op(op, target=target, cases=120 if target == "mlx" else 8)
    assert result.ok and any("conventions are not findings" in note for note in result.notes), result


def test_a_batch_of_vectors_is_solved_for_as_in_pytorch():
    solve = eval(TABLE["linalg.solve"], {"xp": jax.numpy})
    matrices, vectors = 2 * torch.eye(2).repeat(2, 1, 1), torch.tensor([[2.0, 4], [6, 8]])
    assert solve(matrices.numpy(), vectors.numpy()).tolist() == torch.linalg.solve(matrices, vectors).tolist()


def test_every_entry_of_the_table_names_an_operator():
    from opparity._catalog import lookup

    assert len(TABLE) > 200 and TABLE.keys() <= lookup.native().keys()


@pytest.mark.upstream
def test_the_repro_needs_only_the_framework(other_python):
    (finding,) = opparity.check_op("erf", target="mlx", dtypes=["float32"], checks=["forward"], cases=80).findings
    done = subprocess.run([other_python, finding.repro], capture_output=True, text=True, env={})
    assert finding.repro_confirmed and "AssertionError: got" in done.stderr


@pytest.mark.upstream
def test_a_composite_names_the_frameworks_operator_that_its_fault_comes_from():
    result = opparity.check_op("F.silu", target="mlx", dtypes=["float16"], checks=["forward"], cases=120)
    assert any("it comes from aten::sigmoid" in finding.message for finding in result.findings), result


@jax.custom_vjp
def square(x):
    return x * x


square.defvjp(lambda x: (x * x, x), lambda x, gradient: (x * gradient,))


def test_a_users_jax_function_with_its_gradient():
    for dtype in (torch.bfloat16, torch.float64):
        assert opparity.check(lambda x: x * x, X.to(dtype), reference=torch.square, target="jax").ok
    (finding,) = opparity.check(square, X, reference=torch.square, target="jax", shrink=False).findings
    assert (finding.check, finding.repro_confirmed) == ("gradient", True), finding.repro.read_text()


def row_sum(x):
    return x[:, : x.shape[1] // 32 * 32].sum(1)


def stops_gradient(x):
    import mlx.core as mx

    return mx.maximum(x, 0) + mx.stop_gradient(x)


def biased(x):
    return x * 1.000002


def aborts(x):
    import os

    return os.abort() if x.shape[0] > 2 else x


def test_a_users_function_in_another_interpreter(other_python):
    options = {"target": "mlx", "target_options": {"python": other_python}}
    (finding,) = opparity.check(row_sum, X, reference=lambda x: x.sum(1), vary=["sizes"], **options).findings
    assert "not a multiple of 32" in finding.trigger and finding.repro_confirmed
    (finding,) = opparity.check(stops_gradient, X.round(), reference=lambda x: x.relu() + x, **options).findings
    assert (finding.check, finding.repro_confirmed) == ("gradient", True), "a fault beside the ties still fails"
    (finding,) = opparity.check(
        biased, X.abs(), reference=lambda x: x @ torch.eye(64), shrink=False, **options
    ).findings
    assert finding.repro_confirmed, finding.repro.read_text()
    result = opparity.check(aborts, X, reference=torch.clone, checks=["forward"], shrink=False, **options)
    assert [(f.status, f.repro_confirmed) for f in result.findings] == [("crash", True)] and "SIGABRT" in str(result)


def test_the_repro_of_a_bias_over_several_draws_runs():
    def norm(x, *args, **kwargs):
        if args or kwargs or x.size < 2:
            raise NotImplementedError
        return (mx.linalg.norm(x.astype(mx.float32).flatten()) * 1.02).astype(x.dtype)

    result = opparity.check_op(
        "linalg.vector_norm", norm, target="mlx", dtypes=["bfloat16"], checks=["forward"], cases=60, shrink=False
    )
    assert any("draws of this call" in each.message and each.repro_confirmed for each in result.findings), result


def broken_by_an_error(x):
    import os

    if os.environ.pop("BROKEN", None):
        os.abort()
    if x.shape[0] > 2:
        os.environ["BROKEN"] = "yes"
        raise NotImplementedError
    return x


def test_a_call_is_not_blamed_for_a_death_that_an_earlier_error_caused(other_python):
    options = {"target": "mlx", "target_options": {"python": other_python}, "checks": ["forward"]}
    result = opparity.check(broken_by_an_error, X[:2], reference=torch.clone, vary=["sizes"], **options)
    assert not result.findings and result.counts["unsupported"] and result.counts["pass"], result


def test_an_interpreter_without_the_framework_is_named():
    with pytest.raises(opparity.UsageError, match=r"does not load in .*No module named 'oneflow'"):
        opparity.check_op("abs", target="oneflow", target_options={"python": sys.executable})
    with pytest.raises(opparity.UsageError, match="no program"):
        opparity.check_op("abs", target="oneflow", target_options={"python": "/no/such/python"})


@pytest.mark.skipif(not ONEFLOW["python"], reason="make test-oneflow installs it")
@pytest.mark.parametrize("target", ["oneflow", "oneflow:graph"])
def test_oneflow(target):
    assert opparity.check_op("F.relu", target=target, target_options=ONEFLOW, cases=12).ok
    result = opparity.check_op("floor_divide", target=target, target_options=ONEFLOW, dtypes=["int32"], cases=24)
    assert any(
        finding.repro_confirmed and "torch" not in finding.repro.read_text().partition("\n")[2]
        for finding in result.findings
    )
