"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\(([\w./-]+\.md)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_example_finds_what_the_readme_says(capsys, unconfirmed):
    (example,) = examples(ROOT / "README.md")
    exec(example, {})
    assert "|x| <" in capsys.readouterr().out


def test_the_examples_of_checking_your_own_code(capsys, scratch_catalog, unconfirmed):
    for example in examples(ROOT / "docs" / "your-code.md"):
        exec(example, {})
    assert "PASS" in capsys.readouterr().out
