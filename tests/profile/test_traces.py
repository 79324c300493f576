"""Saved traces, and the `profile` command."""

import csv
import gzip
import io
import json
import sqlite3
from html.parser import HTMLParser

import pytest
import torch
from torch import nn
from trace_files import event, launch, write_export

import opparity
from opparity import _torch_private as private
from opparity._cli.main import app
from opparity._profile import traces
from opparity._profile.traces.timeline import composites

HOSTILE = '=1+1<script>alert("x")</script>\x1b[2J'
PRODUCT = {"Input_Dims": [[8, 4], [4, 2]], "Input_type": ["c10::Half"] * 2}
EVALUATE = "autograd::engine::evaluate_function: "
EVENTS = [
    event("user_annotation", "step", 0, 100),
    event("python_function", f"nn.Module: {HOSTILE}", 1, 50),
    event("python_function", "train.py(12): forward", 2, 40),
    event("python_function", "torch/nn/functional.py(5): linear", 3, 30),
    event("cpu_op", "aten::matmul", 10, 20, Sequence_number=4),
    event("cpu_op", "aten::mm", 11, 18, Sequence_number=4, **PRODUCT),
    event("cpu_op", "aten::copy_", 12, 2, Input_Dims=[[8], [8]], Input_type=["float"] * 2),
    *launch("Memcpy DtoD", 13, 0.25, 1, category="gpu_memcpy"),
    *launch("sm90_xmma_gemm", 20, 3, 2),
    *launch("split_k_reduce", 22, 1, 3),
    event("cpu_op", "triton_poi_fused_0", 60, 5),
    *launch("triton_poi_fused_0", 61, 2, 4),
    *launch(HOSTILE, 70, 5, 5),
    event("kernel", "launched_before_the_trace", 0, 6, correlation=99),
    event("cpu_op", f"{EVALUATE}MmBackward0", 80, 10, tid=2, Sequence_number=4),
    event("cpu_op", "aten::mm", 81, 8, tid=2, **PRODUCT),
    *launch("Cijk_MI16x16", 82, 4, 6, tid=2),
]
TEXT = json.dumps({"schemaVersion": 1, "traceEvents": EVENTS[::-1]}, indent=1)


@pytest.fixture
def trace(tmp_path):
    (path := tmp_path / "trace.json").write_text(TEXT)
    return path


@pytest.fixture
def profile(capfd):
    """The command's stdout, in this process."""

    def run(*arguments):
        app(["profile", *map(str, arguments)], standalone_mode=False)
        return capfd.readouterr().out

    return run


def summary(path):
    return [(row.op, row.direction, row.flops, row.bytes, row.device_ns) for row in traces.read(path)]


def test_a_real_trace_gives_the_rows_of_the_live_profile(tmp_path):
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1, groups=2), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Flatten(2), nn.LayerNorm(36), nn.Dropout()),
        *(nn.TransformerEncoderLayer(36, 2, 8, batch_first=True, dropout=0), nn.Flatten(), nn.Linear(144, 3)),
    )
    x, target = torch.randn(2, 2, 6, 6), torch.tensor([0, 2])

    def step():
        with torch.autocast("cpu"):
            loss = nn.functional.cross_entropy(model(x) * 2, target)
        torch.autograd.grad(loss, list(model.parameters()))

    def work(rows):
        # Under a dispatch mode, `linear` adds its bias out of place.
        return [
            (row.op.rstrip("_"), row.direction, row.flops, row.forward and rows[row.forward].op.rstrip("_"), row.bytes)
            for row in rows
            if row.flops != 0
        ]

    with opparity.profile() as live:
        step()
    with torch.profiler.profile(record_shapes=True, with_stack=True) as saved:
        step()
    saved.export_chrome_trace(str(tmp_path / "step.json.gz"))
    rows = traces.read(tmp_path / "step.json.gz")
    assert work(rows) == work(live.rows)
    assert next(row.module for row in rows if row.op == "aten::convolution_backward") == "Sequential_0.Conv2d_0"


def test_the_list_of_composites_is_pytorchs():
    def is_composite(name):
        packet = getattr(torch.ops.aten, name.removeprefix("aten::"), None)
        return packet is not None and any(
            private.is_composite(getattr(packet, overload)) for overload in packet.overloads()
        )

    # The list is torch 2.13's. A later release removes some operators, and gives others kernels of their own.
    others = [name for name in composites() if not is_composite(name)]
    assert len(others) <= (0 if torch.__version__ < (2, 14) else 0.05 * len(composites())), others
    assert {"aten::linear", "aten::conv2d", "aten::scaled_dot_product_attention"} < composites()


