"""Phases, the tree of modules, memory, warm-up steps, and two profiles side by side."""

import json
import sqlite3

import pytest
import torch
from torch import nn
from two_models import IDS, Original

import opparity
from opparity._profile import traces
from opparity._profile.rows import Row
from opparity._profile.totals import By, overall, totals
from opparity._profile.views import table


@pytest.fixture(scope="module")
def trained():
    model = Original()
    optimiser = torch.optim.AdamW(model.parameters())
    with opparity.profile(model) as profile:
        for (ids,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(IDS.repeat(3, 1)), 2):
            optimiser.zero_grad()
            model(ids).square().mean().backward()
            optimiser.step()
    return profile


def first_column(text):
    return [line[: text.index("  calls")].rstrip() for line in text.partition("\n\n")[0].splitlines()[1:]]


def test_phases_name_the_optimiser(trained):
    assert {total.phase for total in totals(trained.rows, By.PHASE)} == {
        "forward",
        "backward",
        "data",
        "optimiser (AdamW)",
    }
    assert "(optimiser (AdamW))" in trained.table("module") and "Phases: " in trained.table()


def test_the_tree_rolls_up_by_depth_and_class(trained):
    assert first_column(trained.table("tree"))[:4] == ["tokens", "layers.*", "  norm", "  query"]
    assert "  norm" not in first_column(trained.table("tree", depth=1))
    layers = next(total for total in totals(trained.rows, By.TREE) if total.module == "layers.*")
    assert (
        layers.ns
        == sum(row.ns for row in trained.rows if (row.module or "").startswith("layers"))
        > layers.backward_ns
        > 0
    )
    assert {"Linear", "LayerNorm", "Layer"} <= {total.module for total in totals(trained.rows, By.CLASS)}
    assert len(first_column(trained.table(rows=3))) == 3 and "more rows are left out" in trained.table(rows=3)


def test_warm_up_steps_are_skipped(trained):
    def embeddings(skip):
        return next(
            line.split()[2] for line in trained.table(skip=skip).splitlines() if line.startswith("aten::embedding ")
        )

    assert [embeddings(skip) for skip in range(3)] == ["3", "2", "1"]
    with pytest.raises(opparity.UsageError, match="9 steps cannot be skipped"):
        trained.table(skip=9)


def test_memory_allocated_and_at_peak():
    x = torch.ones(1000)
    with opparity.profile() as profile:
        y = x.exp()
        z = y.view(10, 100).double().sin_()
        del y, z
        x.neg()
    assert [(row.allocated, row.peak) for row in profile.rows] == [
        (4000, 4000),
        (0, 4000),
        (8000, 12000),
        (0, 12000),
        (4000, 4000),
    ]


@pytest.mark.slow
def test_two_profiles_side_by_side(command, tmp_path):
    for name, activation in (("old", "relu"), ("new", "tanh")):
        (tmp_path / f"{name}.py").write_text(f"import torch\ntorch.ones(4).{activation}()\n")
    rows = json.loads(command("profile", "new.py", "--against", "old.py", "--json").stdout)["rows"]
    assert {row["op"]: (row["calls_before"], row["calls"]) for row in rows} == {
        "aten::ones": (1, 1),
        "aten::relu": (1, 0),
        "aten::tanh": (0, 1),
    }
    with opparity.profile() as before:
        nn.ReLU()(torch.ones(4))
    with opparity.profile() as after:
        torch.ones(4)
    assert "gone" in after.against(before)


def test_a_device_without_kernel_times_gets_no_rates():
    rows = [Row("aten::mm", flops=10**9, bytes=10**6, host_ns=1000, device="mps")]
    assert overall(rows).flops_per_s is None and "no kernel times for mps" in table.render(rows, table.View())


def test_cuda_graphs_are_counted_and_other_activity_is_named(tmp_path):
    with sqlite3.connect(path := tmp_path / "trace.sqlite") as database:
        database.executescript("""
            CREATE TABLE StringIds (id, value);
            CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE (start, end, deviceId, streamId, correlationId, globalPid);
            INSERT INTO CUPTI_ACTIVITY_KIND_GRAPH_TRACE VALUES (10, 510, 0, 7, 1, 0), (600, 900, 0, 7, 2, 0);
            CREATE TABLE CUPTI_ACTIVITY_KIND_MEM_DECOMPRESS (start);
            INSERT INTO CUPTI_ACTIVITY_KIND_MEM_DECOMPRESS VALUES (1);
        """)
    notes = []
    rows = traces.read(path, notes.append)
    assert overall(rows).device_ns == 800 and notes == ["Other device activity is not counted: 1 of MEM_DECOMPRESS."]
    assert "2 launches in 800 ns, which cannot be split" in table.render(rows, table.View())
