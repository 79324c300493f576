"""From one golden's failures to its findings. Stored cases cannot be shrunk, so they are compared with each other."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from opparity._cases.case import Case, dtype_name
from opparity._cases.values import extreme, values_of
from opparity._checks.outcome import Failure, Outcome
from opparity._core.vocabulary import Status, rank
from opparity._explain import traits
from opparity._explain.causes import Cause
from opparity._explain.conditions import Trigger
from opparity._goldens import memory
from opparity._pipeline.context import RunContext
from opparity._pipeline.executors import Executor
from opparity._pipeline.findings import finding_for
from opparity._pipeline.run_log import RunState
from opparity._pipeline.sources import Source
from opparity._store.records import FindingRecord

_TRIED_ALONE = 3


def claims(
    source: Source,
    judged: Sequence[tuple[Case, Outcome]],
    alone: Callable[[Case], Outcome],
    shared: RunState,
    executor: Executor,
) -> tuple[FindingRecord, ...]:
    """One for each way of failing. Its id does not depend on which of the cases fail."""
    kinds: dict[Any, list[tuple[Case, Failure]]] = {}
    for case, outcome in judged:
        if outcome.failure:
            kinds.setdefault(outcome.failure.mismatch.kind, []).append((case, outcome.failure))
    passed = [_traits(case) for case, outcome in judged if outcome.status is Status.PASS]
    made = []
    for kind, members in kinds.items():
        members.sort(key=lambda member: (-rank(member[1].severity), sum(t.numel for t in member[0].tensors.values())))
        shown, trigger = _shown(members, alone), _trigger([_traits(case) for case, _ in members], passed)
        if shown is None:
            trigger = f"compiled in one graph with other calls; {trigger}"
        cause = Cause(shown or members[0][1], Trigger(otherwise=trigger), [failure for _, failure in members])
        finding = finding_for(
            cause, source, shared.context, cast(Executor, _AsReplayed(executor, source)), shared.folder
        )
        key = hashlib.sha256(repr((source.name, *map(str, kind))).encode()).hexdigest()[:16]
        scopes = traits.scopes_of(cause, ())
        made.append(FindingRecord(key, len(members), cause.severity, finding, scopes))
    return tuple(made)


def _shown(members: Sequence[tuple[Case, Failure]], alone: Callable[[Case], Outcome]) -> Failure | None:
    """Batching changes fusion, so a repro is made from a case that fails in a graph of its own."""
    for case, failure in members[:_TRIED_ALONE]:
        again = alone(case).failure if failure.company else failure
        if again is not None and again.mismatch.kind == failure.mismatch.kind:
            return again
    return None


def _trigger(failed: Sequence[list[str]], passed: Sequence[list[str]]) -> str:
    if not passed:
        return "no stored case passes"
    common = [trait for trait in failed[0] if all(trait in other for other in failed)]
    telling = [trait for trait in common if not all(trait in other for other in passed)]
    if not telling:
        return f"not known: {len(passed)} other stored cases pass, and nothing sets the failing ones apart"
    alike = sum(set(telling) <= set(other) for other in passed)
    return f"every failing case has: {', '.join(telling)}; {alike} of the {len(passed)} passing cases do too"


def _traits(case: Case) -> list[str]:
    tensors = case.arguments
    present = {
        dtype_name(case.dtype): case.dtype is not None,
        "an invalid call": case.invalid is not None,
        f"the {case.form} form": case.form != "function",
        "a backward pass": case.backward is not None,
        "an empty tensor": any(not tensor.numel for tensor in tensors.values()),
        "extreme values": any(extreme(values_of(tensor)) for tensor in tensors.values()),
    }
    present |= {f"{name} not contiguous": tensor.layout != "contiguous" for name, tensor in tensors.items()}
    present |= {f"{name} at an offset": tensor.geometry.offset > 0 for name, tensor in tensors.items()}
    present |= {f"{n}={v!r}" if isinstance(v, bool | str) else f"{n} given": True for n, v in case.kwargs.items()}
    return [trait for trait, holds in present.items() if holds]


class _AsReplayed:
    """An executor on which a repro is written under the recorded seed, and run within the replay's limit on memory."""

    def __init__(self, executor: Executor, source: Source) -> None:
        self._executor, self._source = executor, source

    def call(self, method: Callable[..., Any], *args: Any) -> Any:
        return self._executor.call(_as_replayed, self._source, method, *args)


def _as_replayed(context: RunContext, source: Source, method: Callable[..., Any], *args: Any) -> Any:
    memory.limit(0 if source.op else None)
    twin = copy.copy(context)
    twin.settings = context.settings if source.seed is None else replace(context.settings, seed=source.seed)
    return method(twin, *args)
