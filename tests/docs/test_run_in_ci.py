"""The commands of the how-to for CI run as written."""

import json
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
from paths import ROOT

from opparity._cli.main import app
from opparity._store.reading import open_run

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "how-to" / "run-in-ci.md").read_text()
MAY_FIND = " || test $? -eq 1"


def test_the_how_to(tmp_path, monkeypatch, capfd):
    """In this process, so that the commands share one import of torch."""
    monkeypatch.chdir(tmp_path)
    (settings,) = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
    Path("opparity.toml").write_text(settings)
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines():
        program, *arguments = shlex.split(line.removesuffix(MAY_FIND))
        status = app(arguments, prog_name=program, standalone_mode=False) or 0
        assert status in ((0, 1) if line.endswith(MAY_FIND) else (0,)), capfd.readouterr()

    baseline, tonight = (open_run([Path(name)]).result for name in ("baseline", "tonight"))
    assert tonight.counts["known"] == baseline.counts["fail"]
    assert open_run([Path("shard-1"), Path("shard-2")]).result.counts == tonight.counts
    assert f"settings from {tmp_path / 'opparity.toml'}" in baseline.notes
    assert json.loads(Path("tonight", "run.json").read_text())["sweep"]["settings"]["cases"] == 40
    assert {case.get("name") for case in ElementTree.parse("junit.xml").iter("testcase")} >= {"neg", "matrix_exp"}
    assert "matrix_exp" in Path("report.html").read_text()
    assert "pass" in Path("summary.md").read_text().lower()
