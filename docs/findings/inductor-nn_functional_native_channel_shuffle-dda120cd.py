# nn.functional.native_channel_shuffle on inductor (cpu, torch 2.13.0+cpu)
# result shares memory with x, unlike in the reference
# always: no simpler call that was tried passes
import torch


def fn(x):
    return torch.nn.functional.native_channel_shuffle(x, 1)


x = torch.tensor([[[[1.0]]]])
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x)
assert result.untyped_storage() is not x.untyped_storage(), 'result shares memory with x, unlike in the reference'
