"""What a process needs in order to run cases: the target, the subjects and their generators."""

import functools
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from opparity._cases.case import Case
from opparity._cases.generate import Generator, Key, Space
from opparity._catalog.op import Op
from opparity._checks.outcome import Outcome
from opparity._checks.runner import Runner, Watch
from opparity._checks.subject import Contract, Subject
from opparity._checks.survey import Survey, survey
from opparity._core.settings import Settings, is_file_name, target_file
from opparity._core.vocabulary import Check, Status
from opparity._pipeline import limits
from opparity._pipeline.batches import filed
from opparity._pipeline.sources import Source
from opparity._pipeline.user_files import import_extension, target_in
from opparity._targets import registry
from opparity._targets.base import Target
from opparity._vary.variations import Variations, Wanted, variations
from opparity._workers.file_bundle import under

_MUCH = 2**24


@dataclass(frozen=True)
class Request:
    source: Source
    checks: frozenset[Check]
    items: tuple[Case | Key, ...]
    """Keys are turned into cases where they are run, which keeps the coordinator out of the way."""
    space: Space | None = None
    scope: str = ""
    """Graphs are reused within a scope and not beyond it, so that what an executor ran before cannot change a batch."""
    until: float | None = None
    """On the coordinator's monotonic clock. Cases that a worker has not judged by then are left out."""
    patience: float | None = None
    """A shorter limit for each case than the run's."""


@dataclass(frozen=True)
class Job(Request):
    """A request that says for itself how its cases are run."""

    def perform(self, context: "RunContext", watch: Watch | None) -> list[Outcome]:
        raise NotImplementedError


@dataclass(frozen=True)
class UserInputs:
    """What the coordinator needs to know about a subject with inputs of its own."""

    case: Case
    own_reference: bool
    contract: Contract
    is_file: bool
    free_sizes: bool
    """Whether it is a model file with dimensions that it leaves open."""


class RunContext:
    def __init__(
        self,
        settings: Settings,
        imports: Sequence[str] = (),
        timeout: float | None = None,
        *,
        root: Path | None = None,
        allow: Callable[[float], None] = lambda seconds: None,
        elsewhere: bool = False,
    ) -> None:
        """`imports` load devices, backends and operators. `timeout` is for one case in a worker.

        In a worker, `root` holds copies of the user's files and `allow` sets the seconds that it has left.
        A context whose cases all run `elsewhere` does not need the device.
        """
        self.settings, self.timeout, self.root, self.allow = settings, timeout, root, allow
        self.imports = tuple(str(under(root, Path(name))) if is_file_name(name) else name for name in imports)
        for name in self.imports:
            import_extension(name)
        if not elsewhere:
            registry.verify(settings.device)
        if own := target_file(settings.target):
            kind = target_in(under(root, own[0]), own[1])
            self.target: Target = kind("", settings.target_options, settings.device)
        else:
            self.target = registry.create(settings.target, settings.target_options, settings.device)
        self.target.timeout = timeout
        if settings.oracle_device and not elsewhere:
            registry.verify(settings.oracle_device, torch.float64)
        self.runner = Runner(self.target, settings)
        self.subject = functools.lru_cache(maxsize=16)(self._load)
        self.generator = functools.lru_cache(maxsize=16)(self._generator)
        self._scope, self._held_weights = "", False

    def ready(self) -> None:
        """Calling this on an executor waits for its worker to start."""

    def given(self, source: Source) -> UserInputs:
        subject = self.subject(source)
        assert subject.case is not None
        free = subject.binding is not None and subject.binding.has_free_sizes
        return UserInputs(subject.case, subject.own_reference, subject.contract, subject.binding is not None, free)

    def survey(self, source: Source, cases: Sequence[Case]) -> Survey:
        with self.runner.surroundings(subject := self.subject(source)):
            return survey(subject, cases, self.settings.device)

    def variations(self, source: Source, case: Case, wanted: Wanted) -> Variations:
        with self.runner.surroundings(subject := self.subject(source)):
            return variations(subject, case, self.target, wanted)

    def cases(self, request: Request) -> Sequence[Case]:
        if not any(isinstance(item, Key) for item in request.items):
            return request.items  # type: ignore[return-value]
        generator = self.generator(request.source.entry, request.space)
        return [generator.case(item) if isinstance(item, Key) else item for item in request.items]

    def evaluate(self, request: Request, watch: Watch | None = None) -> list[Outcome]:
        if isinstance(request, Job):
            return request.perform(self, watch)
        if request.scope != self._scope:
            self._scope, self.runner = request.scope, Runner(self.target, self.settings)
            if self._held_weights:
                # Graphs are full of cycles, and each holds a copy of its tensors.
                gc.collect()
        self._held_weights = any(
            isinstance(item, Case) and (item.heavy or item.elements > _MUCH) for item in request.items
        )
        cases, subject = self.cases(request), self.subject(request.source)
        limited = request.space is not None and not self.settings.huge
        excesses = [limits.excess_of(case) if limited else None for case in cases]
        kept = [position for position, excess in enumerate(excesses) if not excess]
        told = watch and (lambda phase, positions: watch(phase, [kept[position] for position in positions]))
        outcomes = iter(self.runner.evaluate(subject, [cases[position] for position in kept], request.checks, told))
        return [
            filed(Outcome(Status.INCONCLUSIVE, reason=excess) if excess else next(outcomes), case)
            for case, excess in zip(cases, excesses, strict=True)
        ]

    def _load(self, source: Source) -> Subject:
        here = replace(source, file=source.file and under(self.root, source.file))
        here = replace(here, solution=source.solution and under(self.root, source.solution))
        return here.load(self.settings)

    def _generator(self, op: Op, space: Space) -> Generator:
        return Generator(op.name, op.generate, space, self.settings.seed, self.target.place)
