"""A case between the two sides: what the reference made of it, and whether the subject should get it at all."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case
from opparity._cases.layouts import OVERLAPPING, overlaps
from opparity._cases.observation import Slot, as_tensor, identical
from opparity._catalog.overloads import Caught
from opparity._checks.calls import Call
from opparity._checks.reference import LiveReference, run_reference
from opparity._checks.runs import Run
from opparity._checks.subject import Subject
from opparity._checks.trial import Reference, Trial, live_evidence
from opparity._core.errors import summary
from opparity._judge.evidence import Evidence


@dataclass
class Pending:
    """A case that the reference has run and the target has not."""

    position: int
    asked: Case
    subject: Subject
    reference: Reference

    @property
    def graph_key(self) -> tuple[Any, ...]:
        case, op = self.reference.case.origin, self.subject.op
        return (
            self.subject.function,
            op and op.defined_part,
            case.signature,
            tuple(t.values for t in case.state.values()),
        )

    def may_follow(self, group: Sequence["Pending"]) -> bool:
        """Whether a graph that has run these cases, in this order, is as good for this one as a graph of its own."""
        history, last = self.reference.case.history, group[-1].reference.case
        if self.subject.op is not None or not (history or last.history):
            return True
        return bool(last.history) and history == (*last.history, last.alone())


@dataclass
class Refusal:
    """An invalid call that the reference has rejected, as the subject must."""

    case: Case
    error: BaseException


class References:
    """Where a runner gets what the reference makes of each case. These run it; a replay's read it from goldens."""

    live = True

    def run(self, subject: Subject, case: Case, device: str) -> Reference:
        """Raises `Rejected`."""
        return run_reference(subject, case, device)

    def as_compared(self, run: Run) -> Run:
        return run

    def evidence(self, trial: Trial) -> Evidence:
        return live_evidence(trial)


def out_of_scope(subject: Subject, case: Case) -> str | None:
    """Why the user's implementation never promised this call."""
    if case.program is not None:
        return None
    signed = case.construction or case
    if subject.signature is not None:
        try:
            subject.signature.bind(*signed.args, **signed.kwargs)
        except TypeError as error:
            return f"the implementation's signature does not take it ({error})"
    if subject.binding and not subject.binding.takes([spec.shape for spec in case.arguments.values()]):
        return "the file fixes other sizes"
    if subject.only is not None:
        plain = replace(case, form="function", backward=None, producer=None, transform=None)
        tensors = InputBuffers.of(plain).fresh().tensors
        try:
            wanted = Call(subject.only, plain, subject.objects).direct(*(tensors[name] for name in plain.arguments))
        except (TypeError, IndexError) as error:
            return f"`only` does not take it ({summary(error, 100)})"
        if not wanted:
            return "`only` rejects it"
    return None


def overloads_of(reference: Reference) -> frozenset[str]:
    """The ATen overloads that it calls, forward and backward."""
    caught = Caught()
    if isinstance(reference, LiveReference) and not reference.case.huge:
        staged = reference.experiment()
        with contextlib.suppress(Exception), caught:
            staged.run()
    return frozenset(name for name in caught.names if name.startswith("aten."))


def writes_to_overlap(reference: Reference) -> bool:
    """The result of that is undefined, and PyTorch does not always notice."""
    for name, spec in reference.case.tensors.items():
        if spec.given is None and spec.layout in OVERLAPPING and overlaps(spec.shape, spec.geometry.strides):
            after = as_tensor(reference.eager.seen.get(Slot("input", name)))
            if after is not None and not identical(after, reference.values[name]):
                return True
    return False
