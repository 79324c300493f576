"""Sharded against local, on real gloo ranks."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

import opparity
from opparity._checks import subject as subjects
from opparity._checks.reference import CallConvention, LiveReference
from opparity._core.errors import UsageError
from opparity._explain.sharding import first_astray
from opparity._pipeline import findings
from opparity._targets import registry
from opparity._targets.dtensor.spmd import exact_summand

pytestmark = pytest.mark.slow

pytest.importorskip("cloudpickle")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def unconfirmed(monkeypatch):
    """Running a repro costs seconds, so only some tests do."""
    monkeypatch.setattr(findings, "confirm", lambda *_: "not run")


def sharded(subject, *inputs, mesh="2", checks=None, **options):
    return opparity.check(subject, *inputs, checks=checks, target=f"dtensor:{mesh}", target_options=options)


def assert_all_pass(result, least=1):
    assert result.ok, result
    assert result.counts["pass"] == sum(result.counts.values()) >= least, result


def children(pid):
    return [int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64])
@pytest.mark.parametrize("count", [2, 3, 4])
def test_summands_add_exactly_in_any_order(dtype, count):
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        odd = [info.max, info.min, info.tiny, info.tiny * info.eps, 0, torch.inf, 2 - info.eps]
        values = torch.cat([torch.randn(200, dtype=torch.float64), torch.tensor(odd, dtype=torch.float64)]).to(dtype)
    else:
        values = torch.cat([torch.randint(-99, 99, (200,)), torch.tensor([2**63 - 1, -(2**63), 2**53 + 1])])
    summands = [exact_summand(values, index, count, both_signs=True) for index in range(count)]
    assert all(torch.equal(sum(order), values) for order in itertools.permutations(summands))
    assert all((summand != 0).float().mean() > 0.9 for summand in summands)
    assert (summands[0].sign() == -values.sign()).any()


def test_every_placement_on_a_line_with_uneven_and_empty_shards():
    # Each tensor is replicated, partial or split on either axis, forward and backward.
    assert_all_pass(sharded(lambda x, y: (x @ y).relu(), torch.randn(3, 5), torch.randn(5, 1)), least=2 * 15)


def test_every_placement_on_a_grid():
    assert_all_pass(sharded(lambda x: x.sum(0).exp(), torch.randn(3, 5), mesh="2x2"), least=2 * 15)


def test_cross_entropy_with_batch_and_classes_split():
    placements = [(Shard(0), Shard(1)), "(Shard(0), Replicate())"]
    logits, labels = torch.randn(4, 7), torch.tensor([0, 6, 3, 3])
    assert_all_pass(sharded(F.cross_entropy, logits, labels, mesh="2x2", placements=placements))


@pytest.mark.upstream
def test_the_mean_over_a_split_batch_with_ignored_targets_is_caught():
    logits, labels = torch.randn(4, 3), torch.tensor([0, -100, 1, 2])
    (finding,) = sharded(F.cross_entropy, logits, labels, checks=["forward"], placements={"x": "Shard(0)"}).findings
    assert "x is Shard(0)" in finding.trigger
    assert finding.repro_confirmed
    assert "opparity" not in finding.repro.read_text()


def test_a_split_tensor_is_updated_in_place_by_a_replicated_one(unconfirmed):
    inputs = torch.randn(5, 3), torch.randn(5, 3, requires_grad=True)
    assert_all_pass(sharded(lambda x, y: x.add_(y), *inputs, placements=["Shard(0)"]))

    def forgets(x, y):
        return x + y if isinstance(x, DTensor) else x.add_(y).clone()

    (finding,) = sharded(forgets, *inputs, checks=["mutation"], placements=["Shard(0)"]).findings
    assert finding.message.startswith("x after the call")


def test_factories_keep_dtype_mesh_and_placement():
    def place(tensor):
        return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None

    def factories(x):
        made = [torch.zeros_like(x), torch.full_like(x, 3), x.new_ones(x.shape), x.new_full(x.shape, 2)]
        return made, [place(tensor) == place(x) for tensor in made], x.new_tensor([1, 2])

    assert_all_pass(sharded(factories, torch.randn(4, 6).half(), checks=["forward"], placements=["Shard(1)"]))


def test_a_classifier_that_samples_its_split_class_rows():
    class Sampled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(5001, 8))

        def forward(self, features, rows, labels):
            return F.cross_entropy(features @ self.weight.index_select(0, rows).T, labels)

    inputs = torch.randn(4, 8), torch.tensor([3, 2500, 2501, 5000, 17]), torch.tensor([0, 3, 2, 1])
    assert_all_pass(sharded(Sampled(), *inputs, checks=["forward", "gradient"], placements={"weight": "Shard(0)"}), 5)


def test_two_pipeline_stages_over_500_steps():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    class Regression(nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = nn.ModuleList([nn.Sequential(nn.Linear(3, 4), nn.Tanh()), nn.Linear(4, 1)])
            self.register_buffer("x", torch.randn(500, 3))
            self.register_buffer("y", torch.randn(500, 1))

        def forward(self):
            return F.mse_loss(self.stages[1](self.stages[0](self.x)), self.y)

    def pipeline(model, mesh):
        rank = mesh.get_local_rank()
        stage = PipelineStage(model.stages[rank], rank, 2, torch.device("cpu"), group=mesh.get_group())
        schedule = ScheduleGPipe(stage, n_microbatches=500, loss_fn=F.mse_loss)

        def step():
            losses = []
            schedule.step(model.x) if rank == 0 else schedule.step(target=model.y, losses=losses)
            return torch.stack(losses).mean() if losses else None

        return step

    assert_all_pass(sharded(Regression(), checks=["gradient"], plan=pipeline))


def test_tensor_parallelism_passes_and_a_bias_added_on_every_rank_does_not():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def right(module, mesh):
        return parallelize_module(module, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    def wrong(module, mesh):
        def forward(x):
            own = slice(3 * mesh.get_local_rank(), 3 * mesh.get_local_rank() + 3)
            total = F.linear(module[1](module[0](x))[:, own], module[2].weight[:, own], module[2].bias).detach()
            torch.distributed.all_reduce(total)
            return total

        return forward

    model, x = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 3)), torch.randn(2, 4)
    assert_all_pass(sharded(model, x, checks=["forward", "gradient"], plan=right), least=5)
    (finding,) = sharded(model, x, checks=["forward"], plan=wrong).findings
    assert finding.repro_confirmed


def test_the_repro_of_a_plan_for_a_function_ends_with_the_users_code():
    def plan(function, mesh):
        return lambda x: function(x) + 1

    (finding,) = sharded(torch.sin, torch.ones(1), checks=["forward"], plan=plan).findings
    assert finding.repro_confirmed
    assert "\ndef " not in finding.repro.read_text().partition("\nsubject = torch.sin")[2].replace("def fn", "")


def test_ranks_that_disagree_are_a_finding(unconfirmed):
    def own_rank(x):
        return x + (dist.get_rank() if isinstance(x, DTensor) else 0)

    (finding,) = sharded(own_rank, torch.ones(1), checks=["forward"], placements=["Replicate()"]).findings
    assert "ranks disagree" in finding.message


def test_a_missing_sharding_rule_is_unsupported():
    @torch.library.custom_op("opparity_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    doubled.register_fake(torch.empty_like)
    result = sharded(doubled, torch.ones(3), checks=["forward"])
    assert result.status == "unsupported"
    assert "no sharding rule for opparity_tests.doubled" in str(result)


@pytest.mark.parametrize(
    ("trouble", "status", "words"),
    [
        (lambda: 1 / 0, "fail", "ZeroDivisionError: on rank 1"),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "crash", "rank 1 died of SIGSEGV"),
        (lambda: threading.Event().wait(), "timeout", "did not finish"),
    ],
)
def test_trouble_on_one_rank_is_a_finding_and_leaves_no_process(trouble, status, words, unconfirmed):
    def subject(x):
        if isinstance(x, DTensor) and x.placements[0].is_shard() and dist.get_rank() == 1:
            trouble()
        return x.neg()

    before = children(os.getpid())
    limit = 0.5 if status == "timeout" else None
    result = sharded(subject, torch.ones(1), checks=["forward"], placements=["Shard(0)"], timeout=limit)
    (finding,) = result.findings
    assert finding.status == status
    assert words in finding.message
    assert children(os.getpid()) == before


def test_shards_need_not_agree_on_a_storage_offset():
    result = opparity.check_op("view_chain", target="dtensor:2", dtypes=["float32"], checks=["forward"], cases=12)
    assert result.status == "unsupported", result
    assert any("storage offset of its own" in note for note in result.notes)


@pytest.mark.skipif(sys.platform != "linux", reason="only forked ranks inherit the rule")
def test_a_slow_search_for_placements_is_no_hang():
    @torch.library.custom_op("opparity_tests::pondered", mutates_args=())
    def pondered(x: torch.Tensor) -> torch.Tensor:
        return x.neg()

    pondered.register_fake(torch.empty_like)
    register_sharding(torch.ops.opparity_tests.pondered.default)(lambda x: time.sleep(600))

    def subject(x):
        return torch.ops.opparity_tests.pondered(x)

    result = sharded(subject, torch.ones(2), checks=["forward"], placements=["Shard(0)"], timeout=3)
    assert result.status == "unsupported", result
    assert any("still choosing placements" in note for note in result.notes)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_unguarded_script_that_is_killed_takes_its_ranks_along(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import pathlib, torch, opparity\n"
        f"stuck = pathlib.Path({str(tmp_path / 'stuck')!r})\n"
        "subject = lambda x: x + 1 if type(x) is torch.Tensor else (stuck.touch(), 9 ** 9**99)\n"
        "opparity.check(subject, torch.ones(2), target='dtensor:2')\n"
    )
    with subprocess.Popen([sys.executable, script], env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        while not (tmp_path / "stuck").exists() and process.poll() is None:
            time.sleep(0.05)
        ranks = children(process.pid)
        process.kill()
    deadline = time.monotonic() + 10
    while any(map(is_running, ranks)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(ranks) == 2
    assert not any(map(is_running, ranks))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mesh": "two"}, "such as dtensor:2"),
        ({"mesh": "9x9"}, "81 ranks"),
        ({"placements": ["Shard(2)"]}, "cannot be Shard"),
        ({"placements": ["Split(0)"]}, "must be one of"),
        ({"placements": ["Shard(0)"], "mesh": "2x2"}, "2 axes"),
        ({"placements": {"w": "Shard(0)"}}, "Unknown tensor"),
        ({"plan": "missing.py:plan"}, "could not be loaded"),
        ({"timeout": -1}, "positive number"),
    ],
)
def test_wrong_options_are_named(options, words):
    with pytest.raises(UsageError, match=words):
        sharded(torch.neg, torch.ones(2, 2), **options)


def test_a_collective_that_one_call_leaves_behind_is_not_blamed_on_the_next(unconfirmed):
    def subject(x):
        if isinstance(x, DTensor) and x.placements[0].is_shard():
            if dist.get_rank() == 0:
                dist.all_reduce(torch.ones(1000), async_op=True)
            raise NotImplementedError("shards are declined")
        return x.neg()

    result = sharded(subject, torch.ones(4), checks=["forward"])
    assert result.status == "inconclusive", result
    assert (result.counts["unsupported"], result.counts["pass"]) == (1, 1)


@torch.library.custom_op("opparity_tests::squared", mutates_args=())
def squared(x: torch.Tensor) -> torch.Tensor:
    return x * x


squared.register_fake(torch.empty_like)


@register_sharding(torch.ops.opparity_tests.squared.default)
def as_if_linear(x):
    return [([Partial()], [Partial()]), ([Replicate()], [Replicate()])]


def test_the_call_whose_rule_is_wrong_is_named_and_not_those_that_inherit_its_result():
    subject = subjects.for_inputs(lambda x: squared(x.neg()).exp().sum(), (torch.rand(4),), {}, None, 0, "subject")
    target = registry.create("dtensor:2", {}, "cpu")
    with contextlib.closing(target):
        found = [
            first_astray(
                subject, LiveReference(subject, replace(subject.case, placement={"x": where}), CallConvention()), target
            )
            for where in ("Partial()", "Shard(0)")
        ]
    assert found == [("opparity_tests::squared", "squared"), None]


@pytest.mark.upstream
def test_a_composite_names_the_sharding_rule_that_its_fault_comes_from(unconfirmed):
    (finding,) = opparity.check_op("F.cross_entropy", target="dtensor:2", cases=12, seed=50).findings
    assert finding.message.endswith("it comes from aten::nll_loss_forward")
