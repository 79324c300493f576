# fft.ihfftn on eager (cpu, torch 2.13.0+cpu)
# result[0]: got -8.86642+8.47724j, expected 1-0j from the plain call, allowed error 1.1e-06
# only when: with out=
import torch


def fn(x, out):
    return torch.fft.ihfftn(x, out=out)


x = torch.tensor([1.0])
out = torch.tensor([complex(-8.866422, 8.477242)])
run = fn
result = run(x, out)
got = result[0].item()
expected = (1-0j)  # from the plain call
assert abs(got - expected) <= 1.09e-06, f"got {got}, expected {expected}"
