"""Model files as subjects."""

import gzip
import json
import shutil
import zipfile

import pytest
import torch
from torch import nn

import opparity

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("files")]
X, BIAS = torch.randn(2, 3, 8, generator=torch.manual_seed(0)), torch.ones(8)


class Model(nn.Module):
    def __init__(self, approximate="none"):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.act, self.down = nn.Linear(8, 64), nn.GELU(approximate), nn.Linear(64, 8)

    def forward(self, x, bias):
        with torch.no_grad():
            shift = bias.cos()
        y = self.down(self.act(self.up(x)))
        y[..., :2] += 1
        return {"y": y - shift, "mean": y.sum(1) / x.shape[1]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("onnxscript")
    from opparity._targets.openvino import _runtime

    folder = tmp_path_factory.mktemp("files")
    program = torch.export.export(Model().eval(), (X, BIAS), dynamic_shapes=({1: torch.export.Dim.AUTO}, None))
    torch.export.save(program, folder / "m.pt2")
    torch.onnx.export(program, output_names=["y", "mean"], verbose=False).save(folder / "m.onnx", external_data=True)
    openvino = _runtime()
    openvino.save_model(openvino.Core().read_model(folder / "m.onnx"), folder / "m.xml", compress_to_fp16=False)
    return folder


@pytest.mark.parametrize("name", ["m.onnx", "m.xml", "m.pt2"])
def test_a_file_passes_against_its_model_and_a_difference_is_put_in_its_module(folder, name):
    result = opparity.check(folder / name, kwargs={"bias": BIAS, "x": X}, reference=Model())
    assert result.ok and result.cases > 1, result
    (finding,) = opparity.locate(str(folder / name), X, BIAS, reference=Model("tanh")).findings
    assert (finding.module, finding.repro_confirmed) == ("act", True), finding.repro.read_text()
    assert finding.subject_module and "exact GELU" in finding.diagnosis


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_a_size_that_the_file_has_baked_in_is_found(folder, name):
    class Baked(Model):
        def forward(self, x, bias):
            result = super().forward(x, bias)
            return result | {"mean": result["mean"] * x.shape[1] / 3}

    (finding,) = opparity.check(folder / name, X, BIAS, reference=Baked()).findings
    assert finding.repro_confirmed and "result[1]" in finding.message, finding.repro.read_text()


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_gzip_and_letter_case(folder, name):
    (packed := folder / f"{name.upper()}.GZ").write_bytes(gzip.compress((folder / name).read_bytes()))
    assert opparity.locate(packed, X, BIAS, reference=Model()).ok


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("m.onnx", lambda f: (f / "m.onnx.data").unlink(), "'m.onnx.data', which is missing"),
        ("m.onnx", lambda f: (f / "m.onnx.data").write_bytes(b"short"), "cut short"),
        ("m.onnx", lambda f: (f / "m.onnx").write_bytes((f / "m.onnx").read_bytes()[:900]), "damaged"),
        ("m.onnx", lambda f: (f / "m.onnx").write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        ("m.xml", lambda f: (f / "m.bin").unlink(), "'m.bin', which is missing"),
        ("m.xml", lambda f: (f / "m.xml").write_text("<net"), "damaged"),
        ("m.pt2", lambda f: (f / "m.pt2").write_text("text"), "not a .pt2 archive"),
        ("m.pt", lambda f: (f / "m.pt").write_text("text"), "not a model file"),
        ("gone.onnx", lambda f: None, "There is no file"),
    ],
)
def test_a_bad_file_gets_a_message(folder, tmp_path, name, spoil, message):
    spoil(copy := shutil.copytree(folder, tmp_path / "copy"))
    with pytest.raises(opparity.UsageError, match=message):
        opparity.check(copy / name, X, BIAS, reference=Model())


def test_inputs_that_do_not_fit_get_a_message(folder):
    def anything(*tensors):
        return tensors[0]

    for inputs, message in [
        ((X,), "takes 2 inputs"),
        ((X[:1], BIAS), r"shape \[2, any, 8\], and argument 1 has \[1, 3, 8\]"),
        ((X.double(), BIAS), "is float32, and argument 1 is float64"),
    ]:
        with pytest.raises(opparity.UsageError, match=message):
            opparity.check(folder / "m.onnx", *inputs, reference=anything)
    with pytest.raises(opparity.UsageError, match="needs a `reference`"):
        opparity.locate(folder / "m.onnx", X, BIAS)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"use_pickle": false', b'"use_pickle": true'), (b"torch.ops.aten.gelu.default", b"torch.load")],
)
def test_an_archive_that_would_run_code_is_refused(folder, tmp_path, old, new):
    with zipfile.ZipFile(folder / "m.pt2") as source, zipfile.ZipFile(tmp_path / "m.pt2", "w") as changed:
        for name in source.namelist():
            changed.writestr(name, source.read(name).replace(old, new))
    with pytest.raises(opparity.UsageError, match="without running its code"):
        opparity.check(tmp_path / "m.pt2", X, BIAS, reference=Model())


def test_the_commands_take_a_file_and_a_budget(folder, command):
    (folder / "ship.py").write_text(
        f"import sys; sys.path.insert(0, {__file__.rpartition('/')[0]!r})\nfrom test_model_files import *\n"
        "fn, reference, make_inputs = 'm.onnx', Model('tanh'), lambda: (X, BIAS)\n"
    )
    result = json.loads(command("locate", folder / "ship.py", "--budget", "0.01", "--json").stdout)
    assert result["status"] == "pass" and [layer["module"] for layer in result["layers"]][:2] == ["up", "act"]
    (folder / "plain.py").write_text((folder / "ship.py").read_text().replace("'m.onnx', ", "Model(), "))
    found = json.loads(command("sensitivity", folder / "plain.py", "--dtype", "fp16", "--budget", "1", "--json").stdout)
    assert found["keep"] == [] and {row["module"] for row in found["rows"]} == {"", "up", "act", "down"}
