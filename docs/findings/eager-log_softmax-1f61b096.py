# log_softmax on eager (cpu, torch 2.13.0+cpu)
# result[0, 0]: got 0, expected -0.000335406, allowed error 5.4e-06
# only when: float16 or bfloat16, x is negative
import torch


def fn(x):
    return torch.log_softmax(x, -1)


x = torch.tensor([[5.0, -3.0]], dtype=torch.float16)
run = fn
result = run(x)
got = result[0, 0].item()
expected = -0.0003354063728956624  # in float64
assert abs(got - expected) <= 5.5e-06, f"got {got}, expected {expected}"
