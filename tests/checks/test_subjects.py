"""How a subject is run and observed: returned objects, buffers, paired weights and PyTorch's flags."""

import collections
import functools
import logging
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import distributions as d
from torch import nn

import opparity
from opparity import _torch_private as private
from opparity._cases import tree
from opparity._checks import flags
from opparity._core.settings import Settings
from opparity._pipeline import user_files

pytestmark = pytest.mark.usefixtures("unconfirmed")
FORWARD, BOTH = {"checks": ["forward"]}, {"checks": ["forward", "gradient"]}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def double(x):
    return x * 2


def steeper(x):
    """Twice x, with the gradient of three times x."""
    return x * 2 + (x - x.detach())


def noted(result, words):
    return any(words in note for note in result.notes)


def repro_fails(finding):
    with flags.in_force({}), pytest.raises(AssertionError):
        exec(finding.repro.read_text(), {"__file__": str(finding.repro), "__name__": "repro"})
    return True


class Slotted:
    __slots__ = ("__hidden", "unset")

    def __init__(self, y):
        self.__hidden = y


class Layer:
    def __init__(self, keys):
        self._keys, self.dtype = keys, keys.dtype

    @property
    def keys(self):
        return self._keys


class Cache:
    def __init__(self, keys):
        self.layers, self.seen = [Layer(keys)], len(keys)


class Annotated(dict):
    def __init__(self, y):
        self.extra = y


@dataclass
class Fields:
    y: torch.Tensor


def cyclic(y):
    node = SimpleNamespace(y=y, others=[])
    node.others += [node, node.others]
    return node


HOLDERS = {
    "namespace": lambda y: SimpleNamespace(y=y),
    "slots": lambda y: Slotted(y),
    "cache in a mapping": lambda y: {"past": [Cache(y)]},
    "attribute of a mapping": lambda y: Annotated(y),
    "deque": lambda y: collections.deque([y]),
    "set": lambda y: {y},
    "cycle": lambda y: cyclic(y),
    "normal": lambda y: d.Independent(d.Normal(y, 1.0), 1),
    "beta": lambda y: d.Beta(y.exp(), 2.0),
    "transformed": lambda y: d.TransformedDistribution(d.Normal(0.0, 1.0), [d.AffineTransform(y, 2.0).inv]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HOLDERS)
def test_tensors_inside_objects_are_compared(name):
    hold = HOLDERS[name]

    def check(function):
        return opparity.check(lambda x: hold(function(x)), randn(4), reference=lambda x: hold(x * 2), **BOTH)

    assert check(lambda x: x + x).status == "pass"
    for wrong, blamed in ((lambda x: x * 3, "forward"), (steeper, "gradient")):
        finding = check(wrong).findings[0]
        assert finding.check == blamed
        assert repro_fails(finding)


def with_cached_probs(x):
    distribution = d.Categorical(logits=x)
    assert distribution.probs is not None
    return distribution


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subject", "reference", "status"),
    [
        (lambda x: d.Categorical(logits=x), with_cached_probs, "pass"),
        (with_cached_probs, lambda x: d.Categorical(logits=x), "pass"),
        (lambda x: d.Categorical(x.softmax(0)), lambda x: d.Categorical(logits=x), "pass"),
        (lambda x: d.Categorical(x.exp().softmax(0)), lambda x: d.Categorical(logits=x), "fail"),
        (lambda x: d.Laplace(x, 1.0), lambda x: d.Normal(x, 1.0), "fail"),
        (lambda x: Fields(x * 2), lambda x: SimpleNamespace(y=x * 2), "pass"),
        (lambda x: Layer(x * 2), lambda x: SimpleNamespace(keys=x * 2, _scratch=x * 5), "pass"),
        (lambda x: SimpleNamespace(keys=x * 2, _scratch=x * 5), lambda x: Layer(x * 2), "pass"),
        (lambda x: SimpleNamespace(y=x * 2), lambda x: SimpleNamespace(y=x * 2, z=x), "fail"),
        (lambda x: SimpleNamespace(y=None), lambda x: SimpleNamespace(y=x * 2), "fail"),
        (lambda x: SimpleNamespace(y=x, n=3), lambda x: SimpleNamespace(y=x, n=4), "fail"),
        (lambda x: x * 2, lambda x: SimpleNamespace(y=x * 2), "fail"),
        (lambda x: SimpleNamespace(y=x * 2), double, "fail"),
        (lambda x: (x, {1, 2}), lambda x: (x, {1, 3}), "fail"),
        (lambda x: SimpleNamespace(y=[x, x]), lambda x: SimpleNamespace(y=[x]), "fail"),
        (lambda x: SimpleNamespace(y=x, more=[x]), lambda x: SimpleNamespace(y=x), "pass"),
        (lambda x: SimpleNamespace(_y=x * 3), lambda x: SimpleNamespace(_z=x * 2), "inconclusive"),
        (lambda x: iter([x * 3]), lambda x: iter([x * 2]), "inconclusive"),
        (lambda x: (x, x), lambda x: (x,), "fail"),
    ],
)
def test_objects_of_different_make(subject, reference, status):
    result = opparity.check(subject, randn(4), reference=reference, **BOTH)
    assert result.status == status, result
    assert all(map(repro_fails, result.findings))


