# aten._masked_softmax.default on eager (cpu, torch 2.13.0+cpu)
# result[1, 0]: got 0.689974, expected 0.5, allowed error 8.3e-07 (2 of 4 elements); it comes from
# aten::_masked_softmax
# only when: x is transposed, x.shape[0] and x.shape[1] and mask.shape[0] and mask.shape[1] are 2 or more
import torch


def _with_one_kept(softmax: 'Function', x: torch.Tensor, mask: torch.Tensor, dim: int, kind: int) -> torch.Tensor:
    """A row that is masked throughout has no softmax."""
    return softmax(x, mask & ~mask.all(dim, keepdim=True), dim, kind)


def fn(x, mask):
    return (_with_one_kept)(torch.ops.aten._masked_softmax.default, x, mask, 0, 2)


x = torch.full((4,), 0, dtype=torch.float32).as_strided((2, 2), (1, 2)).detach()
x.copy_(torch.tensor([[1.0, 1.0], [1.0, 0.2]]))
mask = torch.ones((2, 2), dtype=torch.bool)
run = fn
result = run(x, mask)
got = result[1, 0].item()
expected = 0.5  # in float64
assert abs(got - expected) <= 8.42e-07, f"got {got}, expected {expected}"
