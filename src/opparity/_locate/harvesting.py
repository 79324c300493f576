"""Collects the distinct calls that a workload makes, and checks just those."""

import contextlib
import math
import runpy
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opparity._cases import given
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Backward, Case, Domain, Drawn, Program, Step, Tensor, Var, leaves, substitute
from opparity._checks import flags
from opparity._checks.outcome import Failure, Outcome
from opparity._checks.reference import CallConvention, stage
from opparity._core.errors import UsageError, summary
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check, Status
from opparity._explain import edits
from opparity._locate import parts, watching
from opparity._locate.calls import CallJudge, Calls
from opparity._locate.chart import Chart
from opparity._pipeline import plan
from opparity._pipeline.context import Request
from opparity._pipeline.executors import Executor
from opparity._pipeline.failures import FailureSample
from opparity._pipeline.known import KnownFailures
from opparity._pipeline.plan import Plan
from opparity._pipeline.sources import Source
from opparity._pipeline.triage import Triage
from opparity._pipeline.user_files import refuse_other_encodings
from opparity._store.records import FindingRecord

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


def calls_of_file(path: Path, seed: int) -> list[Case]:
    """Of a subject file, the calls of `fn` without those that set it up. Any other file is run as a script."""
    refuse_other_encodings(path)
    collector = Collector()
    torch.manual_seed(seed)
    try:
        # The file may change PyTorch's flags, and the folder in which `--import` is looked for.
        with flags.in_force({}), contextlib.chdir(Path.cwd()):
            if {"fn", "make_inputs"} <= set(compile(path.read_bytes(), path, "exec").co_names):
                subject = Source(file=path).load(Settings(seed=seed))
                assert subject.case is not None
                run = stage(subject, subject.function, subject.case, InputBuffers.of(subject.case), CallConvention())
                with subject.ambient(), collector.collecting():
                    run.call.forward(*run.arguments)
            else:
                sys.argv, sys.path[:0] = [str(path)], [str(path.parent)]
                with collector.collecting():
                    runpy.run_path(str(path), run_name="__main__")
    except UsageError:
        raise
    except SystemExit as stop:
        if stop.code:
            raise UsageError(f"{path} exited with {stop.code!r}, so its calls may be incomplete.") from None
    except Exception as error:
        raise UsageError(f"{path} raised {summary(error)}. Run it by itself to see where.") from None
    return collector.calls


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


class Workload(Calls):
    def __init__(self, calls: Sequence[Case], name: str = "workload", chart: Chart | None = None) -> None:
        super().__init__(Source(label=name), chart)
        self._calls = calls
        self._failures: dict[str, list[Failure]] = {}

    def plan(self, executor: Executor, until: float | None) -> Plan:
        settings, calls = executor.context.settings, self._calls
        wanted = settings.checks or {Check.FORWARD, Check.GRADIENT}
        checks = plan.checks_for(settings, executor.context.target) & wanted
        if settings.dtypes is not None:
            calls = [case for case in calls if case.dtype in plan.dtypes_named(settings.dtypes)]
        if Check.GRADIENT not in checks:
            calls = list({plain.signature: plain for plain in map(edits.without_backward, calls)}.values())
        self.notes.append(f"the workload made {len(calls)} distinct calls of {len(set(map(_name, calls)))} operators")
        cases = tuple(_drawn(case, draw, settings.seed) for case in calls for draw in range(settings.cases or _DRAWS))
        return Plan(checks, cases=cases, budget=len(cases))

    def search(self, executor: Executor, request: Request, known: KnownFailures) -> list[Outcome]:
        context, judge, outcomes = executor.context, CallJudge(executor, request.checks, known), []
        cases, step = context.cases(request), context.target.batch_size * (context.settings.cases or _DRAWS)
        for some in (cases[start : start + step] for start in range(0, len(cases), step)):
            outcomes += judge.judge_calls(list(map(_name, some)), some)
        for name, outcome in zip(map(_name, cases), outcomes, strict=True):
            self.passed[name] += outcome.status is Status.PASS
            if self.chart:
                self.chart.count(name, outcome)
            if outcome.failure:
                self._failures.setdefault(name, []).append(outcome.failure)
        return outcomes

    def claims(self, triage: Triage, sample: FailureSample) -> list[FindingRecord]:
        return [c.record for name, failures in self._failures.items() for c in self.claims_of(triage, name, failures)]


def _name(case: Case) -> str:
    """The operator, which follows the conversions that autocast makes."""
    assert case.program is not None
    return case.program.steps[-1].op


def _drawn(case: Case, draw: int, seed: int) -> Case:
    """First with the values that were kept, then with new ones in their range."""
    seeds = iter(range(1000 * (seed + draw), 2**62))

    def redraw(_: str, tensor: Tensor) -> Tensor:
        fresh = tensor.domain.strict and (draw or isinstance(tensor.values, Drawn))
        return replace(tensor, values=Drawn("normal", next(seeds))) if fresh else tensor

    return replace(case.map(redraw), seed=seed + draw)
