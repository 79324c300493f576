"""Opens run folders: one, or the shards of one run."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from opparity._core.errors import UsageError
from opparity._core.result import Result
from opparity._store import model, records
from opparity._store.model import Model
from opparity._store.records import Finished, Header, Record
from opparity._store.totals import RunTotals

HEADER, RESULTS, REPROS = "run.json", "results.jsonl", "repros"


class Run(NamedTuple):
    header: Header
    totals: RunTotals
    result: Result


def open_run(folders: Sequence[Path]) -> Run:
    if located := next((folder for folder in folders if model_file(folder)), None):
        raise UsageError(f"{located} was made by `locate` or `check --from`, so it is not a sweep or a shard of one.")
    headers = [header_of(folder) for folder in folders]
    first, seen = headers[0], dict[int, Path]()
    for folder, header in zip(folders, headers, strict=True):
        if found := differences(first, header) + _differing("shards", first.shard.count, header.shard.count):
            raise UsageError(f"{folders[0]} and {folder} are not shards of one run: {'; '.join(found)}.")
        if header.shard.index in seen:
            raise UsageError(f"{seen[header.shard.index]} and {folder} both hold shard {header.shard}.")
        seen[header.shard.index] = folder
    totals = RunTotals(entry.name for entry in first.sweep.subjects)
    for folder in folders:
        replay(folder, totals.add)
    count = first.shard.count
    absent = [f"{index}/{count}" for index in range(1, count + 1) if index not in seen]
    notes = [f"no folder was given for shard {', '.join(absent)}"] if absent else []
    return Run(first, totals, totals.result(first.sweep.settings, [*first.notes, *notes]))


def with_shards(folders: Sequence[Path]) -> list[Path]:
    """A folder that is no run itself stands for the run folders in it, as CI leaves the shards that it downloads."""

    def within(folder: Path) -> list[Path]:
        if os.path.lexists(folder / HEADER) or os.path.lexists(folder / model.FILE):
            return [folder]
        return sorted(header.parent for header in folder.glob(f"*/{HEADER}")) or [folder]

    return [shard for folder in folders for shard in within(folder)]


def header_of(folder: Path) -> Header:
    path = folder / HEADER
    try:
        if not path.is_file():
            lack = f"has no {HEADER}" if folder.is_dir() else "is a file" if folder.exists() else "does not exist"
            raise UsageError(f"{folder} is not a run folder: it {lack}. `opparity check --out DIR` makes one.")
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    return _document(path, records.FORMAT, records.VERSION, Header)


def model_file(place: Path) -> Path | None:
    """What `locate` left in this folder, unless a sweep is there too. The file itself may be named instead."""
    file = place if place.name == model.FILE else place / model.FILE
    holds_sweep = os.path.lexists(place / HEADER) and os.path.lexists(place / RESULTS)
    return file if os.path.lexists(file) and not holds_sweep else None


def model_in(file: Path) -> Model:
    found = _document(file, model.FORMAT, model.VERSION, Model)
    return model.relocated(found, lambda repro: file.parent.resolve() / repro.name)


def _document(path: Path, name: str, newest: int, kind: Any) -> Any:
    try:
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict) or data.get("format") != name:
            raise ValueError("opparity did not write it")
        if not isinstance(version := data.get("version"), int) or version <= newest:
            return records.unsealed(data, kind)
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read: {_cause(error)}.") from None
    raise UsageError(f"{path} has format version {version!r}, and this opparity reads {newest}. Upgrade it.")


def replay(folder: Path, take: Callable[[Record], None]) -> int:
    """Feed each record to `take`. Returns the bytes that they fill, which leaves out a line that was cut short."""
    path, size = folder / RESULTS, 0
    for number, line in enumerate(_lines(path), 1):
        try:
            if line.strip():
                record = records.unsealed(json.loads(line), Record)
                take(relocated(record, lambda repro: folder.resolve() / REPROS / repro.name))
        except (ValueError, RecursionError) as error:
            if not line.endswith(b"\n") and b"\r" not in line:
                break
            advice = "Delete that line and all after it, and --resume does their work again."
            raise UsageError(f"{path} is damaged at line {number}: {_cause(error)}. {advice}") from None
        size += len(line)
    return size


def relocated(record: Record, move: Callable[[Path], Path]) -> Record:
    """Repros are stored by relative path, so that a folder can be moved."""
    if not isinstance(record, Finished):
        return record
    shares = (
        structs.replace(share, finding=model.moved(share.finding, move)) if share.finding else share
        for share in record.findings
    )
    return structs.replace(record, findings=tuple(shares))


def differences(first: Header, second: Header) -> list[str]:
    """What would make their results differ. Where the user's files lie does not."""
    one, other = conditions(first), conditions(second)
    found = [text for name in one | other for text in _differing(name, one.get(name), other.get(name))]
    if _subjects(first) != _subjects(second):
        found.append("the operators or subjects differ")
    files = first.sweep.files, second.sweep.files
    changed = [name for name in files[0] | files[1] if files[0].get(name) != files[1].get(name)]
    return found + [f"the contents of {name} differ" for name in changed]


def conditions(header: Header) -> dict[str, Any]:
    """The settings and package versions, as plain data."""
    sweep = header.sweep
    # A setting that is newer than the folder is decoded as unset, and only a copy has its default.
    settings = records.plain(dataclasses.replace(sweep.settings))
    settings["checks"] = sweep.settings.checks and sorted(sweep.settings.checks)
    imports = [Path(name).name for name in sweep.imports]
    return records.plain(settings | {"imports": imports, "timeout": sweep.timeout, "time": sweep.time}) | {
        name: version for name, version in header.versions.items() if name != "python"
    }


def _subjects(header: Header) -> list[tuple[Any, ...]]:
    return [(entry.name, entry.op, entry.symbol) for entry in header.sweep.subjects]


def _differing(name: str, one: Any, other: Any) -> list[str]:
    return [f"{name} is {one} in one and {other} in the other"] if one != other else []


def _lines(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from file
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError | UnicodeError | RecursionError):
        return "it is not valid JSON"
    return str(error.strerror if isinstance(error, OSError) else error)
