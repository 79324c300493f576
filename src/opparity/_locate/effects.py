"""Whether the elements that an operator gets wrong reach any result of the model."""

from collections.abc import Mapping, Sequence

import torch

from opparity._aten.precision import inexact, unit
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case
from opparity._cases.observation import as_tensor, identical
from opparity._checks.graph import Graph
from opparity._checks.outcome import Failure
from opparity._judge.comparison import LIBRARY_UNITS
from opparity._locate.trace import Operation, Trace
from opparity._pipeline.context import RunContext
from opparity._pipeline.executors import Executor, WorkerLost
from opparity._pipeline.sources import Source


def without_effect(trace: Trace, failures: Mapping[Operation, Failure], executor: Executor) -> list[Operation]:
    """The operations whose wrong elements, put in place of the right ones, leave the model's results as they are."""
    suspects = {op: f for op, f in failures.items() if f.mismatch.symptom == "output value" and not op.rewritten}
    suspects = {op: f for op, f in suspects.items() if not (f.mismatch.excess or f.ran.backward)}
    if not suspects:
        return []
    graph = trace.graph()
    wanted = list(graph.outputs.values())
    with torch.no_grad():
        plain = graph.run(graph.nodes, {})
        found = []
        for operation, failure in suspects.items():
            try:
                results = executor.call(_on_the_target, failure.ran)
                pairs = zip(operation.results, results, strict=True)
                given = {value: _with_wrong_elements(plain[value], got) for value, got in pairs}
                after = graph.run(graph.behind(wanted, given)[0], given)
            except (WorkerLost, RuntimeError, ValueError, IndexError):
                continue
            same = all(identical(after[value], plain[value]) for value in wanted)
            differs = not all(identical(tensor, plain[value]) for value, tensor in given.items())
            found += [operation] if same and differs and graph.unsteady.isdisjoint(given) else []
    return found


def _on_the_target(context: RunContext, case: Case) -> Sequence[torch.Tensor]:
    context.allow(context.target.compile_seconds + (context.timeout or 0))
    subject, material = context.subject(Source(case.op)), InputBuffers.of(case)
    with context.runner.surroundings(subject):
        (run,) = Graph(context.target, [(subject, case, material)]).run([material], [{}], case.seed)
    return [tensor for value in run.of_kind("output").values() if (tensor := as_tensor(value)) is not None]


def _with_wrong_elements(right: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    close = (
        torch.isclose(got, right, LIBRARY_UNITS * unit(right.dtype), 0, True) if inexact(right.dtype) else got == right
    )
    return right.clone().copy_(right.where(close, got))
