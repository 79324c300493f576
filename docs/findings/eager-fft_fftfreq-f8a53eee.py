# fft.fftfreq on eager (cpu, torch 2.13.0+cpu)
# result[3]: got 0.75, expected -0.25, allowed error 7.9e-07
# only when: with out=, out has a step
import torch


def fn(out):
    return torch.fft.fftfreq(4, out=out)


out = torch.full((23,), float("nan"), dtype=torch.float32).as_strided((4,), (2,)).detach()
out.copy_(torch.tensor([5.7871833, 10.3068285, -10.186061, -3.705431]))
run = fn
result = run(out)
got = result[3].item()
expected = -0.25  # in float64
assert abs(got - expected) <= 8e-07, f"got {got}, expected {expected}"