def test_what_cannot_be_opened_is_named():
    def subject(x):
        return SimpleNamespace(y=x * 2, later=lambda: x, table=list(range(10**5))), iter([x])

    result = opparity.check(subject, randn(4), reference=functools.partial(subject), **FORWARD)
    assert result.status == "pass"
    assert noted(result, "result[0].later, result[0].table are not compared")
    assert noted(result, "result[1] is a list_iterator")


def test_a_vast_graph_of_objects_is_cut_short():
    nodes = [SimpleNamespace() for _ in range(50)]
    for node in nodes:
        node.others = nodes
    y, module = randn(2), nn.Linear(2, 2, bias=False)
    result = SimpleNamespace(graph=nodes, library=torch, log=logging.getLogger(), module=module, y=y)
    assert list(map(id, tree.tensors_in(result))) == [id(y), id(module.weight)]


SHARED = torch.zeros(8)


def in_a_global(x, factor):
    return SHARED[:4].copy_(x * factor)


def in_a_default(x, factor, *, out=torch.zeros(4)):  # noqa: B008
    return out.copy_(x * factor)


class Stepper:
    def __init__(self):
        self.cache = SimpleNamespace(rows=torch.zeros(4))

    def __call__(self, x, factor):
        return self.cache.rows.add_(x * factor)


def made_on_first_use(x, factor, cache={}):  # noqa: B006
    return cache.setdefault(x.dtype, torch.zeros(4, dtype=x.dtype)).copy_(x * factor)


@pytest.mark.slow
@pytest.mark.parametrize("write", [in_a_global, in_a_default, Stepper(), made_on_first_use])
@pytest.mark.parametrize(("factor", "status"), [(2, "pass"), (3, "fail"), (0, "fail")])
def test_a_buffer_that_both_sides_return(write, factor, status):
    result = opparity.check(lambda x: write(x, factor), randn(4), reference=lambda x: write(x, 2), **FORWARD)
    assert result.status == status, result
    assert not SHARED.any()


def test_a_cache_is_not_left_tied_to_a_graph():
    result = opparity.check(lambda x: in_a_global(x, 2).clone(), randn(4), reference=double)
    assert result.status == "pass", result
    assert not SHARED.requires_grad


def test_a_returned_buffer_is_overwritten_unless_the_references_is_too():
    def check(reference):
        return opparity.check(lambda x: in_a_global(x, 2), randn(4), reference=reference, checks=["repeat"])

    assert [finding.message for finding in check(double).findings] == ["result is overwritten by a later call"]
    assert check(lambda x: in_a_default(x, 2)).status == "pass"


class Chain(nn.Module):
    """Scales and shifts in turn. The shifts start equal, and `wrong` spoils the gradient of the last."""

    def __init__(self, names, wrong=lambda tensor: tensor):
        super().__init__()
        self.names, self.wrong = names, wrong
        values = dict(zip(names, (randn(4, seed=1), randn(4, seed=2), torch.zeros(4), torch.zeros(4)), strict=True))
        self.weights = nn.ParameterDict({name: values[name] for name in sorted(names)})

    def forward(self, x):
        a, b, c, e = (self.weights[name] for name in self.names)
        return (x * a + c).tanh() * b + self.wrong(e)


@pytest.mark.slow
@pytest.mark.parametrize("names", ["abcd", "bacd", "badc", "wxzy"])
def test_weights_pair_by_name_or_by_value(names):
    def check(subject):
        return opparity.check(subject, randn(3, 4), reference=Chain("abcd"))

    result = check(nn.Sequential(Chain(names)) if names == "wxzy" else Chain(names))
    assert result.status == "pass", result
    assert not noted(result, "pairs with")
    (finding,) = check(Chain(names, torch.detach)).findings
    assert finding.message.startswith(f"the gradient of self.weights.{names[3]} is missing")
    assert check(Chain(names, lambda e: steeper(e) - e)).status == "fail"


def test_a_renamed_buffer_is_compared():
    def check(momentum):
        subject = nn.Sequential(nn.BatchNorm1d(3, momentum=momentum))
        return opparity.check(subject, randn(8, 3), reference=nn.BatchNorm1d(3), checks=["mutation", "gradient"])

    assert check(0.1).status == "pass"
    assert "self.0.running_mean after the call" in check(0.2).findings[0].message


