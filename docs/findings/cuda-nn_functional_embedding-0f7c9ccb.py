# nn.functional.embedding on eager (cuda, torch 2.11.0+cu130)
# result[0, 0]: got -4, expected -3, allowed error 5.4e-06; it comes from aten::embedding_renorm
# only when: y is negative, max_norm=3, norm_type=3.5
import torch


def fn(x, y):
    return torch.nn.functional.embedding(x, y, max_norm=3, norm_type=3.5)


x = torch.tensor([0]).to('cuda')
y = torch.tensor([[-4.0]]).to('cuda')
run = fn
result = run(x, y)
got = result[0, 0].item()
expected = -2.999999925000002  # in float64; eager gives -3
assert abs(got - expected) <= 5.45e-06, f"got {got}, expected {expected}"
