"""The health of every native entry, and users' own entries."""

import json
import math

import operator_table
import pytest
import torch
from paths import HELPERS, ROOT

import opparity
from opparity import catalog
from opparity._cases.generate import Key
from opparity._catalog import lookup
from opparity._checks.outcome import Outcome
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check, Status
from opparity._pipeline import plan
from opparity._pipeline.context import Request, RunContext
from opparity._pipeline.executors import InProcessExecutor
from opparity._pipeline.sources import Source

NATIVE = dict(lookup.native())
FAMILIES = sorted({entry.family for entry in NATIVE.values()})
# Off the scripted signatures, whose long axes would take most of the time.
KEYS = tuple(Key(signature, signature % 2) for signature in (0, 1, 2, 3, 4, 6, 7, 8, 9, 11, 12, 13))


def outcomes_of(entry, keys) -> list[Outcome]:
    bench, source = (
        RunContext(Settings(checks=frozenset({Check.FORWARD, Check.LAYOUT, Check.GRADIENT}))),
        Source(entry.name),
    )
    made = plan.for_op(source, entry, InProcessExecutor(bench), None)
    assert made.space is not None, f"{entry.name} has no call that runs"
    return bench.evaluate(Request(source, made.checks, keys, made.space))


def complaint(entry, keys=KEYS):
    """Why an entry is unhealthy. A small sample that looks bad is confirmed on a larger one."""
    outcomes = outcomes_of(entry, keys)
    for status, most in ((Status.ERROR, 0), (None, len(keys) // 2), (Status.INCONCLUSIVE, len(keys) // 2)):
        reasons = [outcome.reason for outcome in outcomes if outcome.status is status]
        if len(reasons) > most and status is not Status.ERROR and keys is KEYS:
            return complaint(entry, tuple(Key(signature, signature % 4) for signature in range(60)))
        if len(reasons) > most:
            return f"{entry.name}: {len(reasons)} of {len(keys)} {status or 'rejected'}, such as: {reasons[0]}"
    return None


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_draws_are_mostly_valid_and_mostly_judged(family):
    # Aliases share a generator, so one of each is enough.
    entries = {entry.generate: entry for entry in NATIVE.values() if entry.family == family}
    assert [text for entry in entries.values() if (text := complaint(entry))] == []


@pytest.mark.slow
def test_the_health_check_notices_bad_entries(scratch_catalog):
    @catalog.declare(torch.mm, name="mismatched")
    def mismatched(d):
        return catalog.call(d.tensor((2, 3)), d.tensor((4 if d.chance(0.8) else 3, 2)))

    catalog.unary(lambda x: (x * 1e30).sin(), catalog.Domain(mild=True), name="noise", dtypes=[torch.float32])
    assert "rejected" in complaint(lookup.find("mismatched"))
    assert "inconclusive" in complaint(lookup.find("noise"))


def test_the_catalog_is_whole():
    functional = {name.removeprefix("nn.functional.") for name in NATIVE if name.startswith("nn.functional.")}
    assert len(NATIVE) >= 300
    assert set((HELPERS / "functional_names.txt").read_text().split()) <= functional


def test_the_operator_table_is_current():
    page = ROOT / "docs" / "operators.md"
    rows = [{"name": entry.name, "family": entry.family} for entry in NATIVE.values()]
    assert operator_table.render(rows) in page.read_text(), "run `make docs`"


def swish(x, beta=1.0):
    return x * torch.sigmoid(beta * x)


def test_a_declared_function_is_checked_against_its_reference(scratch_catalog, unconfirmed):
    def ignores_beta(x, beta=1.0):
        return swish(x)

    catalog.unary(ignores_beta, keywords={"beta": (1.0, 2.0)}, reference=swish)
    result = opparity.check_op(ignores_beta, cases=100, checks=["forward"])
    assert [finding.trigger for finding in result.findings] == ["only when: beta=2.0"]


@pytest.mark.parametrize(
    ("declare", "function"),
    [
        (catalog.unary, swish),
        (catalog.binary, lambda x, y: swish(x) * y),
        (catalog.reduction, lambda x, dim=None, keepdim=False: x.square().sum(dim, keepdim)),
        (lambda f, **details: catalog.like(f, "mm", **details), lambda a, b: (a @ b).relu()),
    ],
)
def test_each_family_takes_a_users_function(scratch_catalog, declare, function):
    for _ in range(2):
        declare(function, name="mine")
    result = opparity.check_op(function, cases=40)
    assert result.ok, result


def test_a_catalog_name_is_not_taken_over(scratch_catalog):
    with pytest.raises(opparity.UsageError, match="in the catalog already"):
        catalog.unary(math.exp)


LIBRARY = """
import torch
from opparity import catalog

@torch.library.custom_op("shop::scale", mutates_args=())
def scale(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * weight[:1] if x.size(-1) > 16 else x * weight

@catalog.declare(torch.ops.shop.scale, reference=torch.mul, dtypes=[torch.float32])
def inputs(d):
    shape = d.shape((1, 2))
    return catalog.call(d.tensor(shape), d.tensor(shape[-1:]))
"""


@pytest.mark.slow
def test_a_library_operator_on_the_command_line(command, tmp_path):
    (tmp_path / "shop.py").write_text(LIBRARY)
    done = command(
        "check", "@user", "--import", "shop.py", "--check", "forward", "--cases", "100", "--json", "--jobs", "1"
    )
    (finding,) = json.loads(done.stdout)["findings"]
    assert (finding["op"], finding["repro_confirmed"]) == ("shop.scale", True)
    assert finding["trigger"] == "only when: x.shape[-1] and y.shape[-1] are 17 or more"
