"""One example leads to other sizes, values, scalars and parameters, within the subject's contract."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opparity
from opparity._checks import subject as subjects
from opparity._vary.contents import contents_of
from opparity._vary.example import Example
from opparity._vary.sizes import Sizes

pytestmark = pytest.mark.usefixtures("unconfirmed")


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def check(subject, reference, *inputs, vary, checks=("forward",), **settings):
    return opparity.check(subject, *inputs, reference=reference, vary=vary, checks=checks, **settings)


def trigger(result):
    (finding,) = result.findings
    return finding.trigger


def recording(reference):
    def subject(*inputs, **keywords):
        subject.calls.append(inputs)
        return reference(*inputs, **keywords)

    subject.calls = []
    return subject


def zipped(a, b):
    return torch.stack([x * y for x, y in zip(a, b, strict=False)])


TIES = {
    "product": (torch.mm, [(8, 8), (8, 8)], ["x0", "y1", "x1 y0"]),
    "bias": (lambda x, b: x + b, [(4, 6), (6,)], ["x0", "x1 y0"]),
    "attention": (
        F.scaled_dot_product_attention,
        [(2, 8, 8)] * 3,
        ["x0 y0 z0", "x1", "z2", "x2 y2", "y1 z1"],
    ),
    "batch of one": (lambda x, y: x * y, [(1, 6), (1, 6)], ["x0 y0", "x1 y1"]),
    "broadcast row": (lambda x, y: x * y, [(1, 4, 6), (1, 1, 6)], ["x0", "x1", "x2 y2"]),
    "zip": (zipped, [(5,), (5,)], ["x0 y0"]),
    "weights": (nn.Linear(6, 2), [(4, 6)], ["x0"]),
    "heads": (lambda x: x.view(len(x), 4, -1).sum(1), [(3, 8)], ["x0", "x1"]),
}


@pytest.mark.parametrize("name", TIES)
def test_the_reference_says_which_axes_go_together(name):
    reference, shapes, expected = TIES[name]
    subject = subjects.for_inputs(reference, [randn(*shape) for shape in shapes], {}, None, 0)
    example = Example(subject, subject.case, "cpu")
    ties = Sizes(example, contents_of(example), True).ties
    assert sorted(" ".join(f"{name}{axis}" for name, axis in group) for group in ties) == sorted(expected)


def test_without_vary_the_sizes_stay_and_a_pass_says_so():
    subject = recording(torch.relu)
    result = opparity.check(subject, randn(4, 8), reference=torch.relu, checks=["forward", "layout", "gradient"])
    assert result.ok and {x.shape for (x,) in subject.calls} == {(4, 8)}
    assert "the sizes, values and calls were not varied; vary=True (--vary) does that" in result.notes
    assert not any("not varied" in note for note in opparity.check(torch.relu, randn(4, 8), vary=True).notes)


def test_a_dropped_tile_is_found_and_named_by_its_width():
    def whole_tiles(x):
        return x[:, : max(x.size(1) // 32 * 32, 1)].sum(1)

    assert check(whole_tiles, lambda x: x.sum(1), randn(4, 64), vary=False).ok
    found = trigger(check(whole_tiles, lambda x: x.sum(1), randn(4, 64), vary="sizes"))
    assert "x.shape[1] is not a multiple of 32" in found


def test_padding_with_zeros_is_named_by_powers_of_two():
    def padded(x):
        return F.pad(x, (0, 2 ** (x.size(1) - 1).bit_length() - x.size(1))).softmax(1)[:, : x.size(1)]

    result = check(padded, lambda x: x.softmax(1), randn(4, 64), vary="sizes")
    assert trigger(result) == "only when: x.shape[1] is not a power of two"


def test_an_integer_that_spells_out_a_length_follows_it():
    result = check(lambda x, n: x.sum(1) / n, lambda x, n: x.mean(1), randn(4, 24), 24, vary=["sizes", "scalars"])
    assert result.ok and result.cases > 20


def test_a_large_example_is_varied_at_small_sizes():
    subject = recording(torch.add)
    assert check(subject, torch.add, randn(1024, 1100), randn(1100), vary=["sizes", "values"]).ok
    assert sum(x.numel() > 2**18 for x, _ in subject.calls) == 1 < len(subject.calls) // 20


@pytest.mark.parametrize(
    ("subject", "reference", "words"),
    [
        (torch.clone, torch.relu, "is negative"),
        (lambda x: x.exp() / x.exp().sum(1, keepdim=True), lambda x: x.softmax(1), "| > 8"),
        (lambda x: x.clamp(min=0), lambda x: x.clamp(0, 1.5), "is outside the given range"),
    ],
)
def test_a_fault_outside_the_examples_values_is_found(subject, reference, words):
    x = torch.rand(4, 16, generator=torch.manual_seed(0))
    assert check(subject, reference, x, vary=False).ok
    assert words in trigger(check(subject, reference, x, vary="values", fail_on="wrong"))


def test_values_outside_the_references_domain_are_no_cases():
    subject = recording(torch.log)
    assert check(subject, torch.log, torch.rand(32) + 1, vary="values").ok
    assert len(subject.calls) > 1 and all((x > 0).all() for (x,) in subject.calls)


def test_indices_stay_in_range_and_repeat():
    def last_write_wins(rows, index):
        return torch.zeros(9, rows.size(1)).index_put((index,), rows)

    def summed(rows, index):
        return torch.zeros(9, rows.size(1)).index_add(0, index, rows)

    def lookup(table, index):
        assert ((index >= 0) & (index < len(table))).all()
        return table[index]

    assert check(last_write_wins, summed, randn(4, 3), torch.tensor([3, 0, 8, 1]), vary="values").status == "fail"
    result = check(
        lookup, lambda t, i: F.embedding(i, t), randn(40, 3), torch.tensor([5, 2, 31]), vary=["sizes", "values"]
    )
    assert result.ok and not result.counts["unsupported"]


def test_indices_of_a_write_stay_distinct():
    def reference(base, index, rows):
        return base.index_copy(0, index, rows)

    def backwards(base, index, rows):
        return reference(base, index.flip(0), rows.flip(0))

    assert check(backwards, reference, randn(9, 2), torch.tensor([3, 0, 8]), randn(3, 2), vary=["sizes", "values"]).ok


def test_a_mask_is_varied_and_sorted_values_stay_sorted():
    def masked(x, mask):
        return x.masked_fill(~mask, -torch.inf).softmax(-1)

    def counting(edges, x):
        return (edges < x[:, None]).sum(1)

    everything = torch.ones(4, 8, dtype=torch.bool)
    assert check(lambda x, mask: x.softmax(-1), masked, randn(4, 8), everything, vary="values").status == "fail"
    assert check(counting, torch.searchsorted, randn(7).sort().values, randn(5), vary=["sizes", "values"]).ok


def test_scalars_flags_and_shared_defaults_are_varied():
    def reference(x, scale, negate=False):
        return x * (-scale if negate else scale)

    def fixed_scale(x, scale, negate=False):
        return reference(x, 0.5, negate)

    def no_flag(x, scale, negate=False):
        return x * scale

    assert "scale is 0.75" in trigger(check(fixed_scale, reference, randn(8), 0.5, vary="scalars"))
    assert "negate=True" in trigger(check(no_flag, reference, randn(8), 0.5, vary="scalars"))
    assert check(reference, lambda *a, **k: reference(*a, **k), randn(8), 0.5, vary="scalars").ok


def test_an_integer_that_only_tunes_the_kernel_stays_a_power_of_two():
    subject = recording(lambda x, block: x + 1)
    assert check(subject, lambda x, block: x + 1, randn(8), 64, vary="scalars").ok
    assert {block for _, block in subject.calls} == {32, 64, 128}


class Rewritten(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.norm, self.body = nn.BatchNorm1d(8).eval(), forward

    def forward(self, x):
        return self.body(self.norm, x)


@pytest.mark.parametrize(
    ("forward", "status"),
    [
        (lambda norm, x: norm(x), "pass"),
        (lambda norm, x: F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight), "fail"),
        (lambda norm, x: F.batch_norm(x, norm.running_mean, torch.ones(8), norm.weight, norm.bias), "fail"),
    ],
)
def test_parameters_and_buffers_are_varied_on_both_sides(forward, status):
    subject, reference = Rewritten(forward), nn.BatchNorm1d(8).eval()
    assert check(subject, reference, randn(4, 8), vary=False).ok
    result = check(subject, reference, randn(4, 8), vary="parameters")
    assert result.status == status and result.cases == 4
    assert status == "pass" or "the parameters are not the given ones" in trigger(result)
    assert reference.running_var.eq(1).all() and subject.norm.bias.eq(0).all()


def test_parameters_that_one_side_has_rearranged_are_left_alone():
    class Transposed(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.matrix = nn.Parameter(layer.weight.detach().T.clone())

        def forward(self, x):
            return x @ self.matrix

    layer = nn.Linear(8, 3, bias=False)
    result = check(Transposed(layer), layer, randn(4, 8), vary="parameters")
    assert result.ok and any("the parameters were not varied, because only one side has" in n for n in result.notes)


def test_an_assertion_on_a_varied_call_is_a_refusal_and_an_accident_is_a_finding():
    def asserting(x):
        assert x.size(1) % 8 == 0
        torch._check(x.size(0) < 100)
        if x.size(1) > 999:
            raise RuntimeError("too wide")
        return x.view(len(x), -1, 8).sum((1, 2))

    result = check(asserting, lambda x: x.sum(1), randn(4, 16), vary="sizes")
    refusals = [note for note in result.notes if "unsupported: the subject refuses the call at test_vary.py" in note]
    assert result.ok and len(refusals) == 3 and "assert x.size(1) % 8 == 0" in refusals[0]
    result = check(lambda x: x.view(len(x), -1, 8).sum((1, 2)), lambda x: x.sum(1), randn(4, 16), vary="sizes")
    assert "raises RuntimeError" in result.findings[0].message


def test_only_keeps_the_calls_within_a_contract():
    subject = recording(lambda x: x.view(len(x), -1, 32).sum((1, 2)))
    result = check(subject, lambda x: x.sum(1), randn(4, 64), vary="sizes", only=lambda x: x.size(1) % 32 == 0)
    assert result.ok and len({x.size(1) for (x,) in subject.calls}) > 5


class Consuming(torch.autograd.Function):
    """Keeps its gradient in its input, and scales it there."""

    @staticmethod
    def forward(ctx, x):
        result = x.sin()
        ctx.slope = x.detach().copy_(x.cos())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return ctx.slope.mul_(gradient).clone()


def test_a_contract_spares_only_what_it_names():
    def run(**contract):
        return {f.check for f in opparity.check(Consuming.apply, randn(8), reference=torch.sin, **contract).findings}

    assert "mutation" in run(backward_once=True, shrink=False)
    assert run(overwrites="x", shrink=False) == {"gradient"}
    assert run(overwrites=[0], backward_once=True, vary=True) == set()


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"vary": "size"}, "Did you mean sizes"),
        ({"overwrites": ["y"]}, r"tensor arguments \(0, 'x'\), not 'y'"),
        ({"only": True}, "only must be callable"),
    ],
)
def test_a_mistake_is_named(keywords, words):
    with pytest.raises(opparity.UsageError, match=words):
        opparity.check(lambda x: x, randn(3), **keywords)


def test_the_same_seed_gives_the_same_calls_and_another_seed_others():
    def calls(seed):
        subject = recording(torch.tanh)
        check(subject, torch.tanh, randn(3, 5), vary=["sizes", "values"], seed=seed)
        return [x.sum().item() for (x,) in subject.calls]

    assert calls(1) == calls(1) != calls(2)
