# nn.functional.binary_cross_entropy_with_logits on eager (cpu, torch 2.13.0+cpu)
# result: got 0.3125, expected 0.320068, allowed error 0.002
# only when: float16 or bfloat16, x < -5.5, |y| < 0.01
import torch


def fn(x, y):
    return torch.nn.functional.binary_cross_entropy_with_logits(x, y)


x = torch.tensor([-32.0], dtype=torch.float16)
y = torch.tensor([0.01], dtype=torch.float16)
run = fn
result = run(x, y)
got = torch.as_tensor(result).item()
expected = 0.3200683593750142  # in float64
assert abs(got - expected) <= 0.00201, f"got {got}, expected {expected}"
