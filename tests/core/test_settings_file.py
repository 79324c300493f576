"""The settings file: what it means, where it is found, and what is said when it is damaged."""

import codecs
import gzip
import re
import tomllib
import unicodedata
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paths import SAMPLES

from opparity import Check, Severity, UsageError
from opparity._core import dtypes
from opparity._core.config import loading, schema, text, writing
from opparity._core.known import TRAITS, KnownFailure
from opparity._core.settings import Settings

SAMPLE = SAMPLES / "settings_v1" / "opparity.toml"
CLEAN = SAMPLE.read_text(encoding="utf-8")
LINES = CLEAN.splitlines()
ASSIGNMENTS = [number for number, line in enumerate(LINES) if re.match(r"\w+ = ", line)]
OWN = dict.fromkeys(["checks", "dtypes", "cases", "shrink"])
ENTRY = KnownFailure(op=("exp",), target=("eager",), reason="why")
seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)


def parsed(source, name="opparity.toml"):
    return loading.parse(Path("/project", name), text.Text(source))


def refusal(source, name="opparity.toml"):
    with pytest.raises(UsageError) as caught:
        parsed(source, name)
    return str(caught.value)


def with_line(number, line):
    return "\n".join([*LINES[:number], line, *LINES[number + 1 :]])


def test_the_frozen_sample_keeps_its_meaning():
    file = loading.load(SAMPLE)
    acosh = KnownFailure(
        op=("acosh",),
        target=("inductor",),
        device=("cpu",),
        check=(Check.FORWARD,),
        dtype=("float32", "float64"),
        symptom=("output value",),
        severity=Severity.EDGE,
        when=("large",),
        min_elements=4,
        versions=("torch>=2.11", "packaging>=23"),
        reason="The vector kernel squares x, as in café.cpp",
    )
    chosen = file.settings({}, **OWN)
    assert chosen == Settings(
        *("inductor", {"dynamic": True}, "cpu", 7, "tf32", 0.001, 1e-6, "edge", False),
        checks=frozenset({"forward", "gradient"}),
        dtypes=("float32", "bfloat16"),
        cases=1200,
        shrink=False,
        known=(acosh,),
        fail_on_stale=True,
    )
    assert (
        chosen.origin
        == f"settings from {SAMPLE}, with 1 of its 2 known failures in force (1 left out for other versions)"
    )
    assert file.known[1].op == ("nn.functional.avg_pool*", "fmod")
    assert [file.values[key] for key in ("time", "timeout", "jobs")] == [5400, 90, 2]
    assert file.ops == ("@unary", "F.*pool*", str(SAMPLE.parent / "subjects" / "model.py"))
    assert file.imports(["more"]) == (str(SAMPLE.parent / "backend" / "device.py"), "my_package", "more")


def test_a_typed_import_is_found_from_the_working_folder_or_from_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    found = loading.Config().imports(["~/device.py", "ops.py", "~draft.py", "my.package"], tmp_path)
    files = [str(tmp_path / name) for name in ("home/device.py", "ops.py", "~draft.py")]
    assert found == (*files, "my.package")


def test_the_sample_and_the_manual_have_every_key():
    manual = (SAMPLE.parents[3] / "docs" / "settings.md").read_text()
    document = tomllib.loads(CLEAN)
    plain = {"oracle_device": "cuda", "budget": 0.1}
    later = plain | {"vary": ["sizes"], "conventions": ["index_dtype"], "refusals": ["no kernel"]}
    read = {"vary": {"sizes"}, "conventions": {"index_dtype"}, "refusals": ("no kernel",)}
    assert schema.settings_of(later) == plain | read
    document |= later
    assert document.keys() == schema._SETTINGS.keys()
    assert tuple(document["known"][0]) == schema.ENTRY_KEYS
    assert [word for word in (*document, *schema.ENTRY_KEYS, *TRAITS) if f"`{word}`" not in manual] == []
    for example in re.findall(r"```toml\n(.*?)```", manual, re.DOTALL):
        assert parsed(example).values


def test_flags_beat_the_file_even_when_they_give_the_default():
    chosen = parsed(CLEAN).settings({"seed": 0, "engines": True}, False, cases=5, shrink=True)
    assert (chosen.seed, chosen.engines, chosen.fail_on_stale, chosen.cases, chosen.shrink) == (0, True, False, 5, True)
    assert (chosen.target, chosen.checks) == ("inductor", None)


def test_options_and_known_failures_stay_with_their_target():
    file = parsed(CLEAN)
    assert file.settings({"target_options": {"mode": "x"}}).target_options == {"dynamic": True, "mode": "x"}
    other = file.settings({"target": "export"})
    assert (other.target_options, other.known) == ({}, ())
    assert file.settings({"device": "cuda:1"}).known == ()
    assert replace(ENTRY, device=("cuda",)).is_for("Eager", "cuda:1")


