"""From failures to findings, for every front: confirm each alone, shrink it, group, and write a repro."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from opparity._cases.case import Case
from opparity._cases.generate import Generator
from opparity._checks.outcome import SINGLE_PRECISION, Failure, Outcome
from opparity._core.known import DEATHS, Scope
from opparity._core.result import Finding
from opparity._core.vocabulary import Check, Status
from opparity._explain import dedup, dtype_support, programs, traits
from opparity._explain.causes import Cause, Explainer
from opparity._explain.conditions import Trigger
from opparity._explain.culprits import Culprit, can_have_culprit, culprit_of
from opparity._explain.shrink_cache import Budget, Evaluate
from opparity._pipeline.context import Request, RunContext
from opparity._pipeline.executors import Executor, WorkerLost
from opparity._pipeline.findings import ReproFolder, finding_for
from opparity._pipeline.known import KnownFailures
from opparity._pipeline.plan import Plan
from opparity._pipeline.sources import Source
from opparity._store.records import FindingRecord
from opparity._targets.eager import is_plain_eager

if TYPE_CHECKING:
    from opparity._pipeline.suites import Suite

SetAside = Mapping[tuple[Check, str], int]
_HANGS, _HANGS_IN_A_COMPILER = 20, 3
"""How many tries may hang while a hang is shrunk. A compiler's each take its whole allowance."""
_WIDEST_SHRINK = 16
"""Candidates that are tried at once. More would spend the budget on the first pass."""
_FORWARD = frozenset({Check.FORWARD})


class Claim(NamedTuple):
    record: FindingRecord
    members: list[Failure]
    """The failures that are put down to its cause."""


class Allowance(NamedTuple):
    """When each stage must be over, in a run with a time limit."""

    shrinking: float | None = None
    confirming: float | None = None


