"""The quick suites of the corpus give what they gave before, so that no change loses or wins a case unseen.

After a change that is meant, store the new list:

    python benchmarks/corpus/score.py SUITE > benchmarks/corpus/expected/SUITE.txt
"""

import pytest
from corpus_files import CORPUS, load

pytestmark = [pytest.mark.usefixtures("unconfirmed", "unshrunk"), pytest.mark.slow]


@pytest.mark.parametrize("suite", ["pairs", "rounding", "traps", "honest", "subtle"])
def test_each_case_gives_what_is_stored(suite):
    score = load("score")
    *stored, _ = (CORPUS / "expected" / f"{suite}.txt").read_text().splitlines()
    cases = score.SUITES[suite](CORPUS, 0)
    assert [score.line(name, score.answer(trial, 0), wanted) for name, trial, wanted in cases] == stored
