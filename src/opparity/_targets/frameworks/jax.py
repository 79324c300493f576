"""JAX, operator by operator or under `jax.jit`."""

from collections.abc import Mapping
from typing import ClassVar

from opparity._targets.frameworks.table import Tabled, places

_ACTIVATIONS = (
    "sigmoid relu relu6 selu silu mish hardswish=hard_swish softsign=soft_sign logsigmoid=log_sigmoid softplus glu elu "
    "hardtanh=hard_tanh hardsigmoid=hard_sigmoid celu leaky_relu softmax log_softmax logsumexp gelu_tanh=gelu"
)


class Jax(Tabled):
    summary = "JAX, one operator at a time"
    package = "jax"
    conventions = frozenset({"index_dtype", "integer_promotion", "flushed_subnormals", "gradients_at_ties"})
    signatures = 40
    places: ClassVar[Mapping[str, str]] = {
        **places(
            "xp", "bitwise_not exp2 sinc trunc signbit i0 hypot copysign nextafter fmod fmax fmin logical_xor gcd lcm"
        ),
        **places(
            "jax.scipy.special",
            "erf erfc erfinv lgamma=gammaln digamma i0e i1 i1e ndtr ndtri log_ndtr entr logit xlogy",
        ),
        **places("jax.nn", _ACTIVATIONS),
        **places("jax.lax", "rsqrt logcumsumexp=cumlogsumexp"),
        "det": "xp.linalg.det",
        "gelu": "(lambda x: jax.nn.gelu(x, approximate=False))",
    }


class JaxJit(Jax):
    summary = "JAX under jax.jit"
    wrappers: ClassVar[Mapping[str, str]] = {"jit": "fn = jax.jit(fn)"}
