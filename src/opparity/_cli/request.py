"""What `opparity check` was asked for, before any name in it has been looked up."""

from dataclasses import dataclass, field

from opparity._core.settings import DEFAULT_TIMEOUT, Settings
from opparity._store.records import Entry, Header, Shard


@dataclass(frozen=True)
class Request:
    subjects: tuple[str, ...] = ()
    impl: str | None = None
    settings: Settings = field(default_factory=Settings)
    imports: tuple[str, ...] = ()
    timeout: float = DEFAULT_TIMEOUT
    time: float | None = None
    shard: Shard = field(default_factory=Shard)
    entries: tuple[Entry, ...] = ()
    """In place of `subjects` and `impl`, when they come from a run folder."""

    @classmethod
    def of(cls, header: Header) -> "Request":
        sweep = header.sweep
        return cls((), None, sweep.settings, sweep.imports, sweep.timeout, sweep.time, header.shard, sweep.subjects)
