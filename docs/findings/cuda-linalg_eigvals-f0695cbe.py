# linalg.eigvals on eager (cuda, torch 2.11.0+cu130)
# x is changed by the call, but the reference leaves it alone
# only when: x is transposed, x has 4 or more elements
import torch
from typing import Any


def _power_sums(eigvals: 'Function', x: torch.Tensor) -> Any:
    """Eigenvalues come in any order. The sums of their powers are the traces of the matrix's powers."""
    values = eigvals(x)
    return values.sum(-1), (values * values).sum(-1), (values * values * values).sum(-1)


def fn(x):
    return (_power_sums)(torch.linalg.eigvals, x)


x = torch.full((4,), 0, dtype=torch.float32).to('cuda').as_strided((2, 2), (1, 2)).detach()
x.copy_(torch.ones((2, 2)))
run = fn
before = x.detach().clone()
result = run(x)
torch.testing.assert_close(x, before, rtol=0, atol=0, equal_nan=True, msg="x was changed")
