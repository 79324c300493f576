# _native_batch_norm_legit on eager (cpu, torch 2.13.0+cpu)
# result[0][0, 0]: got -0.701801, expected 1, allowed error 4.3e-06 (6 of 6 elements)
# only when: x is transposed, with out=
import torch


def fn(x, y, z, x4):
    return torch._native_batch_norm_legit(x, None, None, True, 0.5, 1e-05, out=(y, z, x4))


x = torch.full((6,), 0, dtype=torch.float32).as_strided((2, 3), (1, 2)).detach()
x.copy_(torch.tensor([[-0.06738138, 4.8279924, -7.4074063], [-6.623451, -3.4663892, 2.4134164]]))
y = torch.tensor([[8.680011, 1.239637, -3.1191447], [7.0087347, -1.3764186, -3.5536807]])
z = torch.tensor([8.680011, 1.239637, -3.1191447])
x4 = torch.tensor([8.680011, 1.239637, -3.1191447])
run = fn
result = run(x, y, z, x4)
got = result[0][0, 0].item()
expected = 0.999999534689826  # in float64
assert abs(got - expected) <= 4.33e-06, f"got {got}, expected {expected}"
