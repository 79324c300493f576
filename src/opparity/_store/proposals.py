"""The known failures that would cover a run's findings."""

import glob
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from packaging.version import Version

from opparity._core.config.loading import is_in_range
from opparity._core.known import NO_DTYPE, KnownFailure, Scope
from opparity._core.result import Finding
from opparity._core.settings import Settings
from opparity._core.vocabulary import Status
from opparity._store.totals import RunTotals

_NOT_UNDER_TEST = ("python", "opparity", "numpy", "scipy")
_LONGEST_QUOTE = 200


def entries_for(
    totals: RunTotals,
    settings: Settings,
    versions: Mapping[str, str],
    reason: str | None = None,
    existing: Sequence[KnownFailure] = (),
) -> list[KnownFailure]:
    """Without those that an existing entry, or another of these, makes needless."""
    # No upper bound, so that after an upgrade an entry that was fixed is reported as stale.
    tested = {name: Version(str(version)) for name, version in versions.items() if name not in _NOT_UNDER_TEST}
    ranges = tuple(f"{name}>={version.major}.{version.minor}" for name, version in tested.items())
    proposed = [
        KnownFailure(
            **vars(scope),
            op=(glob.escape(name),),
            target=(settings.target.lower(),),
            device=(settings.device.partition(":")[0],),
            versions=ranges,
            reason=reason or _quoted(totals.finding(record.key), name),
        )
        for name, record in totals.records()
        for scope in record.scopes or [_scope_of(totals.finding(record.key))]
    ]
    in_force = [e for e in existing if e.is_for(settings.target, settings.device) and is_in_range(e, versions)]
    subjects = {glob.escape(name): name for name in totals.tallies}
    return [
        entry
        for entry in _fewest(proposed)
        if not any(other.names(subjects[entry.op[0]]) and other.includes(entry) for other in in_force)
    ]


def _fewest(entries: Iterable[KnownFailure]) -> list[KnownFailure]:
    kept: dict[tuple[str, ...], list[KnownFailure]] = {}
    for entry in entries:
        others = kept.setdefault(entry.op, [])
        twin = next((other for other in others if replace(other, dtype=entry.dtype) == entry), None)
        if twin and twin.dtype and entry.dtype:
            entry = replace(entry, dtype=tuple(sorted({*twin.dtype, *entry.dtype})))
        if not any(other.includes(entry) for other in others):
            others[:] = [*(other for other in others if not entry.includes(other)), entry]
    return [entry for others in kept.values() for entry in others]


def _scope_of(finding: Finding) -> Scope:
    """For a folder from before findings were stored with scopes, which says only how the smallest case failed."""
    if finding.status is not Status.FAIL:
        return Scope(symptom=(finding.status.value,), severity=finding.severity)
    return Scope(check=(finding.check,), dtype=(finding.dtype or NO_DTYPE,), severity=finding.severity)


def _quoted(finding: Finding, subject: str) -> str:
    message = " ".join(finding.message.split())
    message = f"{message[:_LONGEST_QUOTE]}..." if len(message) > _LONGEST_QUOTE else message
    owner = f" of {finding.op}" if finding.op != subject else ""
    return f"finding {finding.id}{owner}: {message}; {' '.join(finding.trigger.split())}"
