"""Loads the user's Python files: subject files, implementations and extensions."""

import functools
import importlib
import importlib.machinery
import importlib.util
import re
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opparity._catalog.op import Op
from opparity._checks import flags, subject
from opparity._checks.subject import Subject
from opparity._core.errors import UsageError, unknown
from opparity._core.settings import Settings, is_file_name
from opparity._models import files
from opparity._pipeline import limits, model_files
from opparity._targets.base import Target

_LIKE_A_REFERENCE = re.compile(r"(?i)(\w+_)?(ref|ref\w*[cs]es?|expected|baseline|golden|oracle|naive)(_\w+|fn)?")


def subject_in(file: Path, symbol: str, entry: Op | None, name: str, settings: Settings, limited: bool) -> Subject:
    """The subject that a file defines: an implementation of `entry`, or else a function with inputs of its own."""
    seed = settings.seed
    # Every worker must see the same weights and inputs, even if the file does not seed them.
    torch.manual_seed(seed)
    module, own_flags = load_file(file)
    function = symbol_in(module, file, symbol)
    with flags.in_force(own_flags):
        if entry is not None:
            made = subject.for_op(entry, function, only=getattr(module, "only", None))
        else:
            torch.manual_seed(seed)
            args, kwargs = _inputs(module, file)
            if limited:
                limits.refuse_large(name, (args, kwargs, subject.state_of(function)), ", or pass --huge to try anyway")
            reference = getattr(module, "reference", None)
            if files.is_path(function):
                made = model_files.subject_of(
                    file.parent / Path(function).expanduser(), args, kwargs, reference, settings, name
                )
            else:
                made = subject.for_inputs(function, args, kwargs, reference, seed, name)
            made = with_contract_of(module, made)
            made = replace(made, notes=(*made.notes, *_misnamed_reference(module, file, function)))
    return replace(made, flags=flags.inherited(own_flags))


def with_contract_of(module: ModuleType, made: Subject) -> Subject:
    names = vars(module)
    return subject.with_contract(made, names.get("only"), names.get("overwrites", ()), names.get("backward_once"))


def _inputs(module: ModuleType, file: Path) -> tuple[Any, dict[str, Any]]:
    make_inputs = symbol_in(module, file, "make_inputs")
    try:
        with flags.in_force({}):
            inputs = make_inputs()
    except UsageError:
        raise
    except Exception as error:
        raise in_users_code(f"make_inputs() in {file} raised", error) from None
    if type(inputs) is dict:
        return (), inputs
    return inputs if type(inputs) in (tuple, list) else (inputs,), {}


def _misnamed_reference(module: ModuleType, file: Path, function: Any) -> list[str]:
    if getattr(module, "reference", None) is not None:
        return []
    return [
        f"{file.name} defines `{name}`, which is not used; rename it to `reference` to compare with it"
        for name, value in vars(module).items()
        if _LIKE_A_REFERENCE.fullmatch(name) and callable(value) and value is not function
    ]


@functools.cache
def load_file(path: Path) -> tuple[ModuleType, flags.Flags]:
    """Import a file of any name, with its folder on the path. The flags that it sets are returned, and undone."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    if files.suffix_of(path):
        raise UsageError(
            f"{path.name} needs a reference and inputs. Name a Python file that defines "
            f"fn = {path.name!r}, `reference` and `make_inputs()`."
        )
    refuse_other_encodings(path)
    name = "opparity_subject_" + "".join(c if c.isalnum() else "_" for c in path.stem)
    spec = importlib.util.spec_from_file_location(
        name, path, loader=importlib.machinery.SourceFileLoader(name, str(path))
    )
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        with flags.in_force({}):
            before = flags.current()
            exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
            return module, flags.changed_since(before)
    except (Exception, SystemExit) as error:
        raise in_users_code(f"{path} could not be imported", error) from None


def target_in(file: Path, name: str) -> type[Target]:
    kind = symbol_in(load_file(file)[0], file, name)
    if not (isinstance(kind, type) and issubclass(kind, Target)):
        raise UsageError(f"{name} in {file} is not a subclass of opparity.targets.Target.")
    return kind


def import_extension(name: str) -> None:
    """Load a module, or a file, that registers a device, a backend or operators. Its flags hold for the whole run."""
    if is_file_name(name):
        flags.adopt(load_file(Path(name).resolve())[1])
        return
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        with flags.in_force({}):
            before = flags.current()
            importlib.import_module(name)
            own_flags = flags.changed_since(before)
    except Exception as error:
        raise in_users_code(f"The module {name} could not be imported", error) from None
    flags.adopt(own_flags)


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


def symbol_in(module: ModuleType, path: Path, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        hint = f"{path} defines: {', '.join(defined) or 'no function'}."
        if name in ("fn", "make_inputs"):
            hint += " A subject file needs `fn` and `make_inputs()`."
        raise unknown("name", name, defined, hint) from None


def in_users_code(what: str, error: BaseException) -> UsageError:
    """With the user's traceback, and without our frames or importlib's."""
    report = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in report.stack if frame.filename != __file__ and "importlib" not in frame.filename]
    report.stack = traceback.StackSummary.from_list(theirs)
    return UsageError(f"{what}:\n{''.join(report.format()).rstrip()}")
