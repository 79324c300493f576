"""The two sides of each comparison in speed.py. Each runs in a process of its own and prints one JSON object."""

import contextlib
import dataclasses
import functools
import gc
import json
import logging
import math
import os
import sys
import time
import warnings
from collections import Counter

import torch

from opparity import _torch_private as private
from opparity._cases.generate import Key
from opparity._catalog import lookup
from opparity._checks import subject
from opparity._checks.reference import Rejected, run_reference
from opparity._core.settings import settings_from
from opparity._pipeline import plan
from opparity._pipeline.context import Request, RunContext
from opparity._pipeline.executors import InProcessExecutor
from opparity._pipeline.sources import Source

SMALL = 256
"""Elements in all of a case's tensors. OpInfo's median sample has 24."""
_WARM_UP = "sin"
_inside = Counter()


def seconds():
    return time.process_time() + sum(os.times()[2:4])


def planned(bench, source):
    """The requests of a sweep at the default settings."""
    made, start = plan.for_op(source, source.entry, InProcessExecutor(bench), None), 0
    while items := made.batch(start, made.budget):
        yield Request(source, made.checks, items, made.space, f"{source.name}/{start}")
        start += len(items)


def judged(bench, requests):
    return [outcome for request in requests for outcome in bench.evaluate(request) if outcome.status is not None]


def batched(target, *names):
    """Generating, running and judging. Like the baseline, it does not explain what fails."""
    bench = RunContext(settings_from({"target": target}, checks=["forward"]))
    warm_up = next(planned(bench, Source(_WARM_UP)))
    bench.evaluate(dataclasses.replace(warm_up, items=warm_up.items[:1]))
    with _timed(target) as report:
        outcomes = judged(bench, (request for name in names for request in planned(bench, Source(name))))
    return report | {"signatures": len({outcome.signature for outcome in outcomes}), "cases": len(outcomes)}


def singly(target, every, *names):
    """One compilation or export for a case, then `assert_close`. `again` is the same once more, with warm caches."""
    bench = RunContext(settings_from({"target": target}, checks=["forward"]))
    _one(target, *next(_calls(bench, [_WARM_UP])))
    calls = list(_calls(bench, names))[:: int(every)]
    with _timed(target) as report:
        for call in calls:
            _one(target, *call)
    began = seconds()
    for call in calls:
        _one(target, *call)
    return report | {"signatures": len(calls), "again": seconds() - began}


def _calls(bench, names):
    """The first case of each distinct signature that the reference accepts."""
    seen = set()
    for request in (request for name in names for request in planned(bench, Source(name))):
        firsts = tuple(key for key in request.items if isinstance(key, Key) and key.draw == 0)
        for case in bench.cases(dataclasses.replace(request, items=firsts)):
            with contextlib.suppress(Rejected):
                run = run_reference(bench.subject(request.source), case, "cpu").eager
                if case.signature not in seen:
                    seen.add(case.signature)
                    yield run.call, tuple(run.arguments)


def _one(target, call, inputs):
    """A refusal or a mismatch is a verdict too, and has cost its time."""
    with contextlib.suppress(Exception):
        if target == "inductor":
            torch.compiler.reset()
            got = torch.compile(call, fullgraph=True, dynamic=False)(*inputs)
        else:
            got = torch.onnx.export(call, inputs, opset_version=20, verbose=False)(*inputs)[0]
        torch.testing.assert_close(got, call(*inputs), equal_nan=True)


@contextlib.contextmanager
def _timed(target):
    report = {"start-up": seconds(), "stages": {}}
    if target == "inductor":
        from torch._dynamo import convert_frame
        from torch._inductor import compile_fx

        for module, name in (
            (convert_frame, "_compile"),
            (compile_fx, "compile_fx"),
            (compile_fx, "fx_codegen_and_compile"),
        ):
            setattr(module, name, _counted(name, getattr(module, name)))
    own, began = time.process_time(), seconds()
    yield report
    own, report["seconds"] = time.process_time() - own, seconds() - began
    if target == "inductor":
        report["stages"] = {
            "Dynamo": _inside["_compile"] - _inside["compile_fx"],
            "AOTAutograd": _inside["compile_fx"] - _inside["fx_codegen_and_compile"],
            "lowering and scheduling": _inside["fx_codegen_and_compile"],
            "C++ compiler": report["seconds"] - own,
            "running and judging": own - _inside["_compile"],
        }


def _counted(name, function):
    """Adds up the time in the outermost calls."""
    depth = 0

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        nonlocal depth
        began, depth = time.process_time(), depth + 1
        try:
            return function(*args, **kwargs)
        finally:
            depth -= 1
            _inside[name] += (time.process_time() - began) * (depth == 0)

    return wrapper


def eager(*names):
    """Cases a second in float32, generation included, with each operator standing in for a user's kernel.

    The arms take turns, operator by operator, so that a change in the machine's load falls on all.
    """
    # Both sides import Dynamo on first use, which is start-up and belongs to neither. A worker freezes it too.
    private.op_infos()
    _swept(_WARM_UP, SMALL)
    gc.freeze()
    arms = {"small": lambda name: _swept(name, SMALL), "default": lambda name: _swept(name, math.inf)}
    costs = {arm: [] for arm in (*arms, "opinfo")}
    for name in names:
        for arm, run in (arms | {"opinfo": _sampled}).items():
            costs[arm].append(run(name))
    gc.unfreeze()
    return {arm: sum(count for count, _ in each) / sum(spent for _, spent in each) for arm, each in costs.items()}


def _swept(name, most):
    """How many cases of at most so many elements were judged, and their seconds."""
    bench, op = RunContext(settings_from({}, checks=["forward"], dtypes=["float32"])), lookup.find(name)
    count = spent = 0
    for request in planned(bench, Source(live=subject.for_op(op, functools.partial(op.function)))):
        began = seconds()
        cases = bench.cases(request)
        generating = (seconds() - began) / len(cases)
        chosen = tuple(case for case in cases if sum(t.numel for t in case.tensors.values()) <= most)
        began = seconds()
        count += len(judged(bench, [dataclasses.replace(request, items=chosen)]))
        spent += seconds() - began + generating * len(chosen)
    return count, spent


def _sampled(name):
    names = {name, "softmax"} if name.endswith(".softmax") else {name}
    infos = [info for info in private.op_infos() if info.name in names and not info.variant_test_name]
    began, count = seconds(), 0
    for info in infos * 20:
        for sample in info.sample_inputs("cpu", torch.float32):
            results = [info(sample.input, *sample.args, **sample.kwargs) for _ in range(2)]
            torch.testing.assert_close(*results, equal_nan=True)
            count += 1
    return count, seconds() - began


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(json.dumps({"batched": batched, "singly": singly, "eager": eager}[sys.argv[1]](*sys.argv[2:])))
