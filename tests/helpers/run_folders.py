"""Writes run folders with chosen contents, through the same writer as a sweep."""

import hashlib
import random
from dataclasses import replace
from pathlib import Path

from msgspec import structs
from paths import SAMPLES

from opparity._core.measurements import Element, FailureDetails, Sample
from opparity._core.result import Finding
from opparity._core.vocabulary import Check, Severity, Status
from opparity._store import reading
from opparity._store.folder import RunFolder
from opparity._store.records import VERSION, Batch, Cell, Difference, Entry, FindingRecord, Finished, Planned, Shard

SAMPLE, MODEL_SAMPLE = (SAMPLES / name for name in ("run_v1", "model_v1"))
HOSTILE = '</script></pre><img src=x onerror="window.hit=1"><!-- `|` ``` [a](http://b) @c {{7*7}} ]]> \\| &lt;'
UNPRINTABLE = "\x1b[2J\0\ud800\uffff"
DTYPES = ["float64", "float32", "float16", "bfloat16", "complex128", "complex64", "int64", "int32", "int8", "bool"]
_KINDS = (Cell, Difference, Finding)
POINTS = (Element(0, 1.0, 0.0, 1e-6, False), Element(5, 2.0, 0.5, 2e-6, True), Element(9, None, None, 0.0, True))


def cell(status="pass", cases=20, dtype="float32", checks=None, reason=""):
    default = () if status in ("unsupported", "inconclusive", "error") else ("forward",)
    return Cell(Status(status), dtype, tuple(map(Check, default if checks is None else checks)), reason, cases)


def finding(op, trigger="only when: x has a zero", severity="wrong", symptom="output value", **fields):
    identity = hashlib.sha256(repr((op, trigger, symptom)).encode()).hexdigest()[:8]
    made = Finding(
        id=identity,
        op=op,
        target="eager",
        device="cpu",
        dtype="float32",
        check=Check.FORWARD,
        status=Status(symptom if symptom in ("crash", "timeout") else "fail"),
        severity=Severity(severity),
        message="result[5]: got 2.5, expected 2, allowed error 2e-06",
        trigger=trigger,
        repro=Path(f"{identity}.py"),
        repro_confirmed=True,
        call=f"{op}(x) with x: float32[10]",
        cases=10,
        _evidence=FailureDetails(symptom, Sample(10, 2, None, POINTS, (POINTS[:2],)), f"{op}(x)"),
    )
    return replace(made, **fields)


def difference(rule="ties", cases=3, elements=10, message="result[5]: got 1, expected 0. Any tied element may win."):
    return Difference(f"open: {rule}", cases, elements, "float32", Check.FORWARD, message, f"f(x) with x: [{elements}]")


def failing(*findings):
    """An operator that passes some cases and has these findings."""
    return [cell(), *(cell(f.status, f.cases, f.dtype, [f.check]) for f in findings), *findings]


def script_of(found):
    return f"import torch\n\n# {found.trigger!r}\nassert False\n"


def write_run(path, operators, unfinished=(), shard=(1, 1), torch="2.13.0", named=(), version=VERSION, **settings):
    """`operators` gives each name its cells, differences and findings."""
    base, shard = reading.header_of(SAMPLE), Shard(*shard)
    entries = tuple(Entry(name, name) for name in operators)
    sweep = structs.replace(base.sweep, subjects=entries, settings=replace(base.sweep.settings, **settings))
    folder = RunFolder(path, resume=False)
    versions = base.versions | {"torch": torch}
    folder.begin(structs.replace(base, version=version, sweep=sweep, shard=shard, versions=versions))
    folder.repros.mkdir()
    for position, (name, items) in enumerate(operators.items()):
        if not shard.owns(position):
            continue
        cells, differences, findings = (tuple(i for i in items if isinstance(i, kind)) for kind in _KINDS)
        batch = Batch(subject=name, start=0, seconds=1, elapsed=1, cells=cells, signatures=())
        folder.append(Planned(name, batch.drawn, named=name in named))
        folder.append(structs.replace(batch, differences=differences, version=version))
        if name not in unfinished:
            claims = tuple(
                FindingRecord(f"{name} {f.trigger} {f._evidence and f._evidence.symptom}", f.cases, f.severity, f)
                for f in findings
            )
            folder.append(Finished(name, batch.drawn, 1, claims))
            for found in findings:
                (folder.repros / found.repro.name).write_text(script_of(found))
    folder.close()
    return path


def large_run(path):
    """830 operators, 300 findings and over 100,000 cases."""
    rng, operators = random.Random(0), {}
    for number in range(830):
        name = f"nn.functional.operator_{number:03}"
        items = [cell(cases=7, dtype=d, checks=c) for d in DTYPES[:-1] for c in (["forward"], ["layout", "gradient"])]
        items.append(cell("unsupported", 3, "bool", reason=f"no kernel for bool in operator {number}"))
        if number >= 530:
            items += failing(finding(name, severity=rng.choice(list(Severity)), dtype=rng.choice(DTYPES[:4])))
        operators[name] = items
    return write_run(path, operators)


def hostile_run(path, text=HOSTILE):
    found = finding(text, text, message=text + UNPRINTABLE, call=text, module=text, source=text, direction=text)
    return write_run(path, {text: [*failing(found), cell("unsupported", dtype=text, reason=text + UNPRINTABLE)]})


def run_command(monkeypatch, capfd, *arguments):
    """In this process, which spares the start of another. Gives the exit status, stdout and stderr."""
    from opparity._cli.main import main

    monkeypatch.setattr("sys.argv", ["opparity", *map(str, arguments)])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    try:
        main()
    except SystemExit as stop:
        return stop.code, *capfd.readouterr()
    raise AssertionError("the command did not exit")
