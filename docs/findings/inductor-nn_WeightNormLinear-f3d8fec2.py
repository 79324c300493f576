# nn.WeightNormLinear on inductor (cpu, torch 2.13.0+cpu)
# the backward pass raises RuntimeError: expected scalar type Float but found Half, but the reference does not
# only when: float16
import torch
import torch.nn.utils
import torch.nn.utils.parametrizations


def _weight_normalised_linear(in_features: int, out_features: int, bias: bool = True) -> torch.nn.Module:
    return torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(in_features, out_features, bias))


subject = _weight_normalised_linear
subject = subject(1, 1).train(True)
module = subject
module_state = dict(module.named_parameters()) | dict(module.named_buffers())
module_state['bias'].data = torch.tensor([0.5947], dtype=torch.float16)
module_state['parametrizations.weight.original0'].data = torch.tensor([[-0.535]], dtype=torch.float16)
module_state['parametrizations.weight.original1'].data = torch.tensor([[-0.5664]], dtype=torch.float16)
for name, tensor in module_state.items():
    tensor.requires_grad_(name in ['parametrizations.weight.original0'])


def fn(x):
    return subject(x)


x = torch.tensor([[1.0]], dtype=torch.float16)
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x)
cotangent = torch.tensor([[0.125]], dtype=torch.float16)
torch.autograd.backward([result], [cotangent])
