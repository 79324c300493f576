# nn.WeightNormLinear on eager (cpu, torch 2.13.0+cpu)
# the second derivative in self.parametrizations.weight.original1 at [0, 0]: got 1.63505, expected 1.02285e-12
# by finite differences, allowed error 0.0016
# only when: create_graph=True
import torch
import torch.nn.utils
import torch.nn.utils.parametrizations


def _weight_normalised_linear(in_features: int, out_features: int, bias: bool = True) -> torch.nn.Module:
    return torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(in_features, out_features, bias))


subject = _weight_normalised_linear
subject = subject(1, 1).train(True)
module = subject
state = dict(module.named_parameters()) | dict(module.named_buffers())
state['bias'].data = torch.tensor([-0.29900298])
state['parametrizations.weight.original0'].data = torch.tensor([[-0.015111563]])
state['parametrizations.weight.original1'].data = torch.tensor([[0.23270112]])
for name, tensor in state.items():
    tensor.requires_grad_(name in ['bias', 'parametrizations.weight.original0', 'parametrizations.weight.original1'])


def fn(x):
    return subject(x)


x = torch.tensor([[1.0]])
run = fn
result = run(x)
cotangent = torch.tensor([[0.625]])
cotangent1 = torch.tensor([[0.625]])
cotangent2 = torch.tensor([[-0.125]])
outputs, weights = [result], [cotangent]
first = torch.autograd.grad(outputs, [state['parametrizations.weight.original0'], state['parametrizations.weight.original1']], weights, create_graph=True)
pairs = [pair for pair in zip(first, [cotangent1, cotangent2]) if pair[0].requires_grad]
torch.autograd.backward([gradient for gradient, _ in pairs], [weights for _, weights in pairs])
got = state['parametrizations.weight.original1'].grad[0, 0].item()
expected = 1.0228491709379737e-12  # by finite differences
assert abs(got - expected) <= 0.00165, f"got {got}, expected {expected}"
