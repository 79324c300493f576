"""Golden folders as files: damaged, forged, resaved, and recorded into."""

import gzip
import json
import multiprocessing
import os
import random
import sys
from pathlib import Path

import pytest
import torch
from golden_tools import FROZEN, SUBJECT, copy_of, files_of, forge, record, replay

import opparity
from opparity._goldens import folder, schema
from opparity._goldens import replay as replaying
from opparity._goldens.folder import Damaged

pytestmark = pytest.mark.usefixtures("unconfirmed")
PROGRAM = "programs.mutating"


def load(file):
    stem = file.name.partition(".")[0].lower()
    return folder.load(stem, folder.listing(file.parent)[stem])


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def damaged_copy(data, rng):
    at, kind = rng.randrange(len(data)), rng.randrange(6)
    flipped = bytes([data[at] ^ 1 << rng.randrange(8)])
    return [
        data[:at] + flipped + data[at + 1 :],
        data[:at],
        data[:at] + data[at + rng.randrange(1, 200) :],
        data[:at] + rng.randbytes(rng.randrange(1, 50)) + data[at:],
        data[:at] + bytes(512) + data[at + 512 :],
        rng.choice([b"", b"[]", b"null", b"[" * 100_000, data * 2, rng.randbytes(300)]),
    ][kind]


@pytest.mark.parametrize("which", [0, 1], ids=["json", "safetensors"])
def test_any_damage_names_the_file(tmp_path, which):
    file = copy_of("add", tmp_path)[which]
    whole, intact, rng = file.read_bytes(), load(file).golden, random.Random(which)
    named = 0
    for _ in range(300):
        file.write_bytes(damaged_copy(whole, rng))
        try:
            # Spacing may change, and nothing else.
            assert load(file).golden == intact and which == 0
        except Damaged as damage:
            assert str(damage).startswith(f"{file.name} cannot be replayed: ")
            named += 1
    assert named > 290


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


ODD = [None, -1, 0, 3, 2**62 - 1, 2**70, 1.5, True, "", "x\n", "os.system", [], {}, [[]], [2**40, 2**40], {"a": 1}]
ODD += [{"tensor": 99}, {"var": 0}, {"object": 0}, {"Case": {}}, {"torch": "load"}, {"device": 3}, {"tuple": 1}]


@pytest.mark.parametrize("name", ["add", PROGRAM, "nn.BatchNorm1d"])
def test_any_forgery_loads_within_bounds_or_names_the_file(tmp_path, name):
    file, rng = copy_of(name, tmp_path)[0], random.Random(name)
    whole, refused = file.read_bytes(), 0

    def change(data):
        data["cases"] = [rng.choice(data["cases"])]
        holder, key = rng.choice(list(places(data)))
        holder[key] = rng.choice(ODD)

    for _ in range(200):
        file.write_bytes(whole)
        forge(file, change)
        try:
            assert all(example.size < 2**20 for example in load(file).examples)
        except Damaged as damage:
            assert damage.path.stem == file.stem and "\n" not in str(damage)
            refused += 1
    assert refused > 120


def first(data, key):
    return next(case for case in data["cases"] if key in case or key in case["call"])


def output(data):
    return first(data, "values")["values"][0]


def tensor(data):
    return first(data, "tensors")["call"]["tensors"][0]


def step(name):
    return PROGRAM, lambda data: first(data, "steps")["call"]["steps"][0].update(op=name), "not in the catalog"


def argument(value, cause):
    return "add", lambda data: data["cases"][0]["call"]["args"].append(value), cause


