"""Declaring a module: its generator gives the constructor's arguments and the call's, and the state follows."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Unpack

import torch

from opparity._cases.case import Construction, Domain, Tensor
from opparity._cases.draw import Arguments, Draw, between
from opparity._catalog.op import FLOATS, Options, declare, resolve

Both = tuple[Arguments, Arguments]
"""The constructor's arguments, then those of the call."""
GenerateModule = Callable[[Draw], Both]

# Weights of the size that initialisation gives them, since larger ones make deep and recurrent layers chaotic.
_WEIGHT = between(-0.6, 0.6, strict=True)
_BUFFERS = {
    "running_var": between(0.1, 4, strict=True, written=True),
    "num_batches_tracked": between(0, 9, strict=True, written=True),
}


def module(names: str, generate: GenerateModule, *, modes: bool = False, **options: Unpack[Options]) -> None:
    """Declare modules that share a generator. With `modes`, they are run in evaluation as well as in training."""
    home = getattr(generate, "func", generate).__module__
    options = {"dtypes": FLOATS, "family": home.rpartition(".")[2], **options}
    for name in names.split():
        arguments = functools.partial(_arguments, name, options.get("fn"), generate, modes)
        declare(name, _plain_state(arguments) if "strided state" in options.get("limits", {}) else arguments, **options)


def module_op(
    names: str, *, modes: bool = False, **options: Unpack[Options]
) -> Callable[[GenerateModule], GenerateModule]:
    """`module`, as a decorator on the generator."""

    def register(generate: GenerateModule) -> GenerateModule:
        module(names, generate, modes=modes, **options)
        return generate

    return register


def _arguments(name: str, make: Callable[..., Any] | None, generate: GenerateModule, modes: bool, d: Draw) -> Arguments:
    made, called = generate(d)
    construction = Construction(made.args, made.kwargs, d.pick(True, False) if modes else True)
    state = _state(make or resolve(name), made.args, tuple(made.kwargs.items()))
    typed = {key: replace(tensor, dtype=d.dtype) if tensor.inexact else tensor for key, tensor in state.items()}
    return replace(called, state=typed, construction=construction)


def _plain_state(generate: Callable[[Draw], Arguments]) -> Callable[[Draw], Arguments]:
    def plain(d: Draw) -> Arguments:
        made = generate(d)
        state = {name: replace(t, domain=replace(t.domain, contiguous=True)) for name, t in made.state.items()}
        return replace(made, state=state)

    return plain


@functools.lru_cache(maxsize=256)
def _state(
    make: Callable[..., Any], args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]
) -> Mapping[str, Tensor]:
    """Built on the CPU, because initialising on the meta device imports much of the compiler."""
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            built = make(*args, **dict(kwargs))
    except (ValueError, AssertionError):
        # The reference will reject the call in the same way.
        return {}
    parameters = {name: Tensor(tuple(p.shape), p.dtype, domain=_WEIGHT) for name, p in built.named_parameters()}
    return parameters | {
        name: Tensor(tuple(b.shape), b.dtype, domain=_BUFFERS.get(name.rpartition(".")[2], Domain(written=True)))
        for name, b in built.named_buffers()
    }
