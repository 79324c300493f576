# put on inductor (cpu, torch 2.13.0+cpu)
# raises GuardOnDataDependentSymNode: Could not extract specialized integer from data-dependent expression u0
# (unhinted: u0).  (Size-like symbols: none), but the reference does not
# only when: y is 0-d
import torch


def fn(x, y, z):
    return torch.put(x, y, z, False)


x = torch.tensor([1.0])
y = torch.tensor(0)
z = torch.tensor([1.0]).requires_grad_()
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x, y, z)
cotangent = torch.tensor([0.875])
torch.autograd.backward([result], [cotangent])