CODE = "__import__('os').getcwd()"


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        *map(step, ["load", "hub.load", "os.system", "from_file", "ops.load_library", "Tensor.__class__"]),
        *map(step, ["Tensor.apply_", "Tensor.share_memory_", "Tensor.set_"]),
        argument({"torch": "load"}, "cannot hold"),
        argument({"Step": {"op": "load"}}, "cannot hold"),
        argument({"object": 0}, "cannot hold"),
        argument({"slice": [CODE, None, None]}, "whole numbers"),
        ("add", lambda data: data.update(name="load"), "it holds load"),
        ("add", lambda data: data.update(version=schema.VERSION + 1), "upgrade opparity"),
        ("add", lambda data: data["cases"][0]["call"].update(producer=f"neg();{CODE};x.neg"), "producer"),
        ("add", lambda data: data["cases"][0]["call"].update(state={f'"+{CODE}+"': 0}), "state"),
        ("add", lambda data: output(data).update(name=f"[{CODE}]"), "has no output"),
        ("add", lambda data: output(data).update(name=".__class__"), "has no output"),
        ("add", lambda data: output(data).update(name=f" or {CODE}"), "has no output"),
        ("add", lambda data: tensor(data).update(extent=2**40), "would fill more than"),
        ("add", lambda data: tensor(data).update(offset=2**40), "beyond its storage"),
        ("add", lambda data: tensor(data).update(shape=[2**20, 2**20]), "does not hold"),
        ("add", lambda data: tensor(data).update(dtype="load"), "no plain dtype"),
    ],
)
def test_a_forged_golden_cannot_run_code_or_fill_memory(tmp_path, name, change, cause):
    file = copy_of(name, tmp_path)[0]
    forge(file, change)
    with pytest.raises(Damaged, match=cause):
        load(file)


@pytest.mark.parametrize("name", ["load", "os.system", "../../x.py"])
def test_a_name_outside_the_catalog_is_not_called(tmp_path, name, monkeypatch):
    monkeypatch.setattr("opparity._catalog.opinfo.variants", dict)
    for file, renamed in zip(copy_of("add", tmp_path), files_of(tmp_path, name), strict=True):
        file.rename(renamed)
    forge(files_of(tmp_path, name)[0], lambda data: data.update(name=name))
    result = replay(tmp_path).result
    assert result.counts["unsupported"] == result.cases > 0
    assert any(note.startswith(f"{name} is not in the catalog") for note in result.notes)


def test_a_file_that_is_named_like_an_operator_is_kept_apart(tmp_path):
    for file, renamed in zip(copy_of(SUBJECT.name, tmp_path, "file"), files_of(tmp_path, "add", "file"), strict=True):
        file.rename(renamed)
    forge(files_of(tmp_path, "add", "file")[0], lambda data: data.update(name="add"))
    copy_of("add", tmp_path)
    counts = replay(tmp_path).result.counts
    assert counts["pass"] and counts["unsupported"]


def allocate_under_the_limit():
    replaying.limit_memory(0)
    with pytest.raises(RuntimeError, match="allocate"):
        torch.empty(2**29, dtype=torch.uint8)
    replaying.limit_memory(2**30)
    torch.empty(2**26, dtype=torch.uint8)


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_a_worker_gets_only_so_much_memory(monkeypatch):
    monkeypatch.setattr(replaying, "_SPARE_BYTES", 2**26)
    worker = multiprocessing.get_context("fork").Process(target=allocate_under_the_limit)
    worker.start()
    worker.join()
    assert worker.exitcode == 0


def test_a_golden_cannot_hand_a_subject_a_path(tmp_path):
    file = copy_of(SUBJECT.name, tmp_path, "file")[0]
    forge(file, lambda data: data["cases"][0]["call"]["args"].__setitem__(1, "weights.pt"))
    with pytest.raises(opparity.UsageError, match=r"the text 'weights\.pt'"):
        replay(tmp_path, SUBJECT)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda file: file.unlink(), "it is missing"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda file: (file.unlink(), os.mkfifo(file)), "not a regular file"),
        (lambda file: os.truncate(file, folder.MOST_TENSORS + 1), "larger than"),
    ],
)
@pytest.mark.parametrize("which", [0, 1], ids=["json", "safetensors"])
def test_the_rest_still_replay(tmp_path, which, harm, cause):
    copy_of("softmax", tmp_path)
    harm(file := copy_of("add", tmp_path)[which])
    result, (damage,), missing = replay(tmp_path)
    assert damage.path == file and cause in str(damage)
    assert (result.status, result.counts["error"]) == ("error", 1)
    assert result.counts["pass"] > 0 and str(damage) in result.notes and "add" not in missing
    file.unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("suffix", "resave"),
    [
        (".json", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        (".json", lambda text: text.encode("utf-16")),
        (".JSON", lambda text: json.dumps(json.loads(text), indent=4, sort_keys=True).encode()),
        (".json.gz", lambda text: gzip.compress(text.encode())),
    ],
)
def test_a_resaved_file_reads_the_same(tmp_path, suffix, resave):
    file = copy_of("add", tmp_path)[0]
    intact, text = load(file), file.read_text()
    file.unlink()
    file.with_suffix(suffix).write_bytes(resave(text))
    assert load(file) == intact


