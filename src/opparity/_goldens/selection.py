"""Which goldens of a folder are replayed, and on what. Only the command line and the catalog supply code."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opparity._catalog import lookup
from opparity._checks.subject import Subject
from opparity._core.errors import UsageError, unknown
from opparity._core.settings import Settings, is_file_name
from opparity._goldens import folder
from opparity._goldens.folder import Damaged, Files
from opparity._goldens.replay import Replay, limit_memory
from opparity._pipeline.sources import Source
from opparity._pipeline.suites import Suite


class _Limited(Source):
    """An operator whose worker is held to a limit on memory, even if it only runs a repro."""

    def load(self, settings: Settings) -> Subject:
        limit_memory(0)
        return super().load(settings)


def select(path: Path, asked: Sequence[Suite]) -> tuple[list[Replay], list[str]]:
    """The goldens to replay, and the operators without one: of those asked for, or else of the catalog.

    Operators narrow the choice. Subject files add to it.
    """
    found = folder.listing(path)
    if not found:
        raise UsageError(f"{path} holds no goldens. `opparity record OP... --out DIR` makes them.")
    wanted: dict[str, Suite] = {}
    for suite in asked:
        name = suite.source.name
        if wanted.setdefault(folder.stem_of("operator" if suite.source.op else "file", name), suite) is not suite:
            raise UsageError(f"Two files are named {name}, and a golden goes by its file's name. Pass one.")
    operators = [suite.source.name for suite in asked if suite.source.op]
    stems = [stem for stem in found if stem in wanted or not operators]
    chosen = [_replay(stem, found[stem], wanted.get(stem)) for stem in stems]
    if lacking := [suite.source.name for stem, suite in wanted.items() if stem not in found and not suite.source.op]:
        recorded = [replay.source.name for replay in chosen if is_file_name(replay.source.name)]
        raise unknown("subject file", lacking[0], recorded, f"{path} holds no golden of a file by that name.")
    # Each needs a name of its own in the results, and a file may be named like an operator.
    names = Counter(replay.source.name for replay in chosen)
    for replay in chosen:
        if replay.obstacle and names[replay.source.name] > 1:
            replay.source = Source(replay.stem)
    return chosen, sorted(n for n in operators or lookup.native() if folder.stem_of("operator", n) not in found)


def _replay(stem: str, files: Files, asked: Suite | None) -> Replay:
    given, named = asked and asked.source, bool(asked and asked.named)
    try:
        golden = folder.header_of(stem, files)
        # The hash in a file's name is too short to rule this out.
        if given and (golden.name, golden.kind == "operator") != (given.name, bool(given.op)):
            raise Damaged(files["json"], f"it holds {golden.name}")
    except Damaged as damage:
        name = next((name for name in lookup.native() if folder.stem_of("operator", name) == stem), stem)
        return Replay(given or Source(name), named, stem, files, damage)
    source, obstacle = replace(given or Source(golden.name), stored=True), None
    if golden.kind == "file":
        source = replace(source, seed=golden.seed)
        obstacle = None if given else f"{golden.name} is replayed only if you pass that file"
    elif given is None and not _in_catalog(golden.name):
        obstacle = f"{golden.name} is not in the catalog here; it may need --import or an extra"
    elif golden.revision > lookup.find(golden.name).revision:
        obstacle = f"{golden.name} was recorded from a later catalog; upgrade opparity"
    else:
        source = _Limited(source.op, source.file, source.symbol, revision=golden.revision, stored=True)
    origin = f"torch {golden.versions.get('torch', '?')} ({golden.machine})"
    only_errors = all(case.error for case in golden.cases)
    return Replay(source, named, stem, files, obstacle, len(golden.cases), golden.tensors_sha256, origin, only_errors)


def _in_catalog(name: str) -> bool:
    if name in lookup.native():
        return True
    try:
        return re.fullmatch(r"[\w.]+", name) is not None and lookup.find(name).name == name
    except UsageError:
        return False
