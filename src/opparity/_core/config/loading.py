"""Finds and reads the settings file, and lays what was typed over it."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opparity._core.config import schema, text
from opparity._core.errors import UsageError
from opparity._core.known import KnownFailure
from opparity._core.settings import DEFAULT_TIMEOUT, Keywords, Settings, is_file_name, settings_from
from opparity._core.text import plural

NAME, PYPROJECT = "opparity.toml", "pyproject.toml"
_PASTED = "\xa0\u2018\u2019\u201c\u201d"
_MENTION = re.compile(rb"(?im)^[ \t\[]*[\"']?tool[\"' ]*\.[\"' ]*opparity")


@dataclass(frozen=True)
class Config:
    """A file's settings. Without a path, there is no file."""

    path: Path | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    table: str = ""
    """Where in the file they are: at the top, or under `tool.opparity`."""

    @property
    def known(self) -> tuple[KnownFailure, ...]:
        return self.values.get("known", ())

    @property
    def timeout(self) -> float:
        return self.values.get("timeout", DEFAULT_TIMEOUT)

    @property
    def ops(self) -> tuple[str, ...]:
        names = self.values.get("ops", ())
        return tuple(self._beside(name) if is_file_name(name) or os.sep in name else name for name in names)

    def imports(self, given: Iterable[str] = (), here: Path = Path()) -> tuple[str, ...]:
        """The file's, then those that were typed in `here`. A module beside the file is found from any folder."""
        names = []
        for name in self.values.get("imports", ()):
            is_file = is_file_name(name)
            path = self._beside(name if is_file else f"{name}.py")
            names.append(path if is_file or os.path.isfile(path) else name)  # noqa: PTH113 (false for any bad name)
        for name in given:
            # A shell leaves the tilde in `--import=~/device.py` as it is.
            typed = here / os.path.expanduser(name)  # noqa: PTH111 (never raises)
            names.append(str(typed.resolve()) if is_file_name(name) else name)
        return tuple(dict.fromkeys(names))

    def settings(self, keywords: Mapping[str, Any], fail_on_stale: bool | None = None, **own: Any) -> Settings:
        """`keywords` beat the file. So do `own`, the further arguments of `settings_from`, unless they are None."""
        given = {name: value for name, value in keywords.items() if value is not None}
        names = Keywords.__annotations__.keys() - own.keys()
        merged = {name: value for name, value in self.values.items() if name in names} | given
        # Options belong to a target, so the file's are not handed to another.
        ours = self.values.get("target", merged.get("target", ""))
        same = ours.lower() == str(merged.get("target", "")).strip().lower()
        if same and isinstance(typed := given.get("target_options", {}), Mapping):
            merged["target_options"] = {**self.values.get("target_options", {}), **typed}
        elif "target_options" not in given:
            merged.pop("target_options", None)
        for name in () if same else {"conventions", "refusals"} - given.keys():
            merged.pop(name, None)
        file, _, name = str(merged.get("target", "")).rpartition(":")
        if "target" not in given and is_file_name(file):
            merged["target"] = f"{self._beside(file)}:{name}"
        own = {name: self.values.get(name) if value is None else value for name, value in own.items()}
        chosen = settings_from(merged, **{name: value for name, value in own.items() if value is not None})
        here = [entry for entry in self.known if entry.is_for(chosen.target, chosen.device)]
        in_force = tuple(entry for entry in here if is_in_range(entry))
        return replace(
            chosen,
            known=in_force,
            fail_on_stale=self.values.get("fail_on_stale", False) if fail_on_stale is None else fail_on_stale,
            origin=self._origin(len(in_force), len(here) - len(in_force)),
        )

    def _beside(self, name: str) -> str:
        assert self.path is not None
        return os.path.normpath(self.path.parent / os.path.expanduser(name))  # noqa: PTH111 (never raises)

    def _origin(self, in_force: int, out_of_range: int) -> str:
        if self.path is None:
            return ""
        note = f"settings from {self.path}"
        if self.known:
            note += f", with {in_force} of its {plural(len(self.known), 'known failure')} in force"
        return f"{note} ({out_of_range} left out for other versions)" if out_of_range else note


