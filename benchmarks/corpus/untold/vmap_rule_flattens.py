"""A searchsorted batching rule flattens each sample's queries and never restores their shape."""

import torch

import opparity

WANT = "fail"
URL = "https://github.com/pytorch/pytorch/issues/99603"
ORIGIN = "re-created"


@torch.library.custom_op("reported::find_bins", mutates_args=())
def find_bins(edges: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    return torch.searchsorted(edges.contiguous(), queries.contiguous())


@find_bins.register_fake
def _(edges, queries):
    return queries.new_empty(queries.shape, dtype=torch.int64)


@find_bins.register_vmap
def _(info, in_dims, edges, queries):
    edges, queries = (
        t.expand(info.batch_size, *t.shape) if d is None else t.movedim(d, 0)
        for t, d in zip((edges, queries), in_dims, strict=False)
    )
    return find_bins(edges, queries.flatten(1)), 0


def batch():
    return torch.randn(3, 7).sort().values, torch.randn(3, 2, 4)


def looped(edges, queries):
    return torch.stack([torch.searchsorted(e, q) for e, q in zip(edges, queries, strict=False)])


def demonstrate():
    got, want = torch.vmap(find_bins)(*batch()).shape, looped(*batch()).shape
    assert got == (3, 8) and want == (3, 2, 4)
    return f"got {tuple(got)}, want {tuple(want)}"


def run():
    edges, queries = batch()
    return opparity.check(find_bins, edges[0].clone(), queries[0].clone(), reference=torch.searchsorted, vary=True)
