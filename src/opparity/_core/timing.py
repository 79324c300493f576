"""What `opparity check --bench` measures."""

from dataclasses import dataclass

from opparity._core.vocabulary import Status


@dataclass(frozen=True)
class Timing:
    """One subject's forward call. It has times only if the subject passed the run, and this call too."""

    op: str
    status: Status
    call: str | None = None
    subject_ns: int | None = None
    reference_ns: int | None = None
    note: str = ""

    @property
    def speedup(self) -> float | None:
        return self.reference_ns / self.subject_ns if self.subject_ns and self.reference_ns else None
