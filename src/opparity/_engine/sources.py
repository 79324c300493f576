"""Where a subject comes from, in a form that can be sent to a worker."""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opparity._catalog import lookup
from opparity._catalog.op import Op
from opparity._checks import subject
from opparity._checks.subject import Subject
from opparity._core.config.loading import is_file_name
from opparity._core.errors import UsageError, unknown
from opparity._engine import limits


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

    @property
    def name(self) -> str:
        return self.live.name if self.live else self.op or (self.file.name if self.file else "")

    @property
    def entry(self) -> Op | None:
        return self.live.op if self.live else lookup.find(self.op).at(self.revision) if self.op else None

    @property
    def is_catalog_op(self) -> bool:
        """Whether the subject and the reference are both PyTorch's own operator."""
        if self.live:
            return self.live.is_catalog_op and self.live.own_reference
        return self.file is None and lookup.find(self.name).impl is None

    def load(self, seed: int) -> Subject:
        if self.live:
            return self.live
        if self.file is None:
            assert self.entry is not None
            return subject.for_op(self.entry)
        seed = seed if self.seed is None else self.seed
        # Every worker must see the same weights and inputs, even if the file does not seed them.
        torch.manual_seed(seed)
        module = load_file(self.file)
        function = _symbol(module, self.file, self.symbol)
        if self.entry is not None:
            return subject.for_op(self.entry, function, only=getattr(module, "only", None))
        torch.manual_seed(seed)
        try:
            inputs = _symbol(module, self.file, "make_inputs")()
        except UsageError:
            raise
        except Exception as error:
            raise _in_users_code(f"make_inputs() in {self.file} raised", error) from None
        args, kwargs = (
            ((), inputs) if type(inputs) is dict else (inputs if type(inputs) in (tuple, list) else (inputs,), {})
        )
        if self.limited:
            limits.refuse_large(self.name, (args, kwargs, subject.state_of(function)))
        return subject.for_inputs(function, args, kwargs, getattr(module, "reference", None), seed, self.name)


def unique_names(sources: Sequence[Source]) -> list[str]:
    """Files in different folders may have one name."""
    seen: Counter[str] = Counter()
    names = []
    for source in sources:
        seen[source.name] += 1
        names.append(source.name if seen[source.name] == 1 else f"{source.name} ({seen[source.name]})")
    return names


@functools.cache
def load_file(path: Path) -> ModuleType:
    """Import a file of any name, with its folder on the path as when it is run."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    refuse_other_encodings(path)
    name = "opparity_subject_" + "".join(c if c.isalnum() else "_" for c in path.stem)
    spec = importlib.util.spec_from_file_location(
        name, path, loader=importlib.machinery.SourceFileLoader(name, str(path))
    )
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise _in_users_code(f"{path} could not be imported", error) from None
    return module


def import_extension(name: str) -> None:
    """Load a module, or a file, that registers a device, a backend or operators."""
    if is_file_name(name):
        load_file(Path(name).resolve())
        return
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        importlib.import_module(name)
    except Exception as error:
        raise _in_users_code(f"The module {name} could not be imported", error) from None


def refuse_other_encodings(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(2)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if start in (b"\xff\xfe", b"\xfe\xff"):
        raise UsageError(f"{path} is saved as UTF-16, which Python cannot run. Save it as UTF-8.")
    if start == b"\x1f\x8b":
        raise UsageError(f"{path} is compressed, and Python cannot run it. Unpack it with gunzip.")


def _symbol(module: ModuleType, path: Path, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        hint = f"{path} defines: {', '.join(defined) or 'no function'}."
        hint += " A subject file needs `fn` and `make_inputs()`." * (name in ("fn", "make_inputs"))
        raise unknown("name", name, defined, hint) from None


def _in_users_code(what: str, error: BaseException) -> UsageError:
    """With the user's traceback, and without our frames or importlib's."""
    report = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in report.stack if frame.filename != __file__ and "importlib" not in frame.filename]
    report.stack = traceback.StackSummary.from_list(theirs)
    return UsageError(f"{what}:\n{''.join(report.format()).rstrip()}")
