"""`opparity check --bench`."""

import json

import pytest
import torch

from opparity._catalog import lookup
from opparity._checks import subject
from opparity._core.settings import Settings
from opparity._core.vocabulary import Status
from opparity._pipeline import timing
from opparity._pipeline.context import RunContext
from opparity._pipeline.executors import InProcessExecutor
from opparity._pipeline.sources import Source
from opparity._report import timings

pytestmark = pytest.mark.slow


def measure(live, **settings):
    return timing.measure("kernel", Source(live=live), Status.PASS, InProcessExecutor(RunContext(Settings(**settings))))


def test_a_generated_call_is_large_and_is_one_that_the_kernel_takes():
    def slow(x):
        if x.dtype == torch.float32:
            raise NotImplementedError
        return [x.sin() for _ in range(20)][-1]

    result = measure(subject.for_op(lookup.find("sin"), slow))
    assert "float16" in result.call and result.speedup < 0.5
    assert f"{result.speedup:.3g}x" in timings.table([result])


def test_a_kernel_that_is_wrong_only_at_the_timed_size_gets_no_figure():
    result = measure(subject.for_op(lookup.find("sin"), lambda x: x.sin() if x.numel() < 100_000 else x))
    assert (result.status, result.subject_ns, result.speedup) == (Status.FAIL, None, None)


def test_a_reference_in_numpy_is_timed_as_it_ran():
    np = pytest.importorskip("numpy")
    result = measure(subject.for_inputs(torch.exp, [torch.ones(9)], {}, lambda x: np.exp(x.astype(float)), 0))
    assert result.speedup and "the reference ran on cpu in float64" in result.note


def test_only_the_right_kernel_has_a_speed_up(command, tmp_path):
    shared = "import torch\nmake_inputs = lambda: [torch.randn(200, 50)]\n"
    shared += "reference = lambda x: torch.stack([row.sum() for row in x])\n"
    (tmp_path / "right.py").write_text(f"{shared}fn = lambda x: x.sum(1)")
    (tmp_path / "wrong.py").write_text(f"{shared}fn = lambda x: x[:, 1:].sum(1)")
    run = command(
        "check", "right.py", "wrong.py", "--bench", "--json", "--check", "forward", "--no-shrink", "--jobs", 1
    )
    right, wrong = json.loads(run.stdout)["bench"]
    assert (right["op"], right["status"]) == ("right.py", "pass") and right["speedup"] > 2
    assert (wrong["status"], wrong["subject_ns"], wrong["speedup"], run.returncode) == ("fail", None, None, 1)
    assert "speed-up" in run.stderr
