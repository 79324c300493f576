"""Scores every suite, and counts the false alarms that each rule of the judge prevents and the faults that it hides.

    python rules.py [SUITE]... [--seed N] [--cases N]

Whenever rules spare a value, it is judged again without each of them. A value that then fails counts for that rule: as
a false alarm if the subject is right, and as a hidden fault if it is wrong. Besides the suites of `score.py` there are
`eager` and `decomposed`, which sweep the catalog on PyTorch's kernels and on its decompositions, and count as right.
Only verdicts count, so no failure is shrunk and no repro is run.
"""

import argparse
import functools
import os
from collections import Counter
from unittest import mock

import score
import torch

import opparity
from opparity._catalog import lookup
from opparity._checks import trial as trials
from opparity._explain.causes import Cause, Explainer, Trigger
from opparity._judge import judge
from opparity._judge.rules import RULES

SWEEPS = {"eager": "eager", "decomposed": "compile:aot_eager_decomp_partition"}


class Account:
    def __init__(self):
        self.counts, self.needed, self._used = Counter(), Counter(), []

    def excusing(self, *arguments, original=judge.Excusing):
        self._used = (made := original(*arguments)).used
        return made

    def judge(self, *arguments):
        self._used = []
        verdict = judge.judge(*arguments)
        for rule in [] if verdict.deviation else list(self._used):
            with mock.patch.dict(RULES):
                del RULES[rule]
                self.needed[rule] += judge.judge(*arguments).deviation is not None
        return verdict

    def close_case(self, suite, got, wanted):
        """A wrong subject that fails anyway has had some values hidden, and one that does not has been lost."""
        wrong = any(answer.startswith("fail") for answer in wanted)
        column = ("values" if got in wanted else "lost") if wrong else "twins" if suite == "excuses" else "alarms"
        for rule, count in (+self.needed).items():
            self.counts[rule, column] += 1 if column in ("lost", "twins") else count
        self.needed.clear()


def sweep(target, cases, corpus, seed):
    """Eager has faults of its own, so only an error is a miss here."""
    for name in lookup.native():
        run = functools.partial(opparity.check_op, name, target=target, cases=cases, seed=seed)
        if name == "ldexp" and target != "eager":
            # Compiled under jvp, it writes through a null pointer, and these sweeps run in this process.
            run = functools.partial(run, checks=["forward", "gradient"])
        yield name, run, {"pass", "inconclusive", "unsupported", "found"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", default=[*score.SUITES, *SWEEPS])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=24, help="for each operator of a sweep")
    options, account = parser.parse_args(), Account()
    suites = score.SUITES | {name: functools.partial(sweep, target, options.cases) for name, target in SWEEPS.items()}
    with (
        mock.patch.object(trials, "judge", account.judge),
        mock.patch.object(judge, "Excusing", account.excusing),
        mock.patch("opparity._pipeline.findings.confirm", return_value=None),
        mock.patch.object(Explainer, "_explain", lambda self, failure: Cause(failure, Trigger())),
    ):
        for suite in options.suites:
            try:
                cases, hits = list(suites[suite](score.HERE, options.seed)), 0
            except ImportError as error:
                print(f"{suite}: not run, because it needs {error.name}")
                continue
            for name, trial, wanted in cases:
                got = score.answer(trial, options.seed)
                got = "found" if suite in SWEEPS and got == "fail" else got
                hits += got in wanted
                account.close_case(suite, got, wanted)
                if got not in wanted:
                    print(suite, score.line(name, got, wanted), flush=True)
            print(f"{suite}: {hits} of {len(cases)}", flush=True)
    print(
        "\n| Rule | False alarms prevented | Right twins that need it | Values hidden in caught faults | Faults lost |"
    )
    print("|---|---|---|---|---|")
    for rule in RULES:
        counts = (account.counts[rule, column] for column in ("alarms", "twins", "values", "lost"))
        print(f"| `{rule}` | {' | '.join(map(str, counts))} |")


if __name__ == "__main__":
    # Triton reads this once, and the suites that use Inductor import it first.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    torch.set_num_threads(1)
    main()
