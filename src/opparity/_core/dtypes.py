"""The names of dtypes, for what must be read without importing torch."""

from opparity._core.errors import unknown

FLOATS = ("float64", "float32", "float16", "bfloat16")
NAMES = (
    *FLOATS,
    *("complex128", "complex64", "complex32", "bool"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
    *("float4_e2m1fn_x2", "qint8", "quint8", "qint32"),
)
_ALIASES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}
_ALIASES |= {"double": "float64", "fp64": "float64", "long": "int64", "int": "int32"}


def spelled(name: object) -> str:
    plain = str(name).strip().lower().removeprefix("torch.")
    return _ALIASES.get(plain, plain)


def named(name: object) -> str:
    if spelled(name) not in NAMES:
        raise unknown("dtype", name, NAMES)
    return spelled(name)
