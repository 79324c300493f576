# nn.functional.multilabel_margin_loss on eager (cpu, torch 2.13.0+cpu)
# result: got nan when new memory is filled with that: it depends on uninitialised memory
# intermittent: the same case did not fail again by itself
import torch


def fn(x, target):
    return torch.nn.functional.multilabel_margin_loss(x, target)


x = torch.full((0,), 0, dtype=torch.float32).as_strided((0, 3), (1, 1)).detach()
x.copy_(torch.empty((0, 3)))
target = torch.full((0,), 0, dtype=torch.int64).as_strided((0, 3), (1, 1)).detach()
target.copy_(torch.empty((0, 3), dtype=torch.int64))
run = fn
torch.set_deterministic_debug_mode("warn")  # fills new tensors with NaN, or the largest integer
result = run(x, target)
got = torch.as_tensor(result).item()
assert got == got, "it depends on uninitialised memory"