def is_in_range(entry: KnownFailure, versions: Mapping[str, str] | None = None) -> bool:
    """Against `versions`, and for other packages against those installed. A nightly counts as its release."""
    from importlib import metadata

    from packaging.requirements import Requirement
    from packaging.version import InvalidVersion, Version

    for requirement in map(Requirement, entry.versions):
        try:
            version = Version((versions or {}).get(requirement.name) or metadata.version(requirement.name))
        except (metadata.PackageNotFoundError, InvalidVersion):
            return False
        for bound in requirement.specifier:
            exact = re.search(r"[a-z+]", bound.version) is not None
            if not bound.contains(version if exact else version.base_version, prereleases=True):
                return False
    return True


def choose(named: Path | None, disabled: bool, start: Path | None = None, flag: str = "--") -> Config:
    """What `--config` and `--no-config` ask for."""
    if named is not None and disabled:
        raise UsageError(f"{flag}config and {flag}no-config cannot both be given.")
    if named is not None:
        return load(named.expanduser())
    return Config() if disabled else find(start or Path.cwd())


def find(start: Path) -> Config:
    """The nearest file at or above `start`, and no higher than the root of its git repository."""
    for folder in (start.absolute(), *start.absolute().parents):
        own, project = folder / NAME, folder / PYPROJECT
        found = [load(own)] if os.path.lexists(own) else []
        found += [load(project)] if _has_table(project) else []
        if len(found) > 1:
            raise UsageError(f"Both {own} and [tool.opparity] in {project} hold settings. Keep one, or name one.")
        if found or os.path.lexists(folder / ".git"):
            return found[0] if found else Config()
    return Config()


def load(path: Path) -> Config:
    try:
        return parse(path.absolute(), text.read(path))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def parse(path: Path, source: text.Text) -> Config:
    try:
        document = _document(source)
        tools = {key.lower(): value for key, value in _table(document, "tool").items()}
        is_project = path.name.lower() == PYPROJECT
        if "opparity" not in tools and not is_project:
            return Config(path, schema.settings_of(document))
        if "opparity" not in tools:
            raise UsageError(f"It has no [tool.opparity] table.{_misnamed(document)}")
        strays = [] if is_project or {"project", "build-system"} & document.keys() else list(document)
        if stray := [key for key in strays if key.lower() != "tool"]:
            raise UsageError(f"{stray[0]} is outside [tool.opparity]. Put all settings in that table, or none.")
        return Config(path, schema.settings_of(tools["opparity"]), "tool.opparity")
    except RecursionError:
        raise UsageError("It is nested too deeply.") from None


def _document(source: text.Text) -> dict[str, Any]:
    try:
        return tomllib.loads(source.plain)
    except ValueError as error:
        where = re.search(r"at line (\d+)", str(error))
        line = source.plain.split("\n")[int(where[1]) - 1].strip()[:120] if where else ""
        quote = f" That line is {line!r}." if line else ""
        hint = " It has a no-break space or a curly quote, as pasted text does." if set(line) & set(_PASTED) else ""
        raise UsageError(f"It is not valid TOML: {error}.{quote}{hint}") from None


def _table(document: Mapping[str, Any], name: str) -> dict[str, Any]:
    return next((value for key, value in document.items() if key.lower() == name and isinstance(value, dict)), {})


def _misnamed(document: Mapping[str, Any]) -> str:
    """Settings under a slightly wrong heading would otherwise be ignored without a word."""
    headings = [*document, *(f"{outer}.{key}" for outer in ("tool", "tools") for key in _table(document, outer))]
    near = [h for h in headings if difflib.get_close_matches(h.rpartition(".")[2].lower(), ["opparity"], cutoff=0.85)]
    return f" Did you mean that by [{near[0]}]?" if near else ""


def _has_table(path: Path) -> bool:
    """A project file that is broken, or cannot be read, is our concern only if it has settings for us."""
    source = None
    try:
        document = _document(source := text.read(path))
    except (UsageError, RecursionError):
        try:
            with path.open("rb") as file:
                return bool(_MENTION.search(source.plain.encode() if source else file.read(text.MOST_BYTES)))
        except OSError:
            return False
    return "opparity" in map(str.lower, _table(document, "tool")) or bool(_misnamed(document))
