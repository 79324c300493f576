"""Which goldens of a folder are replayed, and on what. Only the command line and the catalog supply code."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from opparity._catalog import lookup
from opparity._core.config.loading import is_file_name
from opparity._core.errors import UsageError, unknown
from opparity._goldens import folder
from opparity._goldens.folder import Damaged, Files
from opparity._pipeline.sources import Source


@dataclass(frozen=True)
class Entry:
    stem: str
    files: Files
    source: Source
    obstacle: Damaged | str | None = None
    """Why it cannot be replayed."""
    cases: int = 0
    checksum: str = ""


@dataclass
class Selection:
    entries: list[Entry] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """Operators without a golden: of those asked for, or else of the catalog."""
    origins: dict[str, None] = field(default_factory=dict)


def select(path: Path, asked: Sequence[Source]) -> Selection:
    """Operators narrow the choice. Subject files add to it."""
    found = folder.listing(path)
    if not found:
        raise UsageError(f"{path} holds no goldens. `opparity record OP... --out DIR` makes them.")
    wanted: dict[str, Source] = {}
    for source in asked:
        if wanted.setdefault(folder.stem_of("operator" if source.op else "file", source.name), source) != source:
            raise UsageError(f"Two files are named {source.name}, and a golden goes by its file's name. Pass one.")
    operators = [source.name for source in asked if source.op]
    selection = Selection()
    for stem, files in found.items():
        if stem in wanted or not operators:
            selection.entries.append(_entry(stem, files, wanted.get(stem), selection))
    # Each needs a name of its own in the results, and a file may be named like an operator.
    names = Counter(entry.source.name for entry in selection.entries)
    selection.entries = [
        replace(entry, source=Source(entry.stem)) if entry.obstacle and names[entry.source.name] > 1 else entry
        for entry in selection.entries
    ]
    if lacking := [source for stem, source in wanted.items() if stem not in found and not source.op]:
        recorded = [name for name in names if is_file_name(name)]
        raise unknown("subject file", lacking[0].name, recorded, f"{path} holds no golden of a file by that name.")
    selection.missing = sorted(n for n in operators or lookup.native() if folder.stem_of("operator", n) not in found)
    return selection


def _entry(stem: str, files: Files, given: Source | None, selection: Selection) -> Entry:
    try:
        golden = folder.header_of(stem, files)
        # The hash in a file's name is too short to rule this out.
        if given and (golden.name, golden.kind == "operator") != (given.name, bool(given.op)):
            raise Damaged(files["json"], f"it holds {golden.name}")
    except Damaged as damage:
        name = next((name for name in lookup.native() if folder.stem_of("operator", name) == stem), stem)
        return Entry(stem, files, given or Source(name), damage)
    selection.origins[f"torch {golden.versions.get('torch', '?')} ({golden.machine})"] = None
    entry = Entry(stem, files, given or Source(golden.name), None, len(golden.cases), golden.tensors_sha256)
    if golden.kind == "file":
        passed = replace(entry, source=replace(entry.source, seed=golden.seed))
        return passed if given else replace(entry, obstacle=f"{golden.name} is replayed only if you pass that file")
    if given is None and not _in_catalog(golden.name):
        return replace(entry, obstacle=f"{golden.name} is not in the catalog here; it may need --import or an extra")
    if golden.revision > lookup.find(golden.name).revision:
        return replace(entry, obstacle=f"{golden.name} was recorded from a later catalog; upgrade opparity")
    return replace(entry, source=replace(entry.source, revision=golden.revision))


def _in_catalog(name: str) -> bool:
    if name in lookup.native():
        return True
    try:
        return re.fullmatch(r"[\w.]+", name) is not None and lookup.find(name).name == name
    except UsageError:
        return False
