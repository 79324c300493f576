# programs.integer on inductor (cpu, torch 2.13.0+cpu)
# raises CppCompileError: C++ compile error, but the reference does not
# only when: abs and amin are in one graph, int16
import torch


def fn(x):
    t1 = torch.abs(x)
    t2 = torch.amin(t1)
    return t2


x = torch.ones((2,), dtype=torch.int16)
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x)