def test_each_kernel_belongs_to_one_row(trace):
    assert summary(trace) == [
        ("(no operator)", "forward", None, None, 6000),
        ("aten::mm", "forward", 128, 112, 4000),
        ("triton_poi_fused_0", "forward", None, None, 2000),
        ("(no operator)", "forward", None, None, 5000),
        ("aten::mm", "backward", 128, 112, 4000),
    ]
    _, forward, _, _, backward = traces.read(trace)
    assert (forward.transfer_ns, forward.host_ns) == (250, 18_000)
    assert (backward.forward, backward.module, backward.source, backward.layer) == (
        1,
        HOSTILE,
        "train.py:12",
        ("step",),
    )


def test_flows_settle_a_sequence_number_that_two_threads_share(tmp_path):
    events = [event("cpu_op", "aten::mm", tid, 1, tid, Sequence_number=4) for tid in (1, 2)]
    events += [event("cpu_op", "MmBackward0", 5, 4, 3, Sequence_number=4), event("cpu_op", "aten::mm", 6, 1, 3)]
    flow = {"cat": "fwdbwd", "id": 1, "pid": 7}
    events += [flow | {"ph": "s", "tid": 1, "ts": 1}, flow | {"ph": "f", "tid": 3, "ts": 5}]
    (tmp_path / "trace").write_text(json.dumps(events))
    assert traces.read(tmp_path / "trace")[2].forward == 0


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(TEXT.encode()),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode().replace(b"split_k", b"split\xff"),
        TEXT.replace('"stream"', '"memory bandwidth (GB/s)": inf, "stream"').encode(),
        json.dumps(EVENTS).encode(),
    ],
    ids=["gzip", "bom", "utf-16", "stray byte", "infinite rate", "bare list"],
)
def test_the_content_decides_how_a_file_is_read(trace, saved):
    expected = summary(trace)
    trace.write_bytes(saved)
    assert summary(trace) == expected


