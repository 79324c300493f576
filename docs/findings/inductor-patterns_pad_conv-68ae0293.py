# patterns.pad_conv on inductor (cpu, torch 2.13.0+cpu)
# the backward pass raises AssertionError: expected size 2==2, stride 1==2 at dim=1; expected size 2==2, stride
# 2==1 at dim=3, but the reference does not
# only when: pad and conv2d are in one graph, x has 4 or more elements
import torch


class Parameters(torch.nn.Module):
    """Hands out weights by name. Runtimes fold constants only, so a rewrite never sees a weight that is an input."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.table = torch.nn.ParameterDict({name: torch.empty(shape) for name, shape in shapes.items()})

    def forward(self, name: str) -> torch.Tensor:
        return self.table[name]


subject = Parameters
subject = subject({}).train(True)


def fn(x, y):
    t1 = torch.nn.functional.pad(x, (1, 1, 1, 1), mode='replicate')
    t2 = torch.nn.functional.conv2d(t1, y)
    return t2


x = torch.ones((1, 2, 1, 2), dtype=torch.float16).requires_grad_()
y = torch.ones((1, 2, 2, 1), dtype=torch.float16)
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x, y)
cotangent = torch.tensor([[[[0.125, 0.625, -0.625, 0.875], [1.125, -0.625, -1.125, 1.375]]]], dtype=torch.float16)
torch.autograd.backward([result], [cotangent])
