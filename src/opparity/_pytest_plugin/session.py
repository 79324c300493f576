"""What the tests of one pytest process share: the settings, the worker, and the place for repros."""

import contextlib
import functools
import hashlib
import re
import shutil
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest

from opparity._core.config import loading
from opparity._core.errors import UsageError
from opparity._core.settings import Settings
from opparity._pipeline.findings import ReproFolder
from opparity._pipeline.user_files import import_extension
from opparity._pytest_plugin.staleness import Row
from opparity._workers import process

_NAME = "opparity-session"


@dataclass
class Notes:
    """What a test's checks leave for its report."""

    folder: ReproFolder
    known: list[str] = field(default_factory=list)
    tried: list[Row] = field(default_factory=list)


_NOTES = pytest.StashKey[Notes]()


@contextlib.contextmanager
def plainly(prefix: str = "") -> Iterator[None]:
    """Wrong usage fails with its message, and without our traceback."""
    try:
        yield
    except UsageError as error:
        message = re.sub(r"on the command line, with --import\b", "under pytest, with --opparity-import", str(error))
        raise pytest.fail.Exception(f"{prefix}{message}", pytrace=False) from None


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self._config, option, here = config, config.option, config.invocation_params.dir
        named = option.opparity_config and here / Path(option.opparity_config).expanduser()
        self.file = loading.choose(named or None, option.opparity_no_config, here, "--opparity-")
        if self.file.path is None and not option.opparity_no_config:
            self.file = loading.find(config.rootpath)
        self.imports = self.file.imports(option.opparity_import or (), here)
        for name in self.imports:
            import_extension(name)

    @functools.cached_property
    def worker(self) -> process.LocalWorker:
        """Kept from one test to the next."""
        process.start_server()
        return process.LocalWorker()

    @classmethod
    def of(cls, config: pytest.Config) -> "Session":
        if not config.pluginmanager.has_plugin(_NAME):
            config.pluginmanager.register(cls(config), _NAME)
        session = config.pluginmanager.get_plugin(_NAME)
        assert isinstance(session, cls)
        return session

    def settings(self, keywords: Mapping[str, Any], device: str = "cpu", **own: Any) -> Settings:
        """A call's keywords beat the flags, which beat the file. `device` is for when none of them names one."""
        option = self._config.option
        flags = {"target": option.opparity_target, "device": option.opparity_device, "seed": option.opparity_seed}
        given = {name: value for layer in (flags, keywords) for name, value in layer.items() if value is not None}
        given.setdefault("device", self.file.values.get("device", device))
        # One test cannot tell that an entry is stale, so that is left to the end of the session.
        return replace(self.file.settings(given, shrink=None, **own), fail_on_stale=False)

    @property
    def fails_on_stale(self) -> bool:
        return bool(self._config.option.opparity_fail_on_stale or self.file.values.get("fail_on_stale"))

    def notes(self, item: pytest.Item) -> Notes:
        if _NOTES not in item.stash:
            item.stash[_NOTES] = Notes(ReproFolder(self._folder(item)))
        return item.stash[_NOTES]

    def _folder(self, item: pytest.Item) -> Path | None:
        """One for each test, so that workers never race for a name."""
        digest = hashlib.sha256(item.nodeid.encode(errors="replace")).hexdigest()[:8]
        name = f"{re.sub(r'[^A-Za-z0-9_.]+', '-', item.name)[:80].strip('-.')}-{digest}"
        if out := self._config.option.opparity_out:
            return self._config.invocation_params.dir / Path(out).expanduser() / name
        with contextlib.suppress(OSError):
            if cache := getattr(self._config, "cache", None):
                shutil.rmtree(folder := cache.mkdir("opparity") / name, ignore_errors=True)
                return folder
        return None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        """A known failure is marked after the test has passed, so that it cannot hide a later assertion."""
        report = (yield).get_result()
        if (notes := item.stash.get(_NOTES, None)) is None:
            return
        report.opparity_tried, notes.tried = notes.tried, []
        if call.when == "call" and report.passed and notes.known:
            report.outcome, report.wasxfail = "skipped", "; ".join(dict.fromkeys(notes.known))
        if call.when == "teardown":
            del item.stash[_NOTES]

    def pytest_unconfigure(self) -> None:
        if "worker" in vars(self):
            self.worker.close()