@pytest.mark.parametrize(
    ("wanted", "installed", "holds"),
    [
        ("torch>=2.13,<2.14", "2.13.0+cpu", True),
        ("torch==2.13.*", "2.14.1", False),
        ("torch>=2.14", "2.14.0.dev20260101+cu130", True),
        ("torch<2.14", "2.14.0a0+git1234", False),
        ("torch<2.14.0.dev20260102", "2.14.0.dev20260101", True),
        ("no-such-package>=1", "2.13.0", False),
    ],
)
def test_version_ranges(wanted, installed, holds):
    assert loading.is_in_range(replace(ENTRY, versions=(wanted,)), {"torch": installed}) is holds


def test_dtype_names_are_the_ones_that_the_engine_takes():
    import torch

    from opparity._pipeline import plan

    assert all(isinstance(getattr(torch, name), torch.dtype) for name in dtypes.NAMES)
    assert plan.dtypes_named(["BF16", "torch.long"]) == [torch.bfloat16, torch.int64]


def test_the_nearest_file_within_the_repository_is_found(tmp_path):
    deep = tmp_path / "repository" / "package" / "tests"
    deep.mkdir(parents=True)
    (tmp_path / "opparity.toml").write_text("seed = 1")
    assert loading.find(deep).values == {"seed": 1}
    (tmp_path / "repository" / ".git").touch()
    assert loading.find(deep).path is None
    (tmp_path / "repository" / "pyproject.toml").write_text("[tool.opparity]\nseed = 2\nimports = 'device'")
    (tmp_path / "repository" / "device.py").touch()
    (deep.parent / "pyproject.toml").write_bytes(b"[project\nname = '\xff'\ndependencies = ['opparity']")
    (deep / "pyproject.toml").write_text("[tool.ruff]")
    assert loading.find(deep).values["seed"] == 2
    assert loading.find(deep).imports() == (str(tmp_path / "repository" / "device.py"),)
    assert loading.choose(tmp_path / "opparity.toml", False, deep).values == {"seed": 1}
    assert loading.choose(None, True, deep).path is None


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pyproject.toml": "[tool.opparity]\nseed = "}, "not valid TOML"),
        ({"pyproject.toml": "[tool.oparity]\nseed = 1"}, r"Did you mean that by \[tool.oparity\]"),
        ({"pyproject.toml": "[opparity]\nseed = 1"}, r"Did you mean that by \[opparity\]"),
        ({"pyproject.toml": "[tool.opparity]", "opparity.toml": ""}, "Keep one"),
        ({"opparity.toml": "seed = 1\n[tool.opparity]\ncases = 2"}, "seed is outside"),
        ({"opparity.toml": "#" * (text.MOST_BYTES + 1)}, "larger than 4 MiB"),
        ({"opparity.toml": "ops = " + "[" * 5000}, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_meant_is_refused_by_name(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message) as caught:
        loading.find(tmp_path)
    assert str(tmp_path / next(iter(files))) in str(caught.value)


KNOWN = '[[known]]\nop = "exp"\ntarget = "eager"\nreason = "why"\n'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("version = 2\nnovelty = 1", "format version 2, and this opparity reads 1"),
        ("sead = 1", "Unknown key 'sead'. Did you mean seed?"),
        ("seed = '1'", "Leave out the quotes"),
        ("seed = true", "seed must be a whole number, 0 or more, not true"),
        ("fail_on = 'edge'\nfail-on = 'wrong'", "the same key"),
        ("checks = []", "empty list"),
        ("[known]\nop = 'exp'", "double brackets"),
        ("target_options = { since = 2026-01-01 }", "target_options.since must be"),
        (KNOWN.replace('reason = "why"', ""), "Known failure 1 (exp): It needs reason"),
        (KNOWN.replace("why", " "), "reason must be some text"),
        (KNOWN + "seed = 1", "goes above the first [[known]]"),
        (KNOWN + "operator = 'exp'", "Did you mean op?"),
        (KNOWN + "dtype = 'flaot32'", "Did you mean float32"),
        (KNOWN + "when = 'nans'", "Did you mean nan"),
        (KNOWN + "symptom = 'hang'", "Did you mean timeout?"),
        (KNOWN + "symptom = 'crashes'", "Did you mean crash?"),
        (KNOWN.replace("eager", "eager."), "target must be the name of a target"),
        ("seed =\xa01", "no-break space"),
        (KNOWN + "versions = '2.13'", "a package and a range"),
        (KNOWN.replace("exp", "@unary"), "not a family"),
    ],
)
def test_mistakes_are_named(source, message):
    assert message in refusal(source)


