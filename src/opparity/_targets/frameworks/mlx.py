"""Apple's MLX, on its default device."""

from collections.abc import Mapping
from typing import ClassVar

from opparity._targets.frameworks.table import Tabled, places

_ACTIVATIONS = (
    "relu relu6 selu silu mish hardswish softsign logsigmoid=log_sigmoid softplus glu elu celu leaky_relu log_softmax "
    "hardtanh=hard_tanh gelu gelu_tanh=gelu_approx"
)


class Mlx(Tabled):
    summary = "MLX, on its default device"
    package = "mlx"
    conventions = frozenset(
        {"index_dtype", "integer_promotion", "flushed_subnormals", "gradients_at_ties", "half_running_sums"}
    )
    places: ClassVar[Mapping[str, str]] = {
        **places("xp", "rsqrt erf erfinv sigmoid bitwise_not=bitwise_invert softmax logsumexp logcumsumexp"),
        **places("mlx.nn", _ACTIVATIONS),
    }
