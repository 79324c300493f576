"""The pytest plugin. Every project in the environment loads this file, so the rest is imported only on use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from opparity._pytest_plugin.fixtures import Operator, Parity


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("opparity", "parity with PyTorch (opparity)").addoption
    add("--opparity-target", metavar="T", help="Where subjects run, by default eager. `opparity targets` lists them.")
    add("--opparity-device", metavar="D", help="The subjects' device. References run on the CPU.")
    add("--opparity-seed", metavar="S", type=int, help="The same seed gives the same cases and findings.")
    add("--opparity-import", metavar="MODULE", action="append", help="A module or file that registers a device.")
    add("--opparity-out", metavar="DIR", help="Where repros go. By default, pytest's cache folder.")
    add("--opparity-config", metavar="FILE", help="The settings file. By default, the nearest one.")
    add("--opparity-no-config", action="store_true", help="Read no settings file.")
    add("--opparity-fail-on-stale", action="store_true", default=None, help="Fail if a known failure now passes.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "opparity(*operators, dtypes=None, checks=None, cases=None): run the test for each catalog operator "
        "(names, globs, @families) and dtype, which it gets as the opparity_op fixture.",
    )
    config.pluginmanager.register(_Listener(config))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("opparity"):
        from opparity._pytest_plugin import selection

        selection.parametrize(metafunc, marker)


@pytest.fixture
def parity(request: pytest.FixtureRequest) -> Parity:
    """opparity's `check`, `check_op` and `assert_parity`, with the session's settings and known failures."""
    from opparity._pytest_plugin.fixtures import Parity

    return Parity(request.node)


@pytest.fixture
def opparity_op(request: pytest.FixtureRequest) -> Operator:
    """One of the catalog operators that the `opparity` marker selects. Call its `assert_parity()`."""
    from opparity._pytest_plugin.fixtures import Operator

    return Operator(request.node, getattr(request, "param", None))


class _Listener:
    """Under xdist the controller collects nothing, so it learns from the reports that known failures are in use."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._summary: Any = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if rows := getattr(report, "opparity_tried", None):
            if self._summary is None:
                from opparity._pytest_plugin.staleness import Summary

                self._config.pluginmanager.register(summary := Summary())
                self._summary = summary
            self._summary.add(rows)
