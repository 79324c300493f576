"""A chunked gated scan loses a term of the gate's gradient when the length is not a multiple of its chunk of 64."""

import torch

import opparity

WANT = "fail"
URL = "https://github.com/fla-org/flash-linear-attention/issues/1142"
ORIGIN = "re-created"
CHUNK = 64


def reference(values, gate):
    """The final state of h = exp(gate) * h + value, along dimension 1."""
    decay = gate.cumsum(1)
    return (values * (decay[:, -1:] - decay).exp()).sum(1)


def chunked(values, gate):
    state = torch.zeros_like(values[:, 0])
    for v, g in zip(values.split(CHUNK, 1), gate.split(CHUNK, 1), strict=False):
        # The carried state's term is credited to row 63, which a short last chunk does not have.
        whole = g.sum(1) if g.shape[1] == CHUNK else g.sum(1).detach()
        state = state * whole.exp() + reference(v, g)
    return state


def inputs(length):
    return torch.randn(2, length, 3), (-0.05 * torch.rand(2, length, 3)).requires_grad_()


def demonstrate():
    errors = []
    for length in (128, 100):
        args = inputs(length)
        got, want = (torch.autograd.grad(f(*args).sum(), args[1])[0] for f in (chunked, reference))
        errors.append((got - want).abs().max())
    assert errors[0] < 1e-4 and errors[1] > 0.1
    return f"gate gradient off by {errors[0]:.1e} at 128 and {errors[1]:.2f} at 100"


def run():
    return opparity.check(chunked, *inputs(128), reference=reference, vary=True)