SAVED = {
    "bom": lambda source: codecs.BOM_UTF8 + source.encode(),
    "crlf": lambda source: source.replace("\n", "\r\n").encode(),
    "cr": lambda source: source.replace("\n", "\r").encode(),
    "utf-16": lambda source: source.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda source: codecs.BOM_UTF16_BE + source.encode("utf-16-be"),
    "utf-32": lambda source: source.encode("utf-32"),
    "a pasted symptom": lambda source: source.replace("output value", "Output\xa0value").encode(),
    "gzip": lambda source: gzip.compress(source.encode()),
    "no last line end": lambda source: source.rstrip().encode(),
    "capitals and hyphens": lambda source: re.sub(
        r"(?m)^\w+", lambda key: key[0].upper().replace("_", "-"), source
    ).encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_is_read_and_added_to(tmp_path, save):
    path = tmp_path / "opparity.toml"
    path.write_bytes(save(CLEAN))
    before = text.read(path)
    assert loading.load(path).values == parsed(CLEAN).values
    assert writing.add(path, [ENTRY]) == [ENTRY]
    after = text.read(path)
    assert after.content.startswith(before.content)
    assert len(set(re.findall(r"\r\n|\r|\n", after.content))) == 1
    assert (after.encoding, after.compressed) == (before.encoding, before.compressed)
    assert loading.load(path).known == (*parsed(CLEAN).known, ENTRY)


def test_adding_keeps_the_project_file_its_mode_and_its_link(tmp_path):
    real, link = tmp_path / "shared.toml", tmp_path / "pyproject.toml"
    real.write_text(source := "[tool.opparity]  # ours\nseed = 1\n\n[tool.ruff]\nline-length = 99\n")
    real.chmod(0o640)
    link.symlink_to(real)
    assert writing.add(link, [ENTRY], "tool.opparity") == [ENTRY]
    assert writing.add(link, [replace(ENTRY, reason="again")], "tool.opparity") == []
    assert real.read_text().startswith(source)
    assert tomllib.loads(real.read_text())["tool"]["ruff"] == {"line-length": 99}
    assert (loading.load(link).known, link.is_symlink(), real.stat().st_mode & 0o777) == ((ENTRY,), True, 0o640)


def test_a_write_that_cannot_finish_changes_nothing(tmp_path, monkeypatch):
    path = tmp_path / "opparity.toml"
    path.write_text("known = []")
    with pytest.raises(UsageError, match="written inline"):
        writing.add(path, [ENTRY])
    path.write_text("seed = 1")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(UsageError, match="No space left"):
        writing.add(path, [ENTRY])
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("opparity.toml", "seed = 1")]


@pytest.mark.slow
@seeded
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")))
def test_any_reason_stays_text(words):
    entry = replace(ENTRY, reason=unicodedata.normalize("NFC", " ".join(f'{words}"\n[[known]]'.split())))
    assert parsed(writing.as_toml([entry])).known == (entry,)


@seeded
@given(st.sampled_from(ASSIGNMENTS), st.integers(0, 30), st.sampled_from("qxz"))
def test_a_mistyped_key_is_named_with_a_suggestion(number, position, letter):
    key, _, value = LINES[number].partition(" = ")
    typed = key[: position % len(key)] + letter + key[position % len(key) :]
    message = refusal(with_line(number, f"{typed} = {value}"))
    assert re.search(rf"Unknown key '{typed}'. Did you mean [\w ]*\b{key}\b", message)


@seeded
@given(
    st.sampled_from(ASSIGNMENTS),
    st.sampled_from(["-1", "-0.5", "nan", "inf", "''", "' '", "[[]]", "[2026-01-01]", "12:30:00", "{ a = nan }"]),
)
def test_a_value_of_the_wrong_kind_is_named_by_its_key(number, value):
    key = LINES[number].partition(" = ")[0]
    assert re.search(rf"\b{key}\S* (must be|takes)", refusal(with_line(number, f"{key} = {value}")))


@seeded
@given(st.sampled_from(ASSIGNMENTS), st.sampled_from(["{} =", "{}: 1", '{} = "open', "{} = 1 2", "{} = 1\n{} = 1"]))
def test_broken_syntax_is_named_by_its_line(number, form):
    key = LINES[number].partition(" = ")[0]
    message = refusal(with_line(number, form.format(key, key)) + "\n\n")
    assert f"at line {number + 1 + form.count(chr(10))}," in message
    assert f"That line is '{key}" in message


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "opparity.toml"


@settings(seeded, max_examples=300)
@given(st.sampled_from(sorted(SAVED)), st.integers(0, 1000), st.integers(0, 2000), st.binary(max_size=4))
def test_damaged_bytes_give_usable_settings_or_one_line_that_names_the_file(scratch, form, start, length, junk):
    data = SAVED[form](CLEAN)
    start = start * len(data) // 1000
    scratch.write_bytes(data[:start] + junk + data[start + (length if length > 1500 else length % 4) :])
    try:
        file = loading.load(scratch)
    except UsageError as error:
        assert re.fullmatch(rf"{re.escape(str(scratch))}: [^\n]{{15,700}}[.?]", str(error))
    else:
        assert file.settings({}, **OWN).origin.startswith(f"settings from {scratch}")
        assert all(isinstance(name, str) for name in (*file.ops, *file.imports()))
