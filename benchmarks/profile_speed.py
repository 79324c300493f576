"""The profiler's own speed: from recording to a table, and reading a trace that grows tenfold."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import torch

import opparity
from opparity._profile import traces
from opparity._profile.views import table


def small_operators(count):
    x = torch.ones(8, 8)
    for _ in range(count // 4):
        (x @ x + x).relu().t()


def ours():
    with opparity.profile() as p:
        small_operators(100_000)
    return p.table()


def pytorchs():
    with torch.profiler.profile(record_shapes=True) as p:
        small_operators(100_000)
    return p.key_averages().table()


def cpu_seconds(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def write_traces(small, large):
    """A real trace, and the same ten times over, end to end."""
    with torch.profiler.profile(record_shapes=True) as p:
        small_operators(5000)
    p.export_chrome_trace(str(small))
    events = [event for event in json.loads(small.read_text())["traceEvents"] if event.get("cat") == "cpu_op"]
    length = max(event["ts"] + event["dur"] for event in events) - min(event["ts"] for event in events) + 1
    for path, copies in ((small, 1), (large, 10)):
        shifted = [event | {"ts": round(event["ts"] + n * length, 3)} for n in range(copies) for event in events]
        path.write_text(json.dumps({"traceEvents": shifted}))


def read(path):
    return table.render(traces.read(path), table.View())


def main():
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.json"), Path(folder, "large.json")
        write_traces(small, large)
        read(small)
        pairs = [(sum(cpu_seconds(read, small) for _ in range(3)) / 3, cpu_seconds(read, large)) for _ in range(5)]
        ratios = [more / less for less, more in pairs]
        print(
            f"Reading {large.stat().st_size / 1e6:.0f} MB: {min(more for _, more in pairs):.2f} CPU s, "
            f"{statistics.median(ratios):.1f} times a tenth of it ({min(ratios):.1f} to {max(ratios):.1f})"
        )
    for name, work in (("opparity.profile", ours), ("torch.profiler", pytorchs)):
        print(f"100,000 operators to a table, {name}: {cpu_seconds(work):.1f} CPU s")


if __name__ == "__main__":
    main()
