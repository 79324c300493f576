# nn.InstanceNorm1d on eager (cpu, torch 2.13.0+cpu)
# result[0, 0, 1]: got -1.01758, expected -0.99799, allowed error 0.0047 (2 of 2 elements)
# only when: float16, with particular values
import torch


subject = torch.nn.InstanceNorm1d(1).train(True)


def fn(x):
    return subject(x)


x = torch.tensor([[[2.9, 2.8]]], dtype=torch.float16)
run = fn
result = run(x)
got = result[0, 0, 1].item()
expected = -0.9979903572375555  # in float64
assert abs(got - expected) <= 0.00479, f"got {got}, expected {expected}"
