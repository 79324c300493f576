# nn.GroupNorm on eager (cpu, torch 2.13.0+cpu)
# the process died of SIGSEGV
# only when: x is channels-last, x takes no gradient, 4 or more elements
import torch


subject = torch.nn.GroupNorm(1, 1).train(True)
module = subject
state = dict(module.named_parameters()) | dict(module.named_buffers())
state['weight'].data = torch.tensor([0.4909668])
state['bias'].data = torch.tensor([0.46435547])
for name, tensor in state.items():
    tensor.requires_grad_(name in ['weight'])


def fn(x):
    return subject(x)


x = torch.full((4,), 0, dtype=torch.float32).as_strided((1, 1, 2, 2), (4, 1, 2, 1)).detach()
x.copy_(torch.ones((1, 1, 2, 2)))
run = fn
result = run(x)
outputs = result if isinstance(result, (tuple, list)) else [result]
outputs = [output for output in outputs if getattr(output, 'requires_grad', False)]
torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])