@dataclass(frozen=True)
class Triage:
    """Leaves out the steps that the suite cannot do."""

    name: str
    source: Source
    suite: "Suite"
    plan: Plan
    executor: Executor
    folder: ReproFolder
    allowance: Allowance
    is_reported: Callable[[str], bool]
    """Whether an earlier subject has the finding for this key."""
    passed: int
    """How many of the subject's cases passed."""

    def claims(self, failures: Sequence[Failure], set_aside: SetAside | None = None) -> list[Claim]:
        """`set_aside` are further failures, which were only counted."""
        if self._may_share:
            failures = dtype_support.in_float32_too(failures, self.evaluator(self.source))
        general = self._general(failures)
        taken = {id(member) for cause in general.values() for member in cause.members}
        own = self._own([failure for failure in failures if id(failure) not in taken])
        causes, keys = [*general.values(), *own], [*general, *[None] * len(own)]
        claims: list[Claim] = []
        for found, given, cases in zip(causes, keys, _sizes(causes, set_aside or {}), strict=True):
            source, cause = self._attributed(found)
            culprit = None if given else self._culprit(source, cause)
            key, finding = given or self._key(source, cause, culprit), None
            if not self.is_reported(key) and all(claim.record.key != key for claim in claims):
                shown = self.suite.presented(source, _with_origin(cause, culprit), self.evaluator(source))
                finding = replace(self.finding(*shown), cases=cases)
            claims.append(Claim(FindingRecord(key, cases, cause.severity, finding, self.scopes(found)), found.members))
        return claims

    def finding(self, source: Source, cause: Cause) -> Finding:
        """The cause as a finding, with a repro that has been run."""
        return finding_for(cause, source, self.executor.context, self.executor, self.folder, self.allowance.confirming)

    def scopes(self, cause: Cause) -> tuple[Scope, ...]:
        return traits.scopes_of(cause, self.executor.context.settings.dtypes)

    def _general(self, failures: Sequence[Failure]) -> dict[str, Cause]:
        """By key, the causes that lie in the target. Most operators meet such a cause, so only the first shrinks it."""
        if not self._may_share:
            return {}
        groups: dict[tuple[str, ...], list[Failure]] = {}
        dtypes = self._uncarried(failures)
        for failure in failures:
            spoiled = dtypes.get(id(failure))
            if key := dtype_support.key_of(spoiled) if spoiled else dedup.general_key(failure):
                groups.setdefault(key, []).append(failure)
        causes = {}
        for key, members in groups.items():
            cause = Cause(members[0], Trigger(otherwise="not looked for"))
            dtype = next((dtypes[id(member)] for member in members if id(member) in dtypes), None)
            if not self.is_reported(_hashed(*key)):
                explainer, alike = self._explainer(self.source), members
                if dtype:
                    alike = [member for member in members if member.case.dtype == members[0].case.dtype]
                    explainer = replace(
                        explainer, evaluate=dtype_support.keeping(alike[0].case.dtype, explainer.evaluate)
                    )
                cause = explainer.plainest(alike)
            trigger = dtype_support.trigger(cause.trigger, dtype) if dtype else cause.trigger
            causes[_hashed(*key)] = Cause(cause.failure, trigger, members, general=True)
        return causes

    def _own(self, failures: Sequence[Failure]) -> list[Cause]:
        """The subject's own causes. One that shrank to a dtype which the target always gets wrong is shrunk again."""
        explainer = self._explainer(self.source)
        found = explainer.causes(failures)
        retyped = [c.failure for c in found if all(member.case.dtype != c.failure.case.dtype for member in c.members)]
        strayed = self._uncarried(retyped) if self._may_share else {}
        causes = []
        for cause in found:
            if id(cause.failure) in strayed:
                evaluate = dtype_support.avoiding(cause.failure.case.dtype, explainer.evaluate)
                causes += replace(explainer, evaluate=evaluate).causes(cause.members)
            else:
                causes.append(cause)
        return causes

    def _uncarried(self, failures: Sequence[Failure]) -> dict[int, str]:
        own = self.evaluator(self.source)
        return dtype_support.uncarried(failures, lambda name: self.evaluator(Source(name), checks=_FORWARD), own)

    @property
    def _may_share(self) -> bool:
        """Whether operators may share a cause. Each of eager's kernels stands alone, and so does a user's."""
        context = self.executor.context
        shrinks = self.suite.merges and context.settings.shrink
        return shrinks and self.source.is_catalog_op and not is_plain_eager(context.target)

    def _attributed(self, cause: Cause) -> tuple[Source, Cause]:
        """A program that shrank to one call is that operator's finding, if the plain call fails too."""
        call = programs.single_call(cause.failure.ran) if self.suite.merges and not cause.general else None
        if call is None or (failure := self.evaluator(Source(call.op))([call])[0].failure) is None:
            return self.source, cause
        (own,) = replace(self._explainer(Source(call.op)), replay=None, free_shapes=True).causes([failure])
        return Source(call.op), replace(own, members=cause.members)

    def _culprit(self, source: Source, cause: Cause) -> Culprit | None:
        failure = cause.failure
        if not (self.suite.merges and source.is_catalog_op and cause.trigger.explained and can_have_culprit(failure)):
            return None
        try:
            return self.executor.call(_culprit_of, source, failure)
        except WorkerLost:
            return None

    def _key(self, source: Source, cause: Cause, culprit: Culprit | None) -> str:
        """The same operators failing in the same way are one finding, whichever entry generated them."""
        failure, mismatch, trigger = cause.failure, cause.failure.mismatch, cause.trigger
        name = self.name if source is self.source else source.name
        if not self.suite.merges:
            return _hashed(name, *cause.key)
        traced = functools.cache(lambda: self._calls(source, failure))
        if self._may_share and (general := dedup.general_key(failure)):
            return _hashed(*general)
        if self._may_share and source.entry and (abort := dedup.abort_key(failure, source.entry.family)):
            return _hashed(*abort)
        if self._may_share and culprit is not None and culprit.single_precision:
            return _hashed(SINGLE_PRECISION)
        if self._may_share and dedup.drops_list_update(failure, traced):
            return _hashed("list update")
        if self._may_share and failure.ran.placement and (rule := dedup.sharding_key(culprit, traced)):
            return _hashed(*rule)
        if culprit is not None:
            return _hashed(*dedup.culprit_key(culprit, failure, trigger))
        if programs.is_generated(failure.case) and trigger.key:
            # Whether a wrong write shows in an input or in an output depends on what the program returns.
            return _hashed(mismatch.check is Check.GRADIENT, mismatch.symptom.replace("input", "output"), *trigger.key)
        if not (source.is_catalog_op and trigger.explained) or failure.ran.invalid or failure.ran.huge:
            return _hashed(name, *cause.key)
        calls = traced()
        return _hashed(calls or name, *dedup.manner_of(failure, trigger, with_keywords=not calls))

    def _calls(self, source: Source, failure: Failure) -> tuple[str, ...]:
        try:
            return self.executor.call(_calls_of, source, failure)
        except WorkerLost:
            return ()

    def _explainer(self, source: Source) -> Explainer:
        context, op, space = self.executor.context, self.source.entry, self.plan.space
        width, deadline = min(context.target.batch_size, _WIDEST_SHRINK), self.allowance.shrinking
        budget = Budget(40, 400, width, deadline) if width > 1 else Budget(500, 1200, 1, deadline)
        replay = None
        if op is not None and space is not None:
            replay = Generator(op.name, op.generate, space, context.settings.seed, context.target.place).replay
        free_shapes = op is None or space is None or op.source == "opinfo"
        shrink = context.settings.shrink and self.suite.shrinks
        passed = self.passed if source is self.source else None
        return Explainer(self.evaluator(source), budget, replay, free_shapes, shrink, self._impatient(source), passed)

    def evaluator(
        self, source: Source, patience: float | None = None, checks: frozenset[Check] | None = None
    ) -> Evaluate:
        until, known = self.allowance.shrinking, KnownFailures(self.name, self.executor)
        request = Request(source, checks or self.plan.checks, (), None, f"{self.name}/why", until, patience)

        def evaluate(cases: Sequence[Case]) -> list[Outcome]:
            outcomes = self.suite.evaluate(self.executor, replace(request, items=tuple(cases)))
            # A new failure must not shrink into one that is known, and be reported as that.
            return list(map(known.excused, outcomes)) if source is self.source else outcomes

        return evaluate

    def _impatient(self, source: Source) -> Evaluate:
        """Takes a twentieth of the limit for a hang, and gives up after a few."""
        context = self.executor.context
        evaluate = self.evaluator(source, context.timeout and min(context.timeout, max(1, context.timeout / 20)))
        left = _HANGS_IN_A_COMPILER if context.target.compile_seconds else _HANGS

        def one_at_a_time(cases: Sequence[Case]) -> list[Outcome]:
            nonlocal left
            outcomes = []
            for case in cases:
                outcomes += evaluate([case]) if left else [Outcome(None)]
                left -= outcomes[-1].status is Status.TIMEOUT
            return outcomes

        return one_at_a_time


