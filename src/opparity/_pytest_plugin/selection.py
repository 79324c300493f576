"""Turns the `opparity` marker into one test for each operator and dtype."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import pytest

from opparity._cases.case import dtype_name
from opparity._catalog import lookup
from opparity._catalog.op import Op
from opparity._core.errors import UsageError, unknown
from opparity._core.settings import is_file_name, settings_from
from opparity._pipeline import plan
from opparity._pytest_plugin.session import Session, plainly

_KEYWORDS = ("dtypes", "checks", "cases")


class Selected(NamedTuple):
    op: Op
    dtype: str | None = None
    checks: Any = None
    cases: int | None = None


def parametrize(metafunc: pytest.Metafunc, marker: pytest.Mark) -> None:
    with plainly(f"@pytest.mark.opparity on {metafunc.function.__name__}: "):
        if "opparity_op" not in metafunc.fixturenames:
            raise UsageError("The test must take the opparity_op fixture, or it would check nothing.")
        selected = _selected(marker, Session.of(metafunc.config))
    ids = ["-".join(filter(None, [one.op.name, one.dtype])) for one in selected]
    metafunc.parametrize("opparity_op", selected, indirect=True, ids=ids)


def _selected(marker: pytest.Mark, session: Session) -> list[Selected]:
    for name in marker.kwargs:
        if name not in _KEYWORDS:
            raise unknown("keyword", name, _KEYWORDS)
    asked = settings_from({}, **marker.kwargs)
    patterns = [one for given in marker.args for one in _several(given)] if marker.args else _default(session)
    found = (op for one in patterns for op in (lookup.select(one) if isinstance(one, str) else [lookup.find(one)]))
    if not (ops := list(dict.fromkeys(found))):
        raise UsageError("It selects no operator.")
    return [
        Selected(op, dtype, asked.checks, asked.cases) for op in ops for dtype in _dtypes(op, asked.dtypes, session)
    ]


def _several(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _default(session: Session) -> list[str]:
    return [name for name in session.file.ops or ["*"] if not is_file_name(name)]


def _dtypes(op: Op, asked: tuple[str, ...] | None, session: Session) -> Iterable[str | None]:
    if asked is None:
        return [None]
    if asked == ("all",):
        return session.file.values.get("dtypes") or map(dtype_name, op.dtypes)
    return dict.fromkeys(map(dtype_name, plan.dtypes_named(asked)))
