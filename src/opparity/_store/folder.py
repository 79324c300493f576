"""Writes a run folder. Results are only ever appended, so a run can be stopped at any instant."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from opparity._core.errors import UsageError, unusable_out
from opparity._core.files import PARTIAL, replace_file
from opparity._core.locks import lock
from opparity._store import reading, records
from opparity._store.reading import HEADER, REPROS, RESULTS
from opparity._store.records import Header, Planned, Record


class RunFolder:
    def __init__(self, path: Path, resume: bool) -> None:
        """Takes the folder's lock, which the system releases however this process ends."""
        self.path, self.repros = path, path / REPROS
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._refuse_foreign()
            self._log = (path / RESULTS).open("a+b", buffering=0)
        except OSError as error:
            raise unusable_out(path, error) from None
        try:
            self._lock()
            self.earlier = reading.header_of(path) if (path / HEADER).exists() else None
            if self.earlier and not resume:
                raise UsageError(f"{path} already holds a run. Continue it with --resume, or name another folder.")
        except UsageError:
            self.close()
            raise
        self._holds_results = self.earlier is not None

    def begin(self, header: Header) -> None:
        if self.earlier is None:
            replace_file(self.path / HEADER, records.sealed(header, indent=1))
            return
        found = reading.differences(self.earlier, header)
        if self.earlier.shard != header.shard:
            found.append(f"the folder holds shard {self.earlier.shard}")
        if found:
            raise UsageError(f"This is not the run that {self.path} holds, so it cannot resume it: {'; '.join(found)}.")

    def replay(self, take: Callable[[Record], None]) -> None:
        """Feed the earlier records to `take`, and leave the log ready for the next."""
        size = reading.replay(self.path, take)
        self._log.truncate(size)
        self._log.seek(max(size - 1, 0))
        if size and self._log.read(1) != b"\n":
            self._log.write(b"\n")

    def append(self, record: Record) -> None:
        left = memoryview(records.sealed(reading.relocated(record, lambda repro: Path(REPROS, repro.name))))
        while left:
            left = left[self._log.write(left) :]
        self._holds_results |= not isinstance(record, Planned)

    def give_up(self) -> None:
        """After a refusal, so that the corrected command can use the same folder."""
        if not self._holds_results:
            for name in (HEADER, RESULTS):
                (self.path / name).unlink(missing_ok=True)

    def close(self) -> None:
        with contextlib.suppress(OSError), self._log:
            os.fsync(self._log.fileno())

    def _refuse_foreign(self) -> None:
        if (self.path / HEADER).exists():
            reading.header_of(self.path)
            return
        # A run that was killed as it began leaves an empty log, and perhaps half a header.
        log = self.path / RESULTS
        ours = {log, *self.path.glob(f"{HEADER}*{PARTIAL}")} if log.is_file() and not log.stat().st_size else set()
        if names := sorted(entry.name for entry in self.path.iterdir() if entry not in ours):
            raise UsageError(f"--out {self.path} holds other files, such as {names[0]}. Name a new or empty folder.")

    def _lock(self) -> None:
        try:
            lock(self._log)
        except BlockingIOError:
            raise UsageError(f"{self.path} is in use by another run. Wait for it, or name another folder.") from None
        except OSError as error:
            raise UsageError(f"{self.path} is on a file system that cannot lock it: {error.strerror}.") from None
