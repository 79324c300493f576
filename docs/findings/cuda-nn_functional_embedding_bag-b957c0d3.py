# nn.functional.embedding_bag on eager (cuda, torch 2.11.0+cu130)
# result[0, 1]: got 1, expected 0.707107, allowed error 1.4e-06 (2 of 2 elements); it comes from
# aten::embedding_renorm
# only when: y is transposed, max_norm=1.0
import torch


def fn(x, y, offsets):
    return torch.nn.functional.embedding_bag(x, y, offsets=offsets, max_norm=1.0)


x = torch.tensor([0]).to('cuda')
y = torch.full((2,), 0, dtype=torch.float32).to('cuda').as_strided((1, 2), (1, 1)).detach()
y.copy_(torch.ones((1, 2)))
offsets = torch.tensor([0]).to('cuda')
run = fn
result = run(x, y, offsets)
got = result[0, 1].item()
expected = 0.707106731186551  # in float64; eager gives 0.707107
assert abs(got - expected) <= 1.41e-06, f"got {got}, expected {expected}"