def test_a_weight_without_a_partner_is_named():
    subject, reference = Chain("abcd"), Chain("abcd")
    subject.spare, reference.other = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(3))
    result = opparity.check(subject, randn(3, 4), reference=reference, **BOTH)
    assert result.status == "pass"
    assert noted(result, "pairs with the subject's spare") and noted(result, "pairs with the reference's other")


def test_one_missing_gradient_does_not_make_a_kernel_forward_only():
    result = opparity.check(lambda x, y: x.detach() * y, randn(4), randn(4, seed=1), reference=torch.mul)
    assert result.findings[0].message.startswith("the gradient of x is missing")
    result = opparity.check(lambda x: torch.from_numpy(x.numpy() * 2), randn(4), reference=double)
    assert (result.status, noted(result, "forward-only")) == ("pass", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "statement",
    [
        "torch.set_grad_enabled(False)",
        "torch.set_default_dtype(torch.bfloat16)",
        "torch.set_default_device('meta')",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.mkldnn.enabled = False",
        "torch.set_autocast_enabled('cpu', True)",
        "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False",
        "torch.set_flush_denormal(True)",
        "torch.use_deterministic_algorithms(True)",
    ],
)
def test_what_a_subject_leaves_set_changes_nothing(statement):
    def check(function):
        def subject(x):
            y = function(x)
            exec(statement)
            return y

        return opparity.check(subject, randn(8), reference=double, **BOTH).status

    before = flags.current()
    assert [check(function) for function in (double, steeper, lambda x: x * 2.02)] == ["pass", "fail", "fail"]
    assert flags.current() == before


@pytest.mark.parametrize("seed", [0, 5, 2**40, -3])
def test_any_use_of_the_generator_counts_as_a_draw(seed):
    def drew(use):
        use(generator := torch.Generator().manual_seed(seed))
        return private.has_drawn(generator.get_state(), seed)

    assert not drew(lambda generator: torch.rand(0, generator=generator))
    assert drew(lambda generator: generator.manual_seed(seed + 1))
    # The generator makes 624 numbers at a time.
    for count in (1, 312, 623, 624, 625, 1248):
        assert drew(lambda generator, count=count: torch.rand(count, generator=generator))


def test_inference_mode_is_left_again():
    with flags.in_force({}):
        (mode := torch.inference_mode()).__enter__()
    assert (torch.is_inference_mode_enabled(), torch.is_grad_enabled(), mode.mode) == (False, True, True)


def test_the_callers_default_dtype_holds_for_the_subject_alone():
    def scaled(factor):
        return lambda x: (x * factor, torch.ones(1))

    x = randn(8)
    with flags.in_force({}):
        torch.set_default_dtype(torch.bfloat16)
        results = [
            opparity.check(scaled(factor), x, reference=lambda x: (x * 2, torch.ones(1).bfloat16()), **FORWARD)
            for factor in (2, 2.02)
        ]
        assert torch.get_default_dtype() == torch.bfloat16
    assert [result.status for result in results] == ["pass", "fail"]
    assert "torch.set_default_dtype(torch.bfloat16)" in results[1].findings[0].repro.read_text()


def load(tmp_path, text):
    (file := tmp_path / "model.py").write_text(f"import torch\nmake_inputs = lambda: (torch.ones(4),)\n{text}")
    return user_files.subject_in(file, "fn", None, file.name, Settings(), False)


def test_a_files_flags_belong_to_it(tmp_path):
    before = flags.current()
    setting = "torch.set_default_dtype(torch.float16); torch.set_float32_matmul_precision('high')"
    subject = load(tmp_path, f"{setting}; torch.set_grad_enabled(False)\nfn = torch.sin")
    assert (flags.current(), subject.case.dtype) == (before, torch.float16)
    with subject.ambient():
        state = torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.is_grad_enabled()
    assert state == (torch.float16, "high", True)


@pytest.mark.parametrize("name", ["ref", "reference_fn", "expected", "baseline", "torch_ref", "referance"])
def test_a_misnamed_reference_is_named(tmp_path, name):
    (note,) = load(tmp_path, f"fn = torch.sin\n{name} = refresh = torch.cos").notes
    assert f"defines `{name}`" in note and "rename it to `reference`" in note


def test_a_comparison_with_itself_is_said():
    assert noted(opparity.check(torch.sin, randn(4), **FORWARD), "only compared with itself")
    assert not noted(opparity.check(double, randn(4), reference=lambda x: x.detach() * 2, **BOTH), "itself")
    assert not noted(opparity.check_op("sin", cases=4, **FORWARD), "itself")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_inputs(dtype):
    def check(factor):
        x = randn(4, 4).to(dtype)
        return opparity.check(lambda x: x.float() * factor, x, reference=lambda x: x.float() + x.float()).status

    assert (check(2), check(3)) == ("pass", "fail")
