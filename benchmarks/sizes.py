"""What a check costs at real sizes, as ratios to running both sides and `assert_close`.

    python benchmarks/sizes.py [WORKLOAD]... [--wrong] [--all-checks]

Each arm runs in a process of its own on one thread, after a small call of the same kind. The subject is right, and
rounds differently from the reference. With `--wrong` one of its elements is off, and the repro is written but not run.
`--all-checks` runs the default checks, and compares them with the forward check as well.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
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


def spoilt(function, least):
    """Wrong in one element, and only at the full size, so that shrinking cannot help."""

    def subject(*inputs):
        result = function(*inputs)
        if inputs[0].numel() >= least:
            result.view(-1)[result.numel() // 3] += 50
        return result

    return subject


def arm(name, which, wrong, all_checks):
    reference, subject, shapes, dtype = WORKLOADS[name]
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
    subject = spoilt(subject, inputs[0].numel()) if wrong else subject

    def run(*given):
        if which == "opparity":
            return opparity.check(
                subject, *given, reference=reference, checks=None if all_checks else ["forward"]
            ).status
        torch.testing.assert_close(subject(*given), reference(*given), rtol=1e9, atol=1e9)

    run(*(torch.randn([min(size, 8) for size in shape], dtype=dtype) for shape in shapes))
    held, began = psutil.Process().memory_info().rss, time.process_time()
    with mock.patch("opparity._pipeline.findings.confirm", return_value=None):
        status = run(*inputs)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps([time.process_time() - began, peak - held, status]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--wrong", action="store_true")
    parser.add_argument("--all-checks", action="store_true")
    parser.add_argument("--arm", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for name in options.workloads:
        if options.arm:
            arm(name, options.arm, options.wrong, options.all_checks)
            continue
        line = [sys.executable, __file__, name, *(flag for flag in sys.argv[1:] if flag.startswith("--")), "--arm"]
        (base, held, _), (own, peak, status) = (
            json.loads(subprocess.check_output([*line, which])) for which in ("plain", "opparity")
        )
        print(f"{name}: {own / base:.1f}x the time, {peak / held:.1f}x the memory ({own:.1f} s, {status})", flush=True)
        if options.all_checks:
            forward = json.loads(subprocess.check_output([*(w for w in line if w != "--all-checks"), "opparity"]))[0]
            print(f"  {own / forward:.1f}x the time of the forward check ({forward:.1f} s)", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
