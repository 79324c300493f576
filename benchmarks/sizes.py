"""What a check costs at real sizes, as ratios to running both sides and `assert_close`.

    python benchmarks/sizes.py [WORKLOAD]... [--runs N]

Each arm runs in a process of its own on one thread, after a small call of the same kind. The arms take turns, and the
median of each counts. The subject is right, and rounds differently from the reference.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from typing import NamedTuple
from unittest import mock

import psutil
import torch
import torch.nn.functional as F

import opparity


def split_product(a, b):
    half = a.size(1) // 2
    return torch.addmm(a[:, :half].float() @ b[:half].float(), a[:, half:].float(), b[half:].float()).to(a.dtype)


def product_in_float32(a, b):
    """Few CPUs have a fast bfloat16 product, and a slow reference would flatter the ratio."""
    return (a.float() @ b.float()).to(a.dtype)


def chain(x, y):
    return F.silu(x) * y + x.tanh()


def fused_chain(x, y):
    return torch.addcmul(x.tanh(), x * x.sigmoid(), y)


def prescaled_attention(q, k, v):
    return F.scaled_dot_product_attention(q * 0.3, k, v, scale=q.size(-1) ** -0.5 / 0.3)


def convolution(x, w):
    return F.conv2d(x, w, padding=1)


def flipped_convolution(x, w):
    return convolution(x, w.flip(0) * 3).flip(1) / 3


WORKLOADS = {
    "matmul": (torch.mm, split_product, [(4096, 4096)] * 2, torch.float32),
    "matmul-bf16": (product_in_float32, split_product, [(4096, 4096)] * 2, torch.bfloat16),
    "pointwise-10M": (chain, fused_chain, [(10**7,)] * 2, torch.float32),
    "pointwise-100M": (chain, fused_chain, [(10**8,)] * 2, torch.float32),
    "attention": (F.scaled_dot_product_attention, prescaled_attention, [(1, 8, 2048, 64)] * 3, torch.float32),
    "convolution": (convolution, flipped_convolution, [(16, 64, 256, 256), (64, 64, 3, 3)], torch.float32),
}
ARMS = {"plain": None, "forward": "pass", "wrong": "fail", "default": "pass"}
"""With the status that each must end in. `wrong` is the forward check with one element off. Its repro is not run."""


class Cost(NamedTuple):
    seconds: float
    memory: float
    """The peak that it adds, in bytes."""


def spoilt(function, least):
    """Wrong in one element, and only at the full size, so that shrinking cannot help."""

    def subject(*inputs):
        result = function(*inputs)
        if inputs[0].numel() >= least:
            result.view(-1)[result.numel() // 3] += 50
        return result

    return subject


def arm(name, which):
    reference, subject, shapes, dtype = WORKLOADS[name]
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
    subject = spoilt(subject, inputs[0].numel()) if which == "wrong" else subject
    checks = None if which == "default" else ["forward"]

    def run(*given):
        if which != "plain":
            return opparity.check(subject, *given, reference=reference, checks=checks).status
        torch.testing.assert_close(subject(*given), reference(*given), rtol=1e9, atol=1e9)

    run(*(torch.randn([min(size, 8) for size in shape], dtype=dtype) for shape in shapes))
    held, began = psutil.Process().memory_info().rss, time.process_time()
    with mock.patch("opparity._pipeline.findings.confirm", return_value=None):
        status = run(*inputs)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    assert status == ARMS[which], status
    print(json.dumps(Cost(time.process_time() - began, peak - held)))


def measured(name, runs):
    line = [sys.executable, __file__, name, "--arm"]
    turns = [{which: json.loads(subprocess.check_output([*line, which])) for which in ARMS} for _ in range(runs)]
    return {which: Cost(*map(statistics.median, zip(*(turn[which] for turn in turns), strict=True))) for which in ARMS}


def show(name, costs):
    plain, forward = costs["plain"], costs["forward"]
    print(f"{name}: both sides and assert_close take {plain.seconds:.2f} s")
    for which, (seconds, memory) in costs.items():
        if which != "plain":
            print(f"  {which:8}{seconds / plain.seconds:5.1f}x the time, {memory / plain.memory:4.1f}x the memory")
    print(f"  the default checks take {costs['default'].seconds / forward.seconds:.1f}x the forward check", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--arm", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.arm:
        arm(*options.workloads, options.arm)
        return
    costs = {}
    for name in options.workloads:
        costs[name] = measured(name, options.runs)
        show(name, costs[name])
    if (few := costs.get("pointwise-10M")) and (many := costs.get("pointwise-100M")):
        growth = (f"{which} {many[which].seconds / few[which].seconds:.1f}x" for which in ARMS)
        print(f"ten times the elements take: {', '.join(growth)}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
