"""What a process needs in order to run cases: the target, the subjects and their generators."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opparity._cases.case import Case
from opparity._cases.generate import Generator, Key, Space
from opparity._catalog.op import Op
from opparity._checks.outcome import Failure, Outcome
from opparity._checks.runner import Runner, Watch
from opparity._checks.subject import Subject
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check
from opparity._engine.sources import Source, import_extension
from opparity._repro import script
from opparity._targets import registry
from opparity._targets.base import Target


@dataclass(frozen=True)
class Request:
    source: Source
    checks: frozenset[Check]
    items: tuple[Case | Key, ...]
    """Keys are turned into cases where they are run, which keeps the coordinator out of the way."""
    space: Space | None = None


@dataclass(frozen=True)
class Given:
    """What the coordinator needs to know about a subject with inputs of its own."""

    case: Case
    own_reference: bool


class Bench:
    def __init__(self, settings: Settings, imports: Sequence[str] = (), timeout: float | None = None) -> None:
        """`imports` load devices, backends and operators. `timeout` is for one case in a worker."""
        for name in imports:
            import_extension(name)
        self.settings, self.imports, self.timeout = settings, tuple(imports), timeout
        self.target: Target = registry.create(settings.target, settings.target_options, settings.device)
        self.target.timeout = timeout
        self.runner = Runner(self.target, settings)
        self.subject = functools.lru_cache(maxsize=16)(self._load)
        self.generator = functools.lru_cache(maxsize=16)(self._generator)

    def given(self, source: Source) -> Given:
        subject = self.subject(source)
        assert subject.case is not None
        return Given(subject.case, subject.own_reference)

    def cases(self, request: Request) -> Sequence[Case]:
        if not any(isinstance(item, Key) for item in request.items):
            return request.items  # type: ignore[return-value]
        generator = self.generator(request.source.entry, request.space)
        return [generator.case(item) if isinstance(item, Key) else item for item in request.items]

    def evaluate(self, request: Request, watch: Watch | None = None) -> list[Outcome]:
        return self.runner.evaluate(self.subject(request.source), self.cases(request), request.checks, watch)

    def write_repro(self, source: Source, failure: Failure, heading: str, path: Path) -> bool:
        origin = script.Origin(source.file, source.symbol) if source.file else None
        context = script.Context(self.target, self.settings, self.imports, self.timeout)
        return script.write(path, heading, failure, self.subject(source), origin, context)

    def _load(self, source: Source) -> Subject:
        return source.load(self.settings.seed)

    def _generator(self, op: Op, space: Space) -> Generator:
        return Generator(op.name, op.generate, space, self.settings.seed, self.target.place)
