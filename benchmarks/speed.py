"""How fast sweeps are, as ratios to a baseline in the same run. `python benchmarks/speed.py --help`."""

import argparse
import contextlib
import ctypes
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

# The first few are the default, so each is of another family.
OPERATORS = ("remainder", "nn.functional.softmax", "sum", "nn.functional.avg_pool2d", "tanh", "gather", "matmul")
OPERATORS += ("nn.functional.layer_norm", "cat", "cumsum", "nn.functional.mse_loss", "nn.functional.conv2d")
_PR_SET_CHILD_SUBREAPER = 36


class Cost(NamedTuple):
    cpu: float
    wall: float
    memory: int
    """The peak of the process that was started, in KiB."""
    output: str


def measure(*arguments):
    """Runs Python with an empty temporary folder, which holds every compile cache."""
    environment = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
    environment |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with tempfile.TemporaryDirectory() as cold, tempfile.TemporaryFile("w+") as output:
        before, began = _children_seconds(), time.monotonic()
        line = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(line, stdout=output, env=environment | {"TMPDIR": cold})
        _, status, usage = os.wait4(process.pid, 0)
        wall, process.returncode = time.monotonic() - began, os.waitstatus_to_exitcode(status)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        output.seek(0)
        printed = output.read()
        if process.returncode not in (0, 1) or not printed:
            sys.exit(f"{' '.join(line)} failed.")
        return Cost(_children_seconds() - before, wall, usage.ru_maxrss, printed)


def _children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def arm(name, *arguments):
    return json.loads(measure(Path(__file__).with_name("speed_arms.py"), name, *arguments).output.splitlines()[-1])


def check(operators, *options):
    return measure("-m", "opparity", "check", *operators, "--check", "forward", "--no-shrink", "--json", *options)


def show(what, ratio, target, detail):
    print(f"{what:52}{ratio:8.2f}x  {target:18}{detail}", flush=True)


def graphs(target, options, signatures, cases):
    operators = OPERATORS[: options.operators]
    ours, theirs = arm("batched", target, *operators), arm("singly", target, options.every, *operators)
    mine, first = ours["seconds"] / ours["signatures"], theirs["seconds"] / theirs["signatures"]
    draws, again = ours["cases"] / ours["signatures"], theirs["again"] / theirs["signatures"]
    detail = f"{mine:.3f} s each of {ours['signatures']}, against {first:.3f} s each of {theirs['signatures']}"
    show(f"{target}: distinct signatures a second", first / mine, signatures, detail)
    show(f"{target}: cases a second", draws * first / mine, cases, f"{ours['cases']} cases")
    whole = first + (draws - 1) * again
    show(f"{target}: cases, if the baseline's caches hit", whole / mine, "", f"a repeat costs it {again:.3f} s")
    for name, costs in (("batched", ours), ("singly", theirs)):
        stages = ", ".join(f"{stage} {seconds / costs['signatures']:.3f}" for stage, seconds in costs["stages"].items())
        print(f"  {name}: start-up {costs['start-up']:.1f} s; seconds a signature: {stages or 'not split'}")


def inductor(options):
    graphs("inductor", options, "4x, goal 10x", "40x")


def onnxruntime(options):
    graphs("onnxruntime", options, "15x", "")


def eager(options):
    rates = arm("eager", *OPERATORS)
    for name, target in (("small", "1.5x"), ("default", "")):
        detail = f"{rates[name]:.0f} against OpInfo's {rates['opinfo']:.0f}"
        show(f"eager: {name} cases a second", rates[name] / rates["opinfo"], target, detail)


def workers(options):
    one, two = (check(OPERATORS, "--cases", options.cases, "--jobs", jobs) for jobs in (1, 2))
    detail = f"{one.wall:.1f} s and {two.wall:.1f} s; CPU {one.cpu:.1f} s and {two.cpu:.1f} s"
    show("two workers: wall time", one.wall / two.wall, "1.7x", f"{detail}; load {os.getloadavg()[0]:.1f}")


def scale(options):
    with tempfile.TemporaryDirectory() as out:
        least, few, many = (
            check(OPERATORS[:2], "--cases", cases, "--jobs", 1, "--out", Path(out, str(cases)))
            for cases in (1, options.cases, 10 * options.cases)
        )
    show("ten times the cases: time", many.cpu / few.cpu, "at most 11x", f"{few.cpu:.1f} s and {many.cpu:.1f} s")
    net = (many.cpu - least.cpu) / (few.cpu - least.cpu)
    show("ten times the cases: time without start-up", net, "at most 11x", f"start-up {least.cpu:.1f} s")
    detail = f"{few.memory // 1024} MiB and {many.memory // 1024} MiB"
    show("ten times the cases: coordinator's memory", many.memory / few.memory, "at most 1.2x", detail)


def start(options):
    spy = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))"
    ours = measure("-c", f"{spy}; from opparity._cli.main import main; main()", "--help")
    theirs = measure("-c", f"{spy}; import torch")
    detail = f"{ours.cpu:.2f} s; imports torch: {ours.output.split()[-1]}"
    show("--help: speed beside importing torch", theirs.cpu / ours.cpu, "no torch", detail)


BENCHMARKS = {function.__name__: function for function in (start, eager, scale, workers, onnxruntime, inductor)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)}. By default, all.")
    parser.add_argument("--operators", type=int, default=3, help=f"for the compilers, up to {len(OPERATORS)}")
    parser.add_argument("--every", type=int, default=13, help="their baseline runs every n-th signature of the list")
    parser.add_argument("--cases", type=int, default=1600, help="for each operator, in `scale` and `workers`")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}")
    if sys.platform != "linux":
        parser.error("only Linux lets the time of orphaned workers be counted")
    # Workers outlive the command by an instant. As their reaper, this process is charged for their time.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for name in options.names or BENCHMARKS:
        BENCHMARKS[name](options)


if __name__ == "__main__":
    main()
