"""The pytest plugin, in projects of its own. Each session costs imports of torch, so the tests share two."""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from paths import DEVICES, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("plugin")]

BACKEND = f"""
import ctypes, sys
sys.path.insert(0, {str(DEVICES)!r})
import torch, toy_device
from opparity._pipeline import findings
findings.confirm = lambda *_: "not run in this test"

def sin(op, x, **out):
    return ctypes.string_at(0) if x.numel() == 0 else op(x, **out)

def cos(op, x, **out):
    raise NotImplementedError("no cosine here")

toy_device.KERNELS |= {{"sin": sin, "cos": cos, "tan": lambda op, x, **out: op(x, **out).add_(1)}}
"""
SETTINGS = """
imports = ["backend"]
checks = ["forward"]
dtypes = ["float32"]
cases = 24
seed = 1

[[known]]
op = "tan"
target = "eager"
device = "toy"
reason = "The tangent is off"

[[known]]
op = "neg"
target = "eager"
dtype = ["float32", "float16"]
reason = "Fixed since"

[[known]]
op = ["exp", "tan"]
target = "eager"
reason = "Still true of one"
"""
TESTS = """
import pytest, torch

@pytest.mark.opparity("neg", dtypes=["float32", "half"])
def test_by_dtype(opparity_op):
    assert opparity_op.assert_parity().cases == 24

@pytest.mark.opparity("sin", "exp", "tan", torch.cos)
def test_device(opparity_op):
    opparity_op.assert_parity(cases=60)

@pytest.mark.opparity("tan")
def test_after_a_known_failure(opparity_op):
    opparity_op.assert_parity()
    assert False, "the rest of the test"

@pytest.mark.opparity("abs")
def test_own_kernel(opparity_op):
    opparity_op.assert_parity(lambda x: x, device="cpu")

def test_session(parity):
    assert (parity.target, parity.device, parity.seed) == ("eager", "toy", 5)
    (finding,) = parity.check(lambda x: x + 1, torch.ones(2), reference=lambda x: x).findings
    assert finding.device == "toy"

def test_inconclusive(parity):
    noise = lambda x: (x - x.mean(1, keepdim=True)).sum(1)
    x = torch.randn(16, 300, generator=torch.Generator().manual_seed(0))
    parity.assert_parity(lambda x: noise(x.flip(1)), x, reference=noise, device="cpu")

def test_without_a_marker(opparity_op):
    pass
"""


def session(folder, *flags):
    line = [sys.executable, "-m", "pytest", "-rA", "--junitxml=junit.xml", *flags]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    done.tests = {
        case.get("name"): next(((e.get("type") or e.tag, f"{e.get('message')}\n{e.text}") for e in case), ("pass", ""))
        for case in ElementTree.parse(folder / "junit.xml").iter("testcase")
    }
    return done


@pytest.fixture(scope="module")
def on_a_device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    for name, content in {"backend.py": BACKEND, "opparity.toml": SETTINGS, "test_ops.py": TESTS}.items():
        (folder / name).write_text(content)
    return session(folder, "-n", "2", "--opparity-device", "toy", "--opparity-seed", "5", "--opparity-target", "eager")


@pytest.mark.parametrize(
    ("test", "outcome", "text"),
    [
        ("test_by_dtype[neg-float32]", "pass", ""),
        ("test_by_dtype[neg-float16]", "pass", ""),
        ("test_device[sin]", "failure", "died of SIGSEGV"),
        ("test_device[exp]", "pass", ""),
        ("test_device[tan]", "pytest.xfail", "The tangent is off"),
        ("test_device[cos]", "pytest.skip", "no cosine here"),
        ("test_after_a_known_failure[tan]", "failure", "the rest of the test"),
        ("test_own_kernel[abs]", "failure", "only when: x is negative"),
        ("test_session", "pass", ""),
        ("test_inconclusive", "failure", "INCONCLUSIVE"),
        ("test_without_a_marker", "error", "needs a marker"),
    ],
)
def test_outcomes_under_xdist(on_a_device, test, outcome, text):
    assert on_a_device.tests[test][0] == outcome, on_a_device.tests[test][1]
    assert text in on_a_device.tests[test][1]


def test_a_failure_has_its_repro_its_seed_and_its_entry(on_a_device):
    _, text = on_a_device.tests["test_device[sin]"]
    repro = Path(re.search(r"repro +(\S+\.py)", text)[1])
    assert ".pytest_cache" in repro.parts
    assert "torch.sin" in repro.read_text()
    assert "seed: 5" in text
    assert re.search(r'\[\[known\]\]\nop = "sin".*symptom = "crash"', text, re.DOTALL)


def test_stale_entries_are_settled_across_tests_and_workers(on_a_device):
    listed = re.search(r"stale known failures =+\n(.*?)\n[=-]", on_a_device.stdout, re.DOTALL)[1]
    assert listed == "neg on eager (float32 or float16): Fixed since [48 cases that it covers passed, and none failed]"


def test_the_manual_passes_until_a_stale_entry_fails_it(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "pytest.md").read_text(), re.DOTALL)
    (tmp_path / "test_manual.py").write_text("\n".join(examples))
    stale = '[[tool.opparity.known]]\nop = "neg"\ntarget = "*"\nreason = "Fixed since"\n'
    (tmp_path / "pyproject.toml").write_text(f"[tool.opparity]\ncases = 12\nfail-on-stale = true\n{stale}")
    done = session(tmp_path)
    assert {outcome for outcome, _ in done.tests.values()} == {"pass"}, done.stdout
    assert "test_parity[nn.functional.softmax-float32]" in done.tests
    assert (len(done.tests), done.returncode) == (6, 1)
    assert "stale known failures, which fail the session" in done.stdout


def test_a_project_that_does_not_use_it_pays_nothing(tmp_path):
    (tmp_path / "opparity.toml").write_text("broken")
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_modules():\n"
        "    assert not {'torch', 'numpy', 'msgspec', 'typer', 'rich'} & set(sys.modules)\n"
        "    ours = {name.removeprefix('opparity.') for name in sys.modules if name.startswith('opparity.')}\n"
        "    assert {name for name in ours if not name.startswith('_core')} == {'_pytest_plugin'}\n"
        "    assert '_core.settings' not in ours\n"
    )
    done = session(tmp_path, "--strict-markers")
    assert (done.returncode, done.tests) == (0, {"test_modules": ("pass", "")}), done.stdout


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        (pytest.mark.opparity("@unray"), "Did you mean @unary"),
        (pytest.mark.opparity("neg", dtype="float32"), "Unknown keyword 'dtype'. Did you mean dtypes?"),
        (pytest.mark.opparity("neg", dtypes="float33"), "Unknown dtype"),
        (pytest.mark.opparity([]), "selects no operator"),
    ],
)
def test_a_mistake_in_the_marker_is_named(request, marker, message):
    from opparity import UsageError
    from opparity._pytest_plugin import selection

    with pytest.raises(UsageError, match=re.escape(message)):
        selection._selected(marker.mark, selection.Session(request.config))


def test_families_and_all_dtypes_select_each_test_once(request):
    from opparity._catalog import lookup
    from opparity._pytest_plugin import selection

    marker = pytest.mark.opparity("@bitwise", "bitwise_and", dtypes="all").mark
    selected = [(one.op, one.dtype) for one in selection._selected(marker, selection.Session(request.config))]
    assert len(selected) == len(set(selected)) == sum(len(op.dtypes) for op in lookup.select("@bitwise"))
