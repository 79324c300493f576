"""The `jvp`, `vmap`, `autocast` and `registration` checks."""

import pytest
import torch

import opparity

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


class Sine(torch.autograd.Function):
    """Right, until a subclass changes one of its rules."""

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * ctx.saved_tensors[0].cos()

    @staticmethod
    def vmap(info, dims, x):
        return Sine.apply(x), dims[0]


class WrongTangent(Sine):
    @staticmethod
    def jvp(ctx, tangent):
        return tangent * ctx.saved_tensors[0].sin()


class WrongBatchAxis(Sine):
    @staticmethod
    def vmap(info, dims, x):
        return Sine.apply(x), 0


@pytest.mark.slow
@pytest.mark.parametrize(("function", "check"), [(WrongTangent, "jvp"), (WrongBatchAxis, "vmap")])
@pytest.mark.parametrize("reference", [torch.sin, None])
def test_a_wrong_rule_is_found_with_or_without_a_reference(function, check, reference):
    assert opparity.check(function.apply, X, reference=reference).ok
    findings = opparity.check(function.apply, X, reference=reference, checks=[check]).findings
    assert findings and all(finding.check == check and finding.repro_confirmed for finding in findings)


def test_right_rules_pass():
    result = opparity.check(Sine.apply, X, reference=torch.sin, checks=["vmap", "autocast"])
    assert result.ok, result


@pytest.mark.parametrize("function", [WrongTangent, WrongBatchAxis])
def test_generated_inputs_get_the_transforms_by_default(function, unconfirmed):
    result = opparity.check_op("sin", function.apply, dtypes=["float32"], cases=200, shrink=False)
    assert result.findings and {finding.check for finding in result.findings} <= {"jvp", "vmap"}


def test_a_deliberate_detach_is_no_wrong_tangent():
    assert opparity.check(lambda x: x + (x.round() - x).detach(), X, checks=["jvp"]).ok


@pytest.mark.slow
def test_a_tangent_that_leaves_the_operators_domain_is_not_held_to_its_slope(unconfirmed):
    settings = {"checks": ["jvp"], "dtypes": ["float32"], "cases": 24, "shrink": False}
    assert not opparity.check_op("linalg.eigh", **settings).findings
    assert opparity.check_op("linalg.eigh", lambda x, **how: torch.linalg.eigh(x * 1.01, **how), **settings).findings


def test_a_refused_transform_is_unsupported_and_no_pass():
    result = opparity.check(lambda x: x * x.sum().item(), X, checks=["vmap"])
    assert result.status == "unsupported" and "it does not run under vmap" in str(result)


@pytest.mark.slow
def test_a_call_that_is_wrong_anyway_is_not_put_down_to_a_transform(unconfirmed):
    result = opparity.check(torch.cos, X, reference=torch.sin, vary=True, shrink=False)
    assert {finding.check for finding in result.findings} <= {"forward", "layout"}


