"""`locate` with a reference."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from two_models import IDS, Original, Port, spoiled

import opparity

B = "a_long_name_for_the_blocks."
pytestmark = pytest.mark.usefixtures("unconfirmed")


def located(faults=(), **options):
    original = Original()
    port = spoiled(Port(original), {B + path: fault for path, fault in dict(faults).items()})
    return opparity.locate(port, IDS, reference=original, **options)


def places(result):
    return [(finding.module, finding.subject_module, finding.direction) for finding in result.findings]


def test_a_port_with_other_names_and_fused_transposed_weights_passes():
    result = located(backward=True)
    assert result.ok and result.cases > 15 and not any("nothing in" in note for note in result.notes), result


@pytest.mark.parametrize(
    ("path", "fault", "module", "diagnosis"),
    [
        ("1.ln", "epsilon", "layers.1.norm", "an epsilon of 0.001 where the reference has 1e-05"),
        ("0.act", "activation", "layers.0.gelu", "tanh approximation where the reference computes the exact GELU"),
        ("0.second", "scale", "layers.0.down", "1.5 times"),
        ("1.first", "transposed", "layers.1.up", "layers.1.up.weight transposed"),
        ("0.act", "missing", "layers.0.gelu", "leaves out"),
        ("0.mix", "mask", "layers.0", ""),
        ("0.act", "numpy", "layers.0.gelu", ""),
    ],
)
def test_a_fault_is_put_where_it_is_born(path, fault, module, diagnosis):
    (finding,) = located({path: fault}).findings
    assert finding.module == module and diagnosis in (finding.diagnosis or "")
    assert finding.subject_module.startswith(B + path[0])


def test_a_second_fault_is_found_behind_a_gross_one():
    result = located({"0.first": "transposed", "0.act": "activation", "1.ln": "epsilon"})
    assert [finding.module for finding in result.findings] == ["layers.0.up", "layers.0.gelu", "layers.1.norm"]


def test_lost_and_wrong_gradients_are_found_only_backward():
    faults = {"0.second": "lost", "1.act": "doubled"}
    assert located(faults).ok
    assert places(located(faults, backward=True)) == [
        ("layers.0.down", f"{B}0.second", "backward"),
        ("layers.1.gelu", f"{B}1.act", "backward"),
    ]


def test_weights_come_first_even_if_the_inputs_never_meet_them():
    original = Original()
    port = spoiled(Port(original), {f"{B}0.act": "activation"})
    with torch.no_grad():
        port.table.weights[0][25] += 1
        port.get_submodule(f"{B}1.second").weights[1].mul_(2)
    result = opparity.locate(port, IDS, reference=original)
    assert [finding.module for finding in result.findings] == ["tokens", "layers.1.down", "layers.0.gelu"]
    assert "is 2 times the reference's layers.1.down.bias" in result.findings[1].diagnosis
    assert result.notes[0].startswith("nothing in the reference has the values of the subject's")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_a_token_at_a_time(dtype):
    model = Original().to(dtype)

    def decode(ids, forgets=False):
        pasts = ([], [])
        return torch.cat([model(token, (pasts[0], [] if forgets else pasts[1])) for token in ids.split(1, 1)], 1)

    assert opparity.locate(decode, IDS, reference=model).ok
    result = opparity.locate(lambda ids: decode(ids, True), IDS, reference=model)
    assert [finding.module for finding in result.findings] == ["layers.1"], result


@pytest.mark.slow
def test_a_training_step_under_autocast_with_dropout():
    def step(model, low):
        def loss(ids):
            with torch.autocast("cpu", torch.bfloat16, enabled=low):
                return nn.functional.dropout(model(ids).float(), 0.5).square().mean()

        return loss

    original = Original()
    assert opparity.locate(step(Port(original), True), IDS, reference=step(original, False), backward=True).ok
    wrong = spoiled(Port(original), {f"{B}1.act": "doubled"})
    result = opparity.locate(step(wrong, True), IDS, reference=step(original, False), backward=True)
    assert [finding.module for finding in result.findings] == ["layers.1.gelu"], result


def test_writes_through_views_and_differences_that_reach_no_output():
    def reference(x):
        return torch.cat([x[:, :4].sin(), x[:, 4:].log().where(x[:, 4:] > 0, 1)], 1).exp()

    def in_place(x, factor=1):
        y = x.clone()
        y[:, :4].sin_().mul_(factor)
        y[:, 4:] = y[:, 4:].clamp(min=1e-30).log().where(x[:, 4:] > 0, 1)
        return y.exp()

    x = torch.randn(16, 8, generator=torch.manual_seed(0))
    assert opparity.locate(in_place, x, reference=reference).ok
    assert len(opparity.locate(lambda x: in_place(x, 1.01), x, reference=reference).findings) == 1


def test_results_that_are_missing_or_of_another_shape_never_pass():
    x = torch.randn(4, 3)
    for subject in (lambda x: (x.exp(),), lambda x: (x.exp(), x.t()), lambda x: (x.exp(), x.double())):
        assert opparity.locate(subject, x, reference=lambda x: (x.exp(), x)).status == "fail"
    assert opparity.locate(lambda x: (x, 2), x, reference=lambda x: (x, 3)).status == "fail"


def test_names_pair_parts_that_values_cannot():
    def model(*activations):
        return nn.Sequential(*activations)

    x, original = torch.randn(64, generator=torch.manual_seed(0)), model(nn.Tanh(), nn.Softsign())
    port = model(nn.Softplus(), nn.Sigmoid())
    assert [f.module for f in opparity.locate(port, x, reference=original, names={"0": "0"}).findings] == ["0", "1"]
    with pytest.raises(opparity.UsageError, match="module of the subject 'zero'"):
        opparity.locate(port, x, reference=original, names={"0": "zero"})
    with pytest.raises(opparity.UsageError, match="need a reference"):
        opparity.locate(port, x, budget=0.1)


def test_a_lossy_model_is_held_to_a_budget():
    original = Original()
    lossy = copy.deepcopy(original)
    with torch.no_grad():
        lossy.layers[1].down.weight.mul_(8).round_().div_(8)
    result = opparity.locate(lossy, IDS, reference=original, budget=0.2)
    assert result.ok and [layer.module for layer in result.layers][:2] == ["tokens", "layers.0.norm"]
    assert max(result.layers, key=lambda layer: layer.added).module == "layers.1.down"
    assert "Layer" in str(result) and result.layers[0].error == 0
    assert places(opparity.locate(lossy, IDS, reference=original, budget=1e-3))[0][0] == "layers.1.down"
    assert opparity.check(original.bfloat16(), IDS, reference=Original(), budget=0.02, checks=["forward"]).ok


@pytest.mark.slow
@pytest.mark.parametrize(("faults", "backward"), [({"1.first": "transposed"}, False), ({"1.act": "doubled"}, True)])
def test_the_repro_of_a_part_stands_alone_and_fails(faults, backward):
    (finding,) = located(faults, backward=backward).findings
    done = subprocess.run([sys.executable, finding.repro], capture_output=True, text=True)
    assert "AssertionError: got" in done.stderr and "import opparity" not in finding.repro.read_text(), done.stderr


def test_an_operator_whose_wrong_elements_reach_no_result_is_a_note():
    def backend(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.log):
            node.target = finite_log
        graph.recompile()
        return graph

    torch._dynamo.register_backend(backend, "finite_log")
    x = torch.arange(8.0)
    result = opparity.locate(lambda x: torch.log(x).where(x > 0, 0), x, target="compile:finite_log")
    assert result.ok and any("log wrong, but they reach no result" in note for note in result.notes), result
    assert opparity.locate(lambda x: torch.log(x) + 1, x, target="compile:finite_log", shrink=False).status == "fail"


def finite_log(x):
    return x.clamp(min=1e-30).log()


def test_sensitivity_names_the_module_that_overflows_and_the_set_to_keep(command, tmp_path):
    class Loud(nn.Module):
        def forward(self, x):
            return (x * 1e3).square().sqrt() / 1e3

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), Loud(), nn.ReLU(inplace=True), nn.Linear(8, 8)), torch.randn(16, 8)
    found = opparity.sensitivity(model, x, dtype=torch.float16)
    assert (found.rows[0].module, found.rows[0].error) == ("1", torch.inf)
    assert found.rows[0].headroom < 1 < found.rows[1].headroom and "Headroom" in str(found)
    assert found.keep(0.01) == ["1"] and sorted(found.keep(0)) == ["0", "1", "2", "3"]
    brain, eight = (opparity.sensitivity(model, x, dtype=dtype) for dtype in (torch.bfloat16, "float8_e4m3fn"))
    assert brain.keep(0.05) == [] and eight.rows[0].error > 4 * brain.rows[0].error
    with pytest.raises(opparity.UsageError, match="narrow dtype"):
        opparity.sensitivity(model, x, dtype=torch.int8)
