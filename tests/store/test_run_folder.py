"""The run folder's format, on a sample that version 1 wrote. Never regenerate the sample: users have such folders."""

import itertools
import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs
from paths import SAMPLES
from run_folders import MODEL_SAMPLE, cell, failing, finding, write_run

from opparity import Severity, UsageError
from opparity._pipeline import failures
from opparity._report import html, junit, markdown
from opparity._report.diff import views
from opparity._report.diff.comparison import compare
from opparity._store import model, reading, records
from opparity._store.details import open_details
from opparity._store.folder import RunFolder
from opparity._store.reading import open_run
from opparity._store.records import Batch, FindingRecord, Finished, Shard
from opparity._store.totals import RunTotals
from opparity._workers import file_bundle

SAMPLE = SAMPLES / "run_v1"


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "run"))


def test_the_sample_still_reads():
    result = open_run([SAMPLE]).result
    (finding,) = result.findings
    assert (result.status, result.cases, result.counts["inconclusive"]) == ("fail", 900, 3)
    assert (finding.id, finding.severity, finding.repro.parent) == ("7120ce76", "edge", SAMPLE.resolve() / "repros")


def test_the_samples_failure_still_decodes_and_round_trips():
    found = []
    reading.replay(SAMPLE, found.append)
    (failure,) = (f for record in found if isinstance(record, Batch) for f in failures.decode(record.failures))
    assert (failure.case.op, failure.mismatch.symptom) == ("remainder", "output value")
    assert failures.decode(records.plain(failures.encode([failure]))) == [failure]


def test_a_log_that_is_cut_anywhere_opens_and_never_passes(folder):
    log = (SAMPLE / "results.jsonl").read_bytes()
    for size in random.Random(0).sample(range(len(log) - 1), 40):
        (folder / "results.jsonl").write_bytes(log[:size])
        assert open_run([folder]).result.status == "inconclusive"


@pytest.mark.parametrize("name", ["run.json", "results.jsonl"])
def test_damage_is_named_or_harmless(folder, name):
    whole, expected, rng = (folder / name).read_bytes(), open_run([folder]).result, random.Random(0)
    refusals = 0
    for _ in range(100):
        at = rng.randrange(len(whole) - 2)
        (folder / name).write_bytes(whole[:at] + rng.choice([b"", b"7", b"\0", b"\xff", b'"', b"\n"]) + whole[at + 1 :])
        try:
            assert open_run([folder]).result == expected
        except UsageError as error:
            assert name in str(error)
            refusals += 1
    assert refusals > 80


def test_settings_that_are_newer_than_a_folder_have_their_defaults():
    old = reading.header_of(SAMPLE)
    new = structs.replace(old, sweep=structs.replace(old.sweep, settings=replace(old.sweep.settings)))
    assert reading.differences(old, new) == []


def test_the_sample_of_a_model_still_reads():
    run = open_details([MODEL_SAMPLE])
    (found,) = run.findings
    assert (found.module, found.repro.parent, run.result.cases) == ("block3.act", MODEL_SAMPLE.resolve(), 27)
    assert (len(run.path), run.path[15].error, len(found._evidence.sample.points)) == (26, 0.00441, 52)
    assert open_details([MODEL_SAMPLE / model.FILE]).result == run.result


def test_damage_to_a_model_is_named_or_harmless(tmp_path):
    file = Path(shutil.copy(MODEL_SAMPLE / model.FILE, tmp_path))
    whole, expected, rng = file.read_bytes(), reading.model_in(file), random.Random(0)
    file.write_bytes(b"\xef\xbb\xbf" + json.dumps(json.loads(whole), indent=2).replace("\n", "\r\n").encode())
    assert reading.model_in(file) == expected
    refusals = 0
    for _ in range(150):
        at = rng.randrange(len(whole) - 2)
        file.write_bytes(
            whole[:at] + rng.choice([b"", b"7", b"\0", b"\xff", b'"']) + rng.choice([whole[at + 1 :], b""])
        )
        try:
            assert open_details([tmp_path]).result == expected.result and reading.model_in(file) == expected
        except UsageError as error:
            assert model.FILE in str(error)
            refusals += 1
    assert refusals > 130
    file.write_bytes(whole.replace(b'"version":1', b'"version":2', 1))
    with pytest.raises(UsageError, match="format version 2"):
        open_details([tmp_path])


