"""Prints the verdicts, counts and finding ids of fixed runs, to compare before and after a change.

    python benchmarks/snapshot.py > before.txt
    python benchmarks/snapshot.py | diff before.txt -

A change of structure must leave it as it was. After a change to the judge, read every line that differs.
"""

import sys
from pathlib import Path
from unittest import mock

import torch

import opparity

sys.path.insert(0, str(Path(__file__).parent / "corpus"))

from planted import corpus

OPERATORS = "F.softmax F.max_pool2d F.layer_norm F.conv1d F.elu sort remainder linalg.solve fft.rfft cumprod"
TARGETS = {"eager": 120, "compile:aot_eager_decomp_partition": 40}


def show(name: str, result: opparity.Result) -> None:
    counts = ", ".join(f"{count} {status}" for status, count in result.counts.items() if count)
    findings = " ".join(f"{finding.id}/{finding.severity}" for finding in result.findings)
    print(f"{name}: {result.status} ({counts}) {findings}".rstrip(), flush=True)


def main() -> None:
    for fault in corpus.faults:
        show(fault.name, opparity.check_op(fault.op, fault.impl, cases=160))
    for target, cases in TARGETS.items():
        for name in OPERATORS.split():
            show(f"{name} on {target}", opparity.check_op(name, target=target, cases=cases))


if __name__ == "__main__":
    torch.set_num_threads(1)
    # Running each repro would take most of the time.
    with mock.patch("opparity._pipeline.findings.confirm", return_value=None):
        main()
