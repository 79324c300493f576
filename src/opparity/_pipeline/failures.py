"""The failures that a subject keeps for explaining: a bounded sample, which can be stored as JSON."""

import dataclasses
import pickle
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from opparity._cases import codec
from opparity._cases.case import Case
from opparity._cases.observation import Slot
from opparity._checks.outcome import Failure, Mismatch
from opparity._core.vocabulary import Check, Severity
from opparity._explain.traits import facts_of, size_class
from opparity._store import records
from opparity._store.records import SetAside

FIRST_OF_A_KIND = 400
FIRST_OF_A_SORT = 8
"""Beyond the first of a kind, each severity, dtype, form and kind of layout still gets this many."""


class FailureSample:
    def __init__(self, compressed: bool) -> None:
        """`compressed` is for runs in which every subject holds its failures until the end."""
        self.set_aside: Counter[tuple[Check, str]] = Counter()
        self._compressed = compressed
        self._batches: list[list[Failure] | bytes] = []
        self._counts: Counter[tuple[Any, ...]] = Counter()
        self._plainest: dict[tuple[Any, ...], list[tuple[frozenset[str], int]]] = {}

    def __bool__(self) -> bool:
        return bool(self._batches)

    def admit(self, failures: Iterable[Failure]) -> tuple[list[Failure], tuple[SetAside, ...]]:
        """Those that were kept, and the rest."""
        kept, rest = [], Counter[tuple[Check, str]]()
        for failure in failures:
            kind, case = failure.mismatch.kind, failure.case
            sort = (*kind, failure.severity, case.dtype, case.form, case.strided)
            plainer = self._is_plainer(sort, case)
            if plainer or self._counts[kind] < FIRST_OF_A_KIND or self._counts[sort] < FIRST_OF_A_SORT:
                self._counts.update([kind, sort])
                kept.append(failure)
            else:
                rest[kind] += 1
        if kept:
            self._batches.append(zlib.compress(pickle.dumps(kept), 1) if self._compressed else kept)
        self.set_aside.update(rest)
        return kept, tuple(SetAside(*kind, count) for kind, count in rest.items())

    def _is_plainer(self, sort: tuple[Any, ...], case: Case) -> bool:
        """Whether it lacks something that each kept failure has, so that their known failures might not cover it."""
        facts, earlier = facts_of(case), self._plainest.setdefault(sort, [])
        if any(traits <= facts.traits and size <= facts.elements for traits, size in earlier):
            return False
        earlier.append((facts.traits, size_class(facts.elements)))
        return True

    def failures(self) -> list[Failure]:
        lists = (pickle.loads(zlib.decompress(one)) if isinstance(one, bytes) else one for one in self._batches)
        return [failure for failures in lists for failure in failures]


def encode(failures: Sequence[Failure]) -> dict[str, Any] | None:
    """Each case once, since the calls of one graph all name each other. None if a case is not plain data."""
    cases: dict[int, tuple[int, Case]] = {}

    def number(case: Case) -> int:
        return cases.setdefault(id(case), (len(cases), case))[0]

    try:
        rows = [
            {
                "mismatch": dataclasses.asdict(failure.mismatch),
                "severity": failure.severity,
                "case": number(failure.case),
                "ran": number(failure.ran),
                "cotangents": [[*slot, codec.encode(tensor)] for slot, tensor in failure.cotangents.items()],
                "company": [number(case) for case in failure.company],
                "random": failure.random,
            }
            for failure in failures
        ]
        return {"rows": rows, "cases": [codec.encode(case) for _, case in cases.values()]} if rows else {}
    except TypeError:
        return None


def decode(data: dict[str, Any]) -> list[Failure]:
    """Raises ValueError for anything that `encode` did not write."""
    try:
        cases = [codec.decode(case) for case in data.get("cases", ())]
        return [
            Failure(
                records.typed(row["mismatch"], Mismatch),
                Severity(row["severity"]),
                cases[row["case"]],
                cases[row["ran"]],
                {Slot(kind, name): codec.decode(tensor) for kind, name, tensor in row["cotangents"]},
                tuple(cases[number] for number in row["company"]),
                row["random"],
            )
            for row in data.get("rows", ())
        ]
    except Exception as error:
        raise ValueError(f"its failures cannot be decoded ({error})") from None
