"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import option_table
import pytest
import rule_table
from paths import ROOT

from opparity._repro import confirm
from opparity.targets import Target

FOLDERS = ("docs", "examples", "benchmarks")
PAGES = [ROOT / "README.md", *sorted(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def examples(page):
    return [text for language, text in BLOCK.findall(page.read_text()) if language == "python"]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ +(.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    texts = (re.sub(r"\]\(.*?\)", "", heading).strip().lower() for heading in headings)
    counts = Counter(re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in texts)
    return {f"{anchor}-{n}" if n else anchor for anchor, count in counts.items() for n in range(count)}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        file, _, anchor = unquote(link).partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# What `this` means?\n## Twice\n## Twice\n```sh\n# comment\n```\n`f[0](x)` [`a`](#what-this-means)\n"
        "[b](page.md#twice-1) [c](https://example.org) [d](#comment) [e](page.md#twice-2) [f](gone.py)\n"
    )
    assert list(broken_links(page)) == ["#comment", "page.md#twice-2", "gone.py"]


def test_the_table_of_rules_is_current():
    page = (ROOT / "docs" / "judge.md").read_text(encoding="utf-8")
    assert "| `ties` |" in page and page == rule_table.rewritten(page), "make docs"


def test_the_page_of_options_is_current():
    page = (ROOT / "docs" / "options.md").read_text(encoding="utf-8")
    assert "| `--vary`" in page and page == option_table.page(), "make docs"


def test_every_member_of_target_is_documented():
    named = set(re.findall(r"`(\w+)[`(]", (ROOT / "docs" / "targets.md").read_text().partition("| Member |")[2]))
    assert {name for name in dir(Target("", {}, "cpu")) if not name.startswith("_")} - named == set()


@pytest.mark.slow
def test_the_readme_example_finds_what_the_readme_says(capsys, unconfirmed):
    names = {}
    for example in examples(ROOT / "README.md"):
        exec(example, names)
    names["test_log1p"]()
    assert "only when: x.shape[1] is not a multiple of 32\n" in (printed := capsys.readouterr().out)
    assert printed.count("FAIL: 1 finding") == 2 and "tanh approximation" in printed
    assert "zero everywhere" not in printed and "call    nn.functional.gelu\n" in printed


def shell(line, folder):
    """It must exit as its comment says, or else with 0."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "TMPDIR": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    environment[confirm._NESTED] = "1"  # What `unconfirmed` does, for a subprocess.
    done = subprocess.run(line, shell=True, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    said = re.search(r"# exits with (\d)", line)
    assert done.returncode == (int(said[1]) if said else 0), f"{line}\n{done.stdout}\n{done.stderr}"
    return done.stdout


OPENINGS = {
    "architecture": "PASS",
    "costs": "aten::mm 48",
    "frameworks": "PASS",
    "goldens": "PASS",
    "judge": "too large",
    "large": "PASS",
    "locate": "PASS",
    "options": "--vary",
    "pairs": "an epsilon of 0.001 where the reference has 1e-05",
    "profile": "optimiser (AdamW)",
    "programs": "PASS",
    "pyprof": "aten::addmm",
    "pytest": "1 passed",
    "random": "FAIL: 1 finding",
    "reference": "pass",
    "reports": "0 regressions",
    "settings": "PASS",
    "sharding": "PASS",
    "sweeps": "PASS",
    "targets": "PASS",
    "triage": "edge only when: x has a NaN",
    "vary": "x.shape[1] is not a multiple of 32",
    "your-code": "PASS",
}
"""What the example at the top of each page prints."""
FILE = re.compile(r"# (\w+\.(?:py|toml))\n")


def test_every_page_but_the_lists_opens_with_an_example():
    lists = {"detection", "findings", "operators"}
    assert {page.stem for page in (ROOT / "docs").glob("*.md")} - lists == OPENINGS.keys() - lists


@pytest.mark.slow
@pytest.mark.parametrize("page", OPENINGS)
def test_the_examples_of_a_page(page, tmp_path, capsys, scratch_catalog, unconfirmed):
    """Blocks that start with a file's name are saved. The first other block must print what `OPENINGS` says.

    If that one is Python, the page's later Python blocks go on from it, and must not fail.
    """
    blocks = BLOCK.findall((ROOT / "docs" / f"{page}.md").read_text())
    while file := FILE.match(blocks[0][1]):
        (tmp_path / file[1]).write_text(blocks.pop(0)[1])
    (language, text), *later = blocks
    names = {}
    if language == "python":
        exec(text, names)
    else:
        print(*(shell(line, tmp_path) for line in text.splitlines()))
    assert OPENINGS[page] in capsys.readouterr().out
    if language == "python":
        for example in (text for kind, text in later if kind == "python"):
            exec(example, names)
        assert not re.search(r"^(FAIL|INCONCLUSIVE|UNSUPPORTED|ERROR):", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["check-my-kernel", "bring-up-a-device", "trust-an-export", "port-a-model"])
def test_a_how_to_page_works_from_top_to_bottom(name, tmp_path, monkeypatch, unconfirmed):
    """A Python block that starts with a file's name is saved. A plain block is what the last command printed."""
    if name == "trust-an-export":
        pytest.importorskip("onnxscript")
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.syspath_prepend(tmp_path)
    printed = ""
    for language, text in BLOCK.findall((ROOT / "docs" / "how-to" / f"{name}.md").read_text()):
        if file := FILE.match(text):
            (tmp_path / file[1]).write_text(text)
        elif language == "python":
            try:
                exec(text, {})
            finally:
                for saved in tmp_path.glob("*.py"):
                    sys.modules.pop(saved.stem, None)
        elif language == "sh":
            printed = "".join(shell(line, tmp_path) for line in text.splitlines())
        else:
            # Figures and paths vary between machines.
            quoted = re.findall(r"^(?:[A-Z]+ \S+ on \S+| +(?:call|trigger|module) .*)", text, re.MULTILINE)
            assert quoted
            assert [line for line in quoted if line not in printed] == [], printed


def test_every_published_repro_is_listed_and_stands_alone():
    listed = re.findall(r"\]\(findings/([^)]+)\)", (ROOT / "docs" / "findings.md").read_text())
    repros = sorted((ROOT / "docs" / "findings").glob("*.py"))
    assert sorted(listed) == [path.name for path in repros]
    for path in repros:
        compile(source := path.read_text(), path, "exec")
        assert "opparity" not in source
