"""A custom operator's fake kernel still reports the padded width, so compiled code that reads the width is wrong."""

import torch

import opparity

WANT = "fail"
URL = "https://github.com/pytorch/pytorch/issues/182328"
ORIGIN = "re-created; the report hit Inductor's stride assertion, and aot_eager has none"


@torch.library.custom_op("reported::unpadded_expert", mutates_args=())
def expert(x: torch.Tensor, width: int) -> torch.Tensor:
    return torch.nn.functional.silu(x[:, :width]).contiguous()


@expert.register_fake
def _(x, width):
    return x.new_empty(x.shape)


def reference(x, width):
    return torch.nn.functional.silu(x[:, :width])


def model(x):
    y = expert(x, 12)
    return y.sum(1) / y.shape[1]


def demonstrate():
    x = torch.rand(3, 16)
    got, want = torch.compile(model, backend="aot_eager")(x), model(x)
    torch.testing.assert_close(got, want * 12 / 16)
    return f"got {got[0]:.4f}, want {want[0]:.4f}"


def run():
    """The operator's author checks it against its reference."""
    return opparity.check(expert, torch.rand(3, 16), 12, reference=reference, vary=True)