def test_an_export_with_emit_nvtx_ranges(tmp_path):
    ranges = [
        (1, 0, None, "epoch"),
        (1, 10, 40, "aten::linear, seq = 3, op_id = 1, sizes = [[8, 4], [2, 4], []], input_op_ids = [(0,0)]"),
        (1, 12, 38, "aten::mm, seq = 3, op_id = 2, sizes = [[8, 4], [4, 2]], input_op_ids = [(0,0), (1,0)]"),
        (1, 50, 90, f"{EVALUATE}MmBackward0, seq = 3, op_id = 3"),
        (1, 55, 60, "aten::mm, op_id = 4"),
        (2, 10, 40, "aten::relu, op_id = 1"),
    ]
    kernels = [(1, 20, 1, 700, "gemm"), (2, 20, 1, 30, "relu"), (1, 56, 2, 900, "gemm"), (1, None, 3, 5, "early")]
    path = write_export(tmp_path / "a ?#%.sqlite", ranges, kernels)
    before = path.read_bytes()
    assert summary(path) == [
        ("aten::relu", "forward", None, None, 30),
        ("aten::mm", "forward", 128, None, 700),
        ("aten::mm", "backward", None, None, 900),
        ("(no operator)", "forward", None, None, 5),
    ]
    assert [(row.forward, row.layer) for row in traces.read(path)[1:3]] == [(None, ("epoch",)), (1, ("epoch",))]
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (gzip.compress(b" \n"), "is empty"),
        (TEXT.encode()[:-900], "truncated"),
        (gzip.compress(TEXT.encode())[:-40], "truncated"),
        (b"\x1f\x8b" + bytes(40), "damaged"),
        (TEXT.replace('"ph":', "ph:", 1).encode(), "not valid JSON"),
        (b"\x89PNG\r\n", "not a trace"),
        (b'{"cells": []}', "no operators or kernels"),
        (b"[1]", "Event 1"),
        (b'[{"ph": "X", "cat": "cpu_op", "name": "aten::mm"}]', "it has no 'ts'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_trace_names_the_cause(trace, content, cause):
    trace.write_bytes(content)
    with pytest.raises(opparity.UsageError, match=cause):
        traces.read(trace)


def test_an_unreadable_export_names_the_cause(tmp_path):
    cut = write_export(tmp_path / "cut", [(1, n, n + 1, "aten::add") for n in range(999)], [])
    cut.write_bytes(cut.read_bytes()[:9000])
    sqlite3.connect(tmp_path / "other").execute("CREATE TABLE people (name)").connection.close()
    write_export(tmp_path / "idle", [], [])
    causes = {"cut": "truncated", "other": "not an Nsight", "idle": "no operators", "a.nsys-rep": "nsys export"}
    for name, cause in causes.items():
        with pytest.raises(opparity.UsageError, match=cause):
            traces.read(tmp_path / name)


@pytest.mark.parametrize("by", ["call", "op", "module", "kernel"])
def test_every_grouping_has_the_same_totals(profile, trace, by):
    report = json.loads(profile(trace, "--by", by, "--json"))
    assert all({"op", "direction", "calls", "flops", "bytes", "host_ns", "device_ns"} < set(r) for r in report["rows"])
    assert [sum(row[field] or 0 for row in report["rows"]) for field in ("device_ns", "flops")] == [21_000, 256]
    assert report["modelled"] == pytest.approx(8250 / 21_250)
    assert len(list(csv.DictReader(io.StringIO(profile(trace, "--by", by, "--csv"))))) == len(report["rows"])


def test_pyprofs_columns(profile, trace):
    every = "idx,seq,altseq,tid,layer,trace,dir,sub,mod,op,kernel,params,sil,tc,device,stream,grid,block,flops,bytes"
    lines = list(csv.reader(io.StringIO(profile(trace, "-c", every, "--csv"))))
    assert lines[2][:8] == ["2", "4", "", "1", "step", "train.py:12", "fprop", "0"]
    assert lines[2][9:14] == ["aten::mm", "sm90_xmma_gemm", "float16[8,4], float16[4,2]", "3000", "1"]
    assert lines[2][14:] == ["0", "3", "2,1,1", "64,1,1", "128", "112"]
    assert (lines[3][7], lines[3][13], lines[3][18], lines[6][6], lines[6][13]) == ("1", "0", "", "bprop", "1")
    assert max(map(len, profile(trace, "-c", "idx,mod,kernel,sil", "-w", 44).splitlines())) == 44


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags += [tag, *(name for name, _ in attributes)]

    def handle_data(self, data):
        self.text += data


def test_names_from_a_trace_stay_text(profile, trace, tmp_path):
    shown = profile(trace, "--by", "kernel", "--html", tmp_path / "p.html", "--peak-tflops", 1, "--peak-gbps", 50)
    assert "\x1b" not in shown
    assert "'=1+1" in profile(trace, "--by", "kernel", "--csv")
    page = Page((tmp_path / "p.html").read_text())
    assert HOSTILE in page.text and "1 TFLOP/s and 50 GB/s" in page.text
    assert (page.tags.count("circle"), page.tags.count("polyline")) == (2, 1)
    assert not {"script", "src", "href"} & set(page.tags)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--by", "ops"], "Did you mean op"),
        (["-c", "idx,kernal"], "Did you mean kernel"),
        (["--json", "--csv"], "does not go with"),
        (["--nvtx"], "for a .py script"),
        (["--peak-gbps", "nan", "--html", "p.html"], "positive number"),
        (["--peak-gbps", "5"], "Add --html"),
        (["--html", "no/such/p.html"], "cannot be written"),
        (["--html", "trace.json"], "would overwrite"),
    ],
)
def test_wrong_usage_is_refused_before_the_run(profile, trace, monkeypatch, arguments, message):
    monkeypatch.chdir(trace.parent)
    with pytest.raises(opparity.UsageError, match=message):
        profile(trace, *arguments)


def test_a_trace_is_read_without_torch(command, trace):
    run = command("profile", trace, "--html", "page.html", PYTHONPROFILEIMPORTTIME="1")
    assert run.returncode == 0 and "Kernels: 6 in 21,000 ns" in run.stdout
    assert not [line for line in run.stderr.splitlines() if line.endswith(" torch")]


@pytest.mark.slow
def test_a_script_runs_as_main_and_keeps_its_rows_when_it_fails(command, tmp_path):
    (tmp_path / "sizes.py").write_text("WIDTH = 3")
    (tmp_path / "train.py").write_text(
        "import os, sys, torch, sizes\n"
        "if __name__ == '__main__':\n"
        "    print('noise'); os.chdir('/')\n"
        "    x = torch.ones(int(sys.argv[2]), sizes.WIDTH); x @ x.t()\n"
        "    raise KeyError('late')\n"
    )
    run = command("profile", "train.py", "--json", "--html", "page.html", "--", "--rows", 5)
    assert {row["op"]: row["flops"] for row in json.loads(run.stdout)["rows"]}["aten::mm"] == 2 * 5 * 3 * 5
    assert run.returncode == 2 and "noise" in run.stderr and "train.py raised KeyError" in run.stderr
    assert "measured on this machine (cpu, float32)" in (tmp_path / "page.html").read_text()
