"""The user's example, and the reference's word on which other calls are valid."""

from collections import Counter
from dataclasses import replace
from typing import Any

from opparity import _torch_private as private
from opparity._cases.case import Case
from opparity._cases.observation import as_tensor
from opparity._checks.pending import out_of_scope
from opparity._checks.reference import LiveReference, run_reference
from opparity._checks.runs import Run
from opparity._checks.subject import Subject

_LAST_WRITE_WINS = ("scatter", "index_copy", "index_put", "_index_put_impl", "put", "max_unpool2d", "max_unpool3d")


class Example:
    def __init__(self, subject: Subject, case: Case, device: str) -> None:
        """Raises `Rejected`."""
        self.subject = subject
        self.case = replace(case.map(lambda _, spec: replace(spec, requires_grad=False)), example=case)
        reference = run_reference(subject, self.case, device)
        self._convention, self._non_finite = reference.convention, _non_finite(reference.eager)
        self.needs_distinct_indices = self._watched(self.case).last_write_wins
        """The reference writes by index, so its result is undefined if an index repeats."""

    def steps(self, case: Case) -> int:
        """How many operators the reference calls."""
        return self._watched(case).steps

    def _watched(self, case: Case) -> "_Watcher":
        reference = LiveReference(self.subject, case, self._convention)
        with _Watcher() as watcher:
            reference.run(case.seed)
        return watcher

    def result(self, case: Case) -> Run | None:
        """The reference's run, unless it raises, or gives a kind of non-finite value that the example did not."""
        try:
            run = LiveReference(self.subject, case, self._convention).eager
        except Exception:
            return None
        return run if _non_finite(run) <= self._non_finite else None

    def is_valid(self, case: Case) -> bool:
        return self.result(case) is not None

    def is_promised(self, case: Case) -> bool:
        """Whether it is valid, and within the subject's contract."""
        return not out_of_scope(self.subject, case) and self.is_valid(case)


def _non_finite(run: Run) -> set[str]:
    found: Counter[str] = Counter()
    for value in run.of_kind("output").values():
        if (tensor := as_tensor(value)) is not None and tensor.itemsize > 1:
            found.update(nan=int(tensor.isnan().any()), inf=int(tensor.isinf().any()))
    return set(+found)


class _Watcher(private.DispatchMode):
    last_write_wins, steps = False, 0

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.steps += 1
        if private.op_name(op).removeprefix("aten::").removesuffix("_") in _LAST_WRITE_WINS:
            named = private.by_name(op, args, kwargs)
            self.last_write_wins |= not (named.get("accumulate") or named.get("reduce") or "value" in named)
        return op(*args, **kwargs)