class Product(torch.autograd.Function):
    """Its backward pass forgets that autocast has narrowed the result."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a @ b

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return gradient @ b.T, a.T @ gradient


@pytest.mark.slow
def test_a_backward_pass_outside_autocast_must_work():
    (finding,) = opparity.check(Product.apply, X, X.T.clone(), reference=torch.mm, checks=["autocast"]).findings
    assert finding.check == "autocast" and "the backward pass raises" in finding.message and finding.repro_confirmed


def test_a_kernel_may_ignore_autocast_and_may_not_be_wrong_under_it(unconfirmed):
    def in_float32(a, b):
        return (a[:, :, None] * b).sum(1)

    def halved(a, b):
        return in_float32(a, b) * (0.9 if torch.is_autocast_enabled("cpu") else 1)

    a, b = torch.randn(2, 16, 16, generator=torch.manual_seed(0)).unbind()
    assert opparity.check(in_float32, a.clone(), b.clone(), reference=torch.mm, checks=["autocast"]).ok
    assert opparity.check(halved, a.clone(), b.clone(), reference=torch.mm, checks=["autocast"]).status == "fail"


def operator(name, kernel, fake):
    made = torch.library.custom_op(f"opparity_tests::{name}", kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    made.register_fake(fake)
    return made


def doubled(x):
    return (x * 2).contiguous()


def writing(x):
    return doubled(x) + x.mul_(1.5) * 0


FAKES = {
    "right": (doubled, lambda x: x.new_empty(x.shape), None),
    "dtype": (doubled, lambda x: x.new_empty(x.shape, dtype=torch.float64), "fake kernel"),
    "shape": (doubled, lambda x: x.new_empty(x.size(0), 4), "fake kernel"),
    "strides": (doubled, torch.empty_like, "fake kernel"),
    "undeclared_write": (writing, lambda x: x.new_empty(x.shape), "schema"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAKES)
def test_a_registration_is_held_to_the_kernel_on_every_case(name, unconfirmed):
    kernel, fake, fault = FAKES[name]
    made, checks = operator(name, kernel, fake), ["forward", "layout", "registration"]
    result = opparity.check(
        lambda x: made(x.clone()) + 1, X, reference=lambda x: x * 2 + 1, vary="sizes", checks=checks
    )
    assert {finding.check for finding in result.findings} == ({"registration"} if fault else set()), result
    assert result.ok if fault is None else f"the {fault} of opparity_tests.{name}" in result.findings[0].message


@pytest.mark.slow
def test_the_repro_of_a_registration_runs_opcheck(command, tmp_path):
    (tmp_path / "op.py").write_text(
        "import torch\n@torch.library.custom_op('mine::twice', mutates_args=())\n"
        "def fn(x: torch.Tensor) -> torch.Tensor:\n    return x.repeat(2)\n"
        "fn.register_fake(torch.empty_like)\nmake_inputs = lambda: (torch.randn(3),)\n"
    )
    done = command("check", "op.py", "--check", "registration", "--jobs", "1")
    assert (
        done.returncode == 1 and "the fake kernel of mine.twice" in done.stdout and "not confirmed" not in done.stdout
    )


@pytest.mark.slow
def test_a_graph_that_raises_inside_a_transform_leaves_no_level_open():
    def backend(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.sin):
            node.target = torch.bitwise_not
        graph.recompile()
        return graph

    torch._dynamo.register_backend(backend, "raises_inside")
    result = opparity.check_op("sin", target="compile:raises_inside", checks=["jvp"], cases=4, dtypes=["float32"])
    assert result.status == "unsupported"
    assert torch.func.jvp(torch.sin, (X,), (X,))[1].equal(X * X.cos())


@pytest.mark.slow
def test_a_tangent_that_cancels_to_noise_is_not_blamed_but_a_wrong_one_beside_it_is():
    x, norm = torch.tensor([[1, 0.26], [1, -1.3], [0.78, 1]]).bfloat16(), torch.nn.LayerNorm(2).bfloat16()
    assert not opparity.check(norm, x, checks=["jvp"]).findings

    def both(x):
        return norm(x), x * 3

    def lost(x):
        return norm(x), x.detach() * 3

    assert opparity.check(lost, x, reference=both, checks=["jvp"], shrink=False).status == "fail"


def test_a_tangent_of_zero_without_memory_can_be_recorded():
    assert opparity.check_op("ldexp", checks=["jvp"], cases=24).ok


@pytest.mark.slow
def test_a_wrong_batching_rule_that_the_reference_shares_is_not_the_subjects():
    def fill(x, value):
        return torch.index_fill(x, -1, torch.tensor([0]), value)

    def also_doubles(x, value):
        return fill(x, value) * (2 if torch._C._functorch.is_batchedtensor(value) else 1)

    inputs, options = (torch.ones(2), torch.tensor(0.5)), {"reference": fill, "checks": ["vmap"], "shrink": False}
    assert not opparity.check(lambda x, value: fill(x, value), *inputs, **options).findings
    assert opparity.check(also_doubles, *inputs, **options).status == "fail"