def places_in(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(item)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["results.jsonl", model.FILE])
def test_odd_values_under_a_good_checksum_are_refused_or_shown(tmp_path, name):
    """As another tool might write them."""
    operators = {"abs": [*failing(finding("abs")), cell("unsupported", dtype="int8", reason="no")]}
    folder = (
        shutil.copytree(MODEL_SAMPLE, tmp_path / "a") if name == model.FILE else write_run(tmp_path / "a", operators)
    )
    lines, sound, rng = (folder / name).read_text().splitlines(), open_details([folder]), random.Random(0)
    shown = 0
    for _ in range(120):
        documents = [{key: item for key, item in json.loads(line).items() if key != "crc32"} for line in lines]
        holder, key = rng.choice([place for document in documents for place in places_in(document)])
        holder[key] = rng.choice([None, -1, 0, 1e308, float("nan"), "", "..", "a\0", [], {}])
        sealed = (json.dumps(data | {"crc32": records._checksum(data)}) + "\n" for data in documents)
        (folder / name).write_text("".join(sealed))
        try:
            run = open_details([folder])
        except UsageError as error:
            assert name in str(error)
            continue
        page = html.render(run).partition('id="data">')[2].partition("</script>")[0]
        assert json.loads(page, parse_constant=pytest.fail) and junit.render(run) and markdown.summary(run)
        assert views.as_markdown(compare(sound, run)) and views.as_markdown(compare(run, sound))
        shown += 1
    assert 10 < shown < 110


def test_a_missing_batch_is_noticed(folder):
    lines = (folder / "results.jsonl").read_text().splitlines(True)
    (folder / "results.jsonl").write_text("".join(lines[:2] + lines[3:]))
    with pytest.raises(UsageError, match="results of neg are missing"):
        open_run([folder])


def test_windows_line_ends_change_nothing(folder):
    expected = open_run([folder]).result
    for file in folder.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert open_run([folder]).result == expected


def test_a_newer_format_is_refused(folder):
    (folder / "run.json").write_text((folder / "run.json").read_text().replace('"version": 1', '"version": 3'))
    with pytest.raises(UsageError, match="format version 3"):
        open_run([folder])


def test_only_distinct_shards_of_one_run_are_read_together(folder):
    with pytest.raises(UsageError, match="both hold shard 1/1"):
        open_run([SAMPLE, folder])
    (folder / "run.json").write_bytes(records.sealed(structs.replace(reading.header_of(folder), shard=Shard(2, 2))))
    with pytest.raises(UsageError, match="not shards of one run"):
        open_run([SAMPLE, folder])


@pytest.mark.parametrize("name", ["notes.txt", "run.json", "results.jsonl"])
@pytest.mark.parametrize("resume", [False, True])
def test_other_contents_are_left_alone(tmp_path, name, resume):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UsageError, match=name):
        RunFolder(tmp_path, resume)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "{}"}


def test_an_earlier_run_needs_resume(folder):
    with pytest.raises(UsageError, match="Continue it with --resume"):
        RunFolder(folder, resume=False)


def test_a_shared_cause_goes_to_the_first_subject_whichever_finishes_first():
    header, _, result = open_run([SAMPLE])
    for order in itertools.permutations("abc"):
        totals = RunTotals("abc")
        for name in order:
            finding = None if totals.is_reported("key", before=name) else replace(result.findings[0], op=name)
            severity = Severity.WRONG if name == "c" else Severity.EDGE
            totals.add(Finished(name, 0, 0, (FindingRecord("key", 2, severity, finding),)))
        (finding,) = totals.result(header.sweep.settings, ()).findings
        assert (finding.op, finding.cases, finding.severity) == ("a", 6, "wrong")


def test_a_parcel_holds_what_a_file_imports_from_beside_it(tmp_path):
    sources = {"main.py": "import os, near\nfrom loose.inner import f", "near.py": "def f():\n    from pack import g"}
    sources |= dict.fromkeys(["pack/__init__.py", "pack/deep/more.py", "loose/inner.py", "loose/no.py", "no.py"], "")
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert set(file_bundle.pack([tmp_path / "main.py"])) == {tmp_path / name for name in sources if "no.py" not in name}
