"""A pooling window taken from the input's size is frozen at export, though the ONNX model accepts any size."""

import torch
import torch.nn.functional as F

import opparity

WANT = "fail"
URL = "https://github.com/pytorch/pytorch/issues/39323"
ORIGIN = "reproduces"


class Head(torch.nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x, [int(n) for n in x.shape[-2:]])


def exported():
    """Export with a free height and width, and return a function that runs the model on ONNX Runtime."""
    import onnxruntime

    free = {2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}
    program = torch.onnx.export(Head().eval(), (torch.randn(2, 3, 6, 8),), dynamic_shapes=(free,), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def demonstrate():
    model, same, other = exported(), torch.randn(2, 3, 6, 8), torch.randn(2, 3, 7, 9)
    torch.testing.assert_close(model(same), Head()(same))
    error = (model(other) - Head()(other)).abs().max()
    assert error > 0.02
    return f"right at 6x8, off by {error:.3f} at 7x9"


def run():
    return opparity.check(
        Head().eval(), torch.randn(2, 3, 6, 8), target="onnxruntime", target_options={"dynamic": True}, vary=True
    )
