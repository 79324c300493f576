"""The inside of a rank: it does what the pool asks until its connection closes."""

import contextlib
import copy
import ctypes
import faulthandler
import importlib.util
import logging
import os
import pickle
import resource
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from opparity._targets.dtensor import planning, plans, spmd

Context = Callable[[], contextlib.AbstractContextManager[Any]]
_PR_SET_PDEATHSIG = 1
heirlooms: dict[int, Any] = {}
"""In a forked rank, objects of the parent's that are sent as their id."""


@dataclass(frozen=True)
class Setup:
    rank: int
    shape: tuple[int, ...]
    device: str
    folder: Path
    parent: int
    files: dict[str, str]
    """Modules that were loaded from a path, and that a fresh interpreter could not import."""


class Raised(NamedTuple):
    kind: str
    message: str
    while_loading: bool = False


class Same:
    """In a result, the case's own tensor with this position. Not a tuple or a dataclass, so that it is a leaf."""

    def __init__(self, position: int) -> None:
        self.position = position


class Reply(NamedTuple):
    result: Any
    updated: dict[int, torch.Tensor]
    """The tensors that the call wrote to, by position."""


class Rank:
    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self._leaves: list[torch.Tensor] = []
        self._outputs: list[torch.Tensor] = []

    def forward(
        self,
        call: Any,
        tensors: Sequence[torch.Tensor],
        placements: Sequence[Sequence[Placement] | None],
        plan: Callable[..., Any] | None,
        rng_state: torch.Tensor,
    ) -> Reply:
        # The call may be an heirloom, which has to stay as it is for the next run.
        call = copy.copy(call) if call.owner is None else copy.deepcopy(call).to(self._mesh.device_type)
        everything = [*tensors, *plans.named_state(call.owner).values()]
        self._leaves = [tensor for tensor in dict.fromkeys(everything) if tensor.requires_grad]
        before = [(tensor.detach().clone(), tensor.requires_grad) for tensor in everything]
        if plan is not None:
            # Module.__setattr__ would not let a function take the place of a module.
            vars(call)["function"] = plans.under_plan(plan, call.function, self._mesh)
        torch.set_rng_state(rng_state)
        module = call.owner if plan is None else None
        result = spmd.run_sharded(call.forward, tensors, self._mesh, placements, spmd.to_whole, module)
        positions = {id(tensor): position for position, tensor in reversed(list(enumerate(everything)))}
        updated = {
            position: tensor
            for position, (tensor, (old, took_gradient)) in enumerate(zip(everything, before, strict=True))
            if tensor.requires_grad != took_gradient or not spmd.is_same(tensor, old)
        }
        reply = Reply(spmd.map_leaves(lambda v: Same(positions[id(v)]) if id(v) in positions else v, result), updated)
        self._outputs = plans.tensors_in(reply)
        return spmd.map_leaves(_sendable, reply)

    def backward(self, weights: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        pairs = zip(self._outputs, weights, strict=True)
        live = [(output, w.to(output.device)) for output, w in pairs if w is not None and output.requires_grad]
        torch.autograd.backward([output for output, _ in live], [weight for _, weight in live])
        return [_sendable(leaf.grad) for leaf in self._leaves]

    def inside(self, context: Context, method: Callable[..., Any], *args: Any) -> Any:
        with context():
            return method(self, *args)

    def meet(self) -> None:
        """A barrier also waits for the collectives that its group has begun."""
        for group in dict.fromkeys([dist.group.WORLD, *self._mesh.get_all_groups()]):
            dist.barrier(group)


def serve(connection: Connection, setup: Setup) -> None:
    _detach(setup)
    for name, path in setup.files.items():
        if name not in sys.modules:
            load_file(name, path)
    rank = Rank(spmd.join_mesh(setup.rank, setup.shape, setup.device, str(setup.folder / "store")))
    connection.send_bytes(pickle.dumps(None))
    with contextlib.suppress(EOFError):
        while True:
            connection.send_bytes(_answer(rank, connection.recv_bytes()))


def heirloom(identity: int) -> Any:
    return heirlooms[identity]


def load_file(name: str, path: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _answer(rank: Rank, request: bytes) -> bytes:
    try:
        method, args, seconds = pickle.loads(request)
    except Exception as error:
        return pickle.dumps(Raised(type(error).__name__, str(error), while_loading=True))
    try:
        with planning.limited(seconds):
            return cloudpickle.dumps(method(rank, *args))
    except (Exception, planning.StillPlanning) as error:
        return pickle.dumps(Raised(type(error).__name__, str(error)))


def _sendable(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True).requires_grad_(value.requires_grad)
    return value


def _detach(setup: Setup) -> None:
    """From the parent's output and signal handlers, but not from its life or its process group."""
    if sys.platform == "linux":
        # Unlike the thread below, this works when the rank is stuck in C with the GIL held.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_die_with, args=(setup.parent,), daemon=True).start()
    log = os.open(setup.folder / f"log{setup.rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
