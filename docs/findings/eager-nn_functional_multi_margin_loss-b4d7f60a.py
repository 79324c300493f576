# nn.functional.multi_margin_loss on eager (cpu, torch 2.13.0+cpu)
# result: got nan when new memory is filled with that: it depends on uninitialised memory
# only when: x is empty, y is empty
import torch


def fn(x, y):
    return torch.nn.functional.multi_margin_loss(x, y)


x = torch.empty((0, 1))
y = torch.empty((0,), dtype=torch.int64)
run = fn
torch.set_deterministic_debug_mode("warn")  # fills new tensors with NaN, or the largest integer
result = run(x, y)
got = torch.as_tensor(result).item()
assert got == got, "it depends on uninitialised memory"