def _calls_of(context: RunContext, source: Source, failure: Failure) -> tuple[str, ...]:
    """A call that killed its process is only traced."""
    return dedup.calls_of(context.subject(source), failure.ran, "meta" if failure.mismatch.symptom in DEATHS else "cpu")


def _culprit_of(context: RunContext, source: Source, failure: Failure) -> Culprit | None:
    context.allow(context.target.compile_seconds + (context.timeout or 0))
    return culprit_of(context.subject(source), failure, context.target)


def _with_origin(cause: Cause, culprit: Culprit | None) -> Cause:
    if culprit is None or culprit.inner is None:
        return cause
    mismatch = cause.failure.mismatch
    mismatch = replace(mismatch, message=f"{mismatch.message}; it comes from {culprit.inner}")
    return replace(cause, failure=replace(cause.failure, mismatch=mismatch))


def _hashed(*key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]


def _sizes(causes: Sequence[Cause], set_aside: SetAside) -> list[int]:
    """Failures that were set aside are shared out in the proportions of those that were kept."""
    sizes = [len(cause.members) for cause in causes]
    for kind, left in set_aside.items():
        shares = [sum(member.mismatch.kind == kind for member in cause.members) for cause in causes]
        for index, share in enumerate(shares):
            extra = share and left * share // sum(shares[index:])
            sizes[index] += extra
            left -= extra
    return sizes