def test_a_compressed_file_is_held_to_the_limit(tmp_path, monkeypatch):
    file = copy_of("add", tmp_path)[0]
    file.unlink()
    file.with_suffix(".json.gz").write_bytes(gzip.compress(bytes(2**21)))
    monkeypatch.setattr(folder, "MOST_JSON", 2**20)
    with pytest.raises(Damaged, match="larger than 1 MiB"):
        load(file)


def test_file_names_are_safe_and_distinct_whatever_the_case():
    names = ["nn.ReLU", "nn.relu", "nn_relu", "CON", "../up", "a b?*:", "é", "x" * 500, "x" * 501]
    stems = [folder.stem_of(kind, name) for name in names for kind in ("operator", "file")]
    assert len({stem.lower() for stem in stems}) == len(stems)
    assert all(folder._FILE.fullmatch(f"{stem}.json") and len(stem) < 100 for stem in stems)


@pytest.mark.parametrize("version", range(1, schema.VERSION + 1))
def test_every_version_has_a_frozen_sample(version):
    files = FROZEN.with_name(f"goldens_v{version}").glob("*.json")
    assert {json.loads(file.read_bytes())["version"] for file in files} == {version}


def test_a_golden_names_the_revision_of_its_entry(tmp_path):
    record(tmp_path, "neg", "mode", cases=2)
    neg, mode = (json.loads(files_of(tmp_path, name)[0].read_bytes()) for name in ("neg", "mode"))
    assert [(each["version"], each["revision"]) for each in (neg, mode)] == [(schema.VERSION, 0), (schema.VERSION, 1)]


def test_recording_repeats_adds_and_replaces(tmp_path):
    record(tmp_path / "one", "neg", "abs", cases=2)
    record(tmp_path / "two", "abs", cases=3, seed=9)
    record(tmp_path / "two", "neg", cases=2)
    assert len(contents(tmp_path / "two")) == 4 and contents(tmp_path / "two") != contents(tmp_path / "one")
    record(tmp_path / "two", "abs", cases=2)
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


def test_a_folder_with_other_contents_is_refused(tmp_path):
    (tmp_path / "notes.json").write_text("mine")
    with pytest.raises(opparity.UsageError, match=r"such as notes\.json"):
        record(tmp_path, "neg", cases=2)
    assert contents(tmp_path) == {"notes.json": b"mine"}


def test_two_recordings_cannot_share_a_folder(tmp_path):
    held = folder.Recording(tmp_path)
    with pytest.raises(opparity.UsageError, match="in use"):
        record(tmp_path, "neg", cases=2)
    held.close()


def test_a_recording_that_fails_changes_nothing(tmp_path):
    record(tmp_path / "g", "neg", cases=2)
    before = contents(tmp_path / "g")
    (tmp_path / "broken.py").write_text("1 / 0")
    for path in (tmp_path / "g", tmp_path / "new"):
        with pytest.raises(opparity.UsageError, match="ZeroDivisionError"):
            record(path, "neg", "abs", tmp_path / "broken.py", cases=3)
    assert contents(tmp_path / "g") == before and not (tmp_path / "new").exists()


@pytest.mark.parametrize("moves", range(4))
def test_a_recording_that_is_cut_off_while_its_files_move_is_whole(tmp_path, monkeypatch, moves):
    record(tmp_path, "neg", cases=2)
    allowed, move = iter(range(moves)), Path.replace

    def cut_off(file, to):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        move(file, to)

    with monkeypatch.context() as context, pytest.raises(KeyboardInterrupt):
        context.setattr(Path, "replace", cut_off)
        record(tmp_path, "neg", "abs", cases=3, seed=1)
    assert replay(tmp_path).result.counts["pass"] == 6
    record(tmp_path, "sign", cases=1)
    assert len(contents(tmp_path)) == 6 and replay(tmp_path).result.counts["pass"] == 7
