"""A batch's C++ kernels are built in one run of the compiler, and give what they give alone."""

import pytest
import torch

from opparity._targets.base import Died
from opparity._targets.joint_kernels import built_together
from opparity._torch_private import compilers


@pytest.mark.slow
def test_kernels_between_products_and_in_the_backward_pass_share_one_build(monkeypatch):
    def chain(x, w):
        return ((x.sin() @ w).tanh() @ w).cos()

    builds, build = [], compilers.build_cpp_kernel
    monkeypatch.setattr(compilers, "build_cpp_kernel", lambda *parts: builds.append(parts[1]) or build(*parts))
    backend = built_together()(compilers.inductor_backend({}, False))
    x, w = torch.randn(2, 5, 5, requires_grad=True).unbind()
    got, expected = torch.compile(chain, backend=backend)(x, w), chain(x, w)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [x, w]) for y in (got, expected)))
    assert len(builds) == 1 and builds[0].count("#undef kernel") > 3


def test_a_tensor_without_memory_never_reaches_a_kernel(monkeypatch):
    calls = []
    monkeypatch.setattr(compilers, "build_cpp_kernel", lambda *_: lambda *arguments: calls.append(arguments))
    with built_together():
        kernel = torch._inductor.async_compile.AsyncCompile().cpp_pybinding(["float*"], "")
    kernel(torch.zeros(2))
    kernel(torch.zeros(0))
    with pytest.raises(Died, match="without memory"):
        kernel(torch._efficientzerotensor(2))
    assert len(calls) == 2
