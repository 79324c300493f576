"""A folder of goldens: two files for each, and no index, so that one can be damaged, copied or deleted alone.

A recording is written to `.partial`, and takes effect when that is renamed to `.complete`. Its files are then moved
into place. Readers prefer a file in `.complete`, so they see the whole recording however far the move got.
"""

import contextlib
import gzip
import hashlib
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from opparity._core.errors import UsageError, unusable_out
from opparity._core.locks import lock
from opparity._goldens import arrays, examples, schema
from opparity._goldens.examples import Example

MOST_JSON, MOST_TENSORS, MOST_UNPACKED = 64 * 2**20, 2 * 2**30, 4 * 2**30
_PARTIAL, _COMPLETE = ".partial", ".complete"
_FILE = re.compile(r"([a-z0-9_]+-[0-9a-f]{8})\.(json|safetensors)(?:\.gz)?")
_TOLERATED = {".ds_store", "thumbs.db", "desktop.ini", ".git", ".gitattributes", ".gitignore", ".gitkeep"}

Files = dict[str, Path]
"""One golden's, by suffix."""


class Damaged(Exception):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(schema.printable(f"{path.name} cannot be replayed: {cause}"))
        self.path = path


@dataclass(frozen=True)
class Loaded:
    golden: schema.Golden
    examples: list[Example]


def stem_of(kind: str, name: str) -> str:
    """The hash keeps apart names that differ only in case or punctuation."""
    digest = hashlib.sha256(f"{kind} {name}".encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{re.sub('[^a-z0-9]+', '_', name.lower())[:80]}-{digest}"


def listing(folder: Path) -> dict[str, Files]:
    """By stem."""
    found: dict[str, Files] = {}
    try:
        pending = sorted((folder / _COMPLETE).iterdir()) if (folder / _COMPLETE).is_dir() else []
        for path in (*sorted(folder.iterdir(), reverse=True), *pending):
            if match := _FILE.fullmatch(path.name.lower()):
                found.setdefault(match[1], {})[match[2]] = path
    except OSError as error:
        raise UsageError(f"{folder} cannot be read as a folder of goldens: {error.strerror}.") from None
    return dict(sorted(found.items()))


def header_of(stem: str, files: Files) -> schema.Golden:
    if "json" not in files:
        raise Damaged(files["safetensors"].with_name(f"{stem}.json"), "it is missing")
    with _blaming(files["json"]):
        golden = schema.unsealed(_contents(files["json"], MOST_JSON))
        if stem_of(golden.kind, golden.name) != stem:
            raise ValueError(f"it holds {golden.name}, whose file is {stem_of(golden.kind, golden.name)}.json")
    return golden


def load(stem: str, files: Files) -> Loaded:
    golden = header_of(stem, files)
    if "safetensors" not in files:
        raise Damaged(files["json"].with_name(f"{stem}.safetensors"), "it is missing")
    with _blaming(files["safetensors"]):
        data = _contents(files["safetensors"], MOST_TENSORS)
        if hashlib.sha256(data).hexdigest() != golden.tensors_sha256:
            raise ValueError("its checksum does not match")
        tensors = arrays.unpacked(data)
    loaded, size = [], 0
    for number, stored in enumerate(golden.cases, 1):
        with _blaming(files["json"], f"in case {number}, "):
            loaded.append(examples.load(stored, golden, tensors))
            if (size := size + loaded[-1].size) > MOST_UNPACKED:
                raise ValueError(f"the cases so far would fill more than {MOST_UNPACKED // 2**30} GiB")
    return Loaded(golden, loaded)


@contextlib.contextmanager
def _blaming(path: Path, where: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Damaged(path, str(error.strerror or error)) from None
    except (ValueError, RecursionError, EOFError, zlib.error) as error:
        raise Damaged(path, f"{where}{error}") from None


def _contents(path: Path, limit: int) -> bytes:
    if not path.is_file():
        raise ValueError("it is not a regular file")
    too_large = ValueError(f"it is larger than {limit // 2**20:,} MiB")
    if path.stat().st_size > limit:
        raise too_large
    if path.suffix.lower() != ".gz":
        data = path.read_bytes()
    else:
        with gzip.open(path) as file:
            # Measured before it is kept, so that a small file cannot fill the memory.
            if file.seek(limit + 1) > limit:
                raise too_large
        data = gzip.decompress(path.read_bytes())
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
    return data


class Recording:
    """Adds goldens to a folder: all of them, or none."""

    def __init__(self, path: Path) -> None:
        self.path, self._is_new = path, not path.exists()
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise unusable_out(path, error) from None
        try:
            self._begin()
        except BaseException:
            os.close(self._handle)
            raise

    def add(self, golden: schema.Golden, tensors: bytes) -> int:
        """Returns the bytes written."""
        text = schema.sealed(structs.replace(golden, tensors_sha256=hashlib.sha256(tensors).hexdigest()))
        if len(text) > MOST_JSON or len(tensors) > MOST_TENSORS:
            raise UsageError(
                f"The golden of {golden.name} would be too large to replay. Record fewer or smaller cases."
            )
        for suffix, data in (("json", text), ("safetensors", tensors)):
            with (self.path / _PARTIAL / f"{stem_of(golden.kind, golden.name)}.{suffix}").open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        return len(text) + len(tensors)

    def commit(self) -> None:
        (self.path / _PARTIAL).rename(self.path / _COMPLETE)
        os.fsync(self._handle)
        self._move_into_place()

    def close(self) -> None:
        shutil.rmtree(self.path / _PARTIAL, ignore_errors=True)
        if self._is_new:
            with contextlib.suppress(OSError):
                self.path.rmdir()
        os.close(self._handle)

    def _begin(self) -> None:
        path = self.path
        try:
            lock(self._handle)
            staging = [path / name for name in (_PARTIAL, _COMPLETE) if _is_folder(path / name)]
            entries = (entry for place in (path, *staging) for entry in place.iterdir() if entry not in staging)
            if other := sorted(e.name for e in entries if not (_is_ours(e) or e.name.lower() in _TOLERATED)):
                raise UsageError(
                    f"--out {path} holds other files, such as {other[0]}. Name a new folder, or one of goldens."
                )
            self._move_into_place()
            shutil.rmtree(path / _PARTIAL, ignore_errors=True)
            (path / _PARTIAL).mkdir()
        except BlockingIOError:
            raise UsageError(f"{path} is in use by another recording. Wait for it, or name another folder.") from None
        except OSError as error:
            raise unusable_out(path, error) from None

    def _move_into_place(self) -> None:
        if not (self.path / _COMPLETE).is_dir():
            return
        present = {entry: _FILE.fullmatch(entry.name.lower()) for entry in self.path.iterdir()}
        for entry, match in present.items():
            # A compressed or renamed copy of what is being replaced.
            if match and (self.path / _COMPLETE / (name := f"{match[1]}.{match[2]}")).exists() and name != entry.name:
                entry.unlink()
        for file in sorted((self.path / _COMPLETE).iterdir()):
            file.replace(self.path / file.name)
        (self.path / _COMPLETE).rmdir()


def _is_ours(entry: Path) -> bool:
    return _FILE.fullmatch(entry.name.lower()) is not None and not _is_folder(entry)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
