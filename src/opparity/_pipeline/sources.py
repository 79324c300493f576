"""Where a subject comes from, in a form that can be sent to a worker."""

from dataclasses import dataclass, replace
from pathlib import Path

from opparity._catalog import lookup
from opparity._catalog.op import Op
from opparity._checks import subject
from opparity._checks.subject import Subject
from opparity._core.settings import Settings
from opparity._pipeline import kernelbench, user_files


@dataclass(frozen=True)
class Source:
    """A catalog operator, perhaps with an implementation in a file; a subject file; or a subject in this process."""

    op: str | None = None
    file: Path | None = None
    symbol: str = "fn"
    live: Subject | None = None
    limited: bool = False
    """Whether a subject file's inputs must keep to the limit on a case's bytes."""
    seed: int | None = None
    """The seed under which the file is loaded, when that is not the run's."""
    revision: int | None = None
    """Of the catalog entry, when a golden was recorded with an earlier one."""
    stored: bool = False
    """Whether the reference's results are kept in a golden, so that even PyTorch's own operator is on trial."""
    label: str | None = None
    """The name to report it under, when that is not its own: a model's spelling of an operator, or a workload's."""
    solution: Path | None = None
    """The file with `ModelNew`, when `file` is a KernelBench problem."""
    alone: bool = False
    """Whether the subject is its own reference, even if it has another."""

    @property
    def name(self) -> str:
        return self.label or (self.live.name if self.live else self.op or (self.file.name if self.file else ""))

    @property
    def entry(self) -> Op | None:
        return self.live.op if self.live else lookup.find(self.op).at(self.revision) if self.op else None

    @property
    def is_catalog_op(self) -> bool:
        """Whether the subject and the reference are both PyTorch's own operator."""
        if self.live:
            return self.live.is_catalog_op and self.live.own_reference
        return self.file is None and self.entry is not None and self.entry.impl is None

    def load(self, settings: Settings) -> Subject:
        if self.alone:
            return replace(replace(self, alone=False).load(settings).against_itself(), notes=())
        if self.live:
            return self.live
        if self.file is None:
            assert self.entry is not None
            return replace(subject.for_op(self.entry), name=self.name)
        seed = settings.seed if self.seed is None else self.seed
        if self.solution:
            return kernelbench.subject_of(self.file, self.solution, self.name, seed, self.limited)
        return user_files.subject_in(
            self.file, self.symbol, self.entry, self.name, replace(settings, seed=seed), self.limited
        )
