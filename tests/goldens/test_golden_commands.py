"""`record` and `replay` as commands, with real workers. One process runs them all, the how-to page's first."""

import json
import re
import shlex
from pathlib import Path

import pytest
from golden_tools import commands, copy_of, files_of, forge
from paths import DEVICES, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("goldens")]
PAGE = (ROOT / "docs" / "how-to" / "upgrade-pytorch.md").read_text()
HOW_TO = [line for block in re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL) for line in block.splitlines()]
BACKEND = f"""
import os, signal, sys
sys.path.insert(0, {str(DEVICES)!r})
import torch, toy_device

def add(op, x, y, alpha=1, **out):
    return torch.add(x, y, **out)

def log_softmax(op, x, *rest, **out):
    if x.dtype != torch.float32:
        os.kill(os.getpid(), signal.SIGSEGV)
    return op(x, *rest, **out)

toy_device.KERNELS.update(add=add, _log_softmax=log_softmax)
"""
KNOWN = '[[known]]\nop = "log_softmax"\ntarget = "eager"\nsymptom = "crash"\nreason = "only float32 so far"\n'
LINES = {
    "damaged": "opparity replay damaged --json --out run",
    "report": "opparity report run --json",
    "greedy": "opparity replay greedy --json --config greedy.toml",
    "none": "opparity replay goldens matmul",
    "not goldens": "opparity replay before",
    "rng": "opparity record softmax --check rng --out unused",
    "inside": "opparity replay goldens --out goldens/run",
    "device": "opparity replay device --device toy --import backend.py --config known.toml --jobs 1 --json",
}


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    path = tmp_path_factory.mktemp("commands")
    (path / "model.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    (path / "backend.py").write_text(BACKEND)
    (path / "known.toml").write_text(KNOWN)
    (path / "greedy.toml").write_text(KNOWN.replace("log_softmax", "zeros").replace("crash", "raises RuntimeError"))
    for name in ("add", "log_softmax", "softmax"):
        copy_of(name, path / "device")
        copy_of(name, path / "damaged")
    files_of(path / "damaged", "add")[1].write_bytes(b"cut")
    greedy = copy_of("zeros", path / "greedy")[0]
    forge(greedy, lambda data: data.update(cases=data["cases"][:1]))
    forge(greedy, lambda data: data["cases"][0]["call"].update(args=[[2**40]], kwargs={}))
    lines = {line: line for line in HOW_TO} | LINES
    return dict(zip(lines, commands(path, [shlex.split(line) for line in lines.values()]), strict=True))


@pytest.mark.parametrize("line", HOW_TO)
def test_the_how_to_page(done, line):
    assert done[line].returncode == 0, done[line]
    if line.startswith(("opparity replay", "opparity report")):
        assert all(re.search(rf"{name}: \d+ pass\n", done[line].stdout) for name in ("softmax", "cumsum", "model.py"))


def test_a_damaged_file_is_named_and_the_run_folder_agrees(done):
    said, name = json.loads(done["damaged"].stdout), files_of(Path(), "add")[1].name
    assert (done["damaged"].returncode, said["status"], said["damaged"]) == (2, "error", [name])
    assert name in done["damaged"].stderr and said["counts"]["pass"] > 0
    assert json.loads(done["report"].stdout).items() <= said.items()


def test_an_argument_that_asks_for_too_much_memory_is_named_as_that(done):
    assert "the subject ran out of memory" in done["greedy"].stdout


@pytest.mark.parametrize(
    ("name", "status", "text"),
    [
        ("none", 3, "no golden for 1 operator: matmul"),
        ("not goldens", 2, "before holds no goldens"),
        ("rng", 2, "no rng or repeat check"),
        ("inside", 2, "would mix a run with the goldens"),
    ],
)
def test_what_cannot_be_done_is_explained(done, name, status, text):
    assert done[name].returncode == status and text in done[name].stdout + done[name].stderr


def test_a_fault_on_a_device_is_caught_and_a_known_crash_costs_only_its_cases(done):
    said = json.loads(done["device"].stdout)
    (finding,) = said["findings"]
    assert done["device"].returncode == 1
    assert (finding["op"], finding["device"], finding["repro_confirmed"]) == ("add", "toy", True)
    assert "alpha given" in finding["trigger"]
    assert said["counts"]["known"] > 0 and said["counts"]["crash"] == 0 and said["counts"]["pass"] > 10
