"""Collects the distinct calls that a workload makes, and checks just those."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opparity._cases import given
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Backward, Case, Domain, Drawn, Program, Step, Tensor, Var, leaves, substitute
from opparity._checks.outcome import Failure
from opparity._checks.reference import CallConvention, stage
from opparity._checks.subject import Subject
from opparity._core.result import Result
from opparity._core.vocabulary import Check
from opparity._explain import edits
from opparity._locate import parts, watching
from opparity._locate.chart import Chart
from opparity._locate.examiner import Examiner
from opparity._pipeline import plan
from opparity._pipeline.batches import result_of
from opparity._pipeline.context import RunContext
from opparity._pipeline.executors import Executor
from opparity._pipeline.findings import ReproFolder

_KEPT_ELEMENTS = 2**16
"""Of a larger floating-point tensor, only the range of its values is kept."""
_MOST_SCALARS = 3
"""Calls that differ only in floats, as an optimiser's do from step to step, count as this many at most."""
_DRAWS = 3


class Collector(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Case] = []
        self.active = False
        self._seen: set[str] = set()
        self._outlines: Counter[str] = Counter()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        # A compiled model would hide its calls.
        with torch.compiler.set_stance("force_eager"), self:
            self.active = True
            try:
                yield
            finally:
                self.active = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        step = watching.step_of(function, args, kwargs)
        if step is None or not self._is_new(step):
            return function(*args, **kwargs)
        tensors = list({id(t): t for t in leaves((step.args, step.kwargs), torch.Tensor)}.values())
        specs, writes = [_kept(tensor) for tensor in tensors], watching.Writes(step, tensors)
        returned = function(*args, **kwargs)
        results, written = watching.tensors_in(returned), writes.seen()
        unchanged = step.op.startswith("Tensor.") and returned is args[0]
        if (written or (results and not unchanged)) and all(map(given.is_dense, results)):
            self.calls.append(_case(step, tensors, specs, results, written))
        return returned

    def _is_new(self, step: Step) -> bool:
        tensors = leaves((step.args, step.kwargs), torch.Tensor)
        described = watching.with_tensors(step, watching.outline)
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(tensors[0].device.type if tensors else "cpu")
        exact = repr((described, modes))
        if exact in self._seen or any(tensor.is_meta for tensor in tensors):
            return False
        rough = repr((step.op, substitute((described.args, described.kwargs), float, type), modes))
        if self._outlines[rough] >= _MOST_SCALARS:
            return False
        self._seen.add(exact)
        self._outlines[rough] += 1
        return True


def run_subject(subject: Subject, collector: Collector) -> None:
    """Collects the calls of a subject on its own inputs, without those that set it up."""
    assert subject.case is not None
    run = stage(subject, subject.function, subject.case, InputBuffers.of(subject.case), CallConvention())
    with collector.collecting():
        run.call.forward(*run.arguments)


def _kept(tensor: torch.Tensor) -> Tensor:
    """Real values keep a call valid, and so does staying within their range."""
    if tensor.is_floating_point() and tensor.numel() and tensor.itemsize > 1:
        low, high = (float(end) for end in tensor.detach().aminmax())
        if math.isfinite(low) and math.isfinite(high):
            spec = watching.outline(tensor) if tensor.numel() > _KEPT_ELEMENTS else given.from_tensor(tensor)
            return replace(spec, domain=Domain(low, high, strict=True))
    return given.from_tensor(tensor)


def _case(
    step: Step,
    tensors: list[torch.Tensor],
    specs: list[Tensor],
    results: list[torch.Tensor],
    written: list[torch.Tensor],
) -> Case:
    variables = {id(tensor): Var(position) for position, tensor in enumerate(tensors)}
    takes = any(t.requires_grad for t in (*results, *written)) and torch.is_grad_enabled()
    steps = []
    dtype = None if written else watching.autocast_dtype(tensors, results)
    for tensor, spec in zip(tensors, specs, strict=True):
        if parts.narrowed(spec, dtype):
            steps.append(Step("Tensor.to", (variables[id(tensor)], dtype)))
            variables[id(tensor)] = Var(len(tensors) + len(steps) - 1)
    steps.append(watching.with_tensors(step, lambda tensor: variables[id(tensor)]))
    returns = (Var(len(tensors) + len(steps) - 1),) if results else tuple(variables[id(t)] for t in written)
    case = Case(parts.CALL, tuple(specs), program=Program(tuple(steps), returns), backward=Backward())
    return case if takes else edits.without_backward(case)


def check(
    calls: Sequence[Case], context: RunContext, executor: Executor, folder: ReproFolder, chart: Chart | None = None
) -> Result:
    settings, target = context.settings, context.target
    checks = plan.checks_for(settings, target) & (settings.checks or {Check.FORWARD, Check.GRADIENT})
    examiner = Examiner(context, executor, folder, checks)
    if settings.dtypes is not None:
        calls = [case for case in calls if case.dtype in plan.dtypes_named(settings.dtypes)]
    if Check.GRADIENT not in checks:
        calls = list({plain.signature: plain for plain in map(edits.without_backward, calls)}.values())
    failures: dict[str, list[Failure]] = {}
    for start in range(0, len(calls), target.batch_size):
        some = calls[start : start + target.batch_size]
        cases = [_drawn(case, draw, settings.seed) for case in some for draw in range(settings.cases or _DRAWS)]
        for case, outcome in zip(cases, examiner.judge_calls(cases), strict=True):
            examiner.tally.add(outcome)
            if chart and case.program:
                chart.count(case.program.steps[-1].op, outcome)
            if outcome.failure and case.program:
                failures.setdefault(case.program.steps[-1].op, []).append(outcome.failure)
    findings = [finding for name, failed in failures.items() for finding, _ in examiner.explain(name, failed)]
    names = {case.program.steps[-1].op for case in calls if case.program}
    note = f"the workload made {len(calls)} distinct calls of {len(names)} operators"
    return result_of({"workload": examiner.tally}, findings, settings, [note, *context.runner.notes])


def _drawn(case: Case, draw: int, seed: int) -> Case:
    """First with the values that were kept, then with new ones in their range."""
    seeds = iter(range(1000 * (seed + draw), 2**62))

    def redraw(_: str, tensor: Tensor) -> Tensor:
        fresh = tensor.domain.strict and (draw or isinstance(tensor.values, Drawn))
        return replace(tensor, values=Drawn("normal", next(seeds))) if fresh else tensor

    return replace(case.map(redraw), seed=seed + draw)
