"""DTensor on a line or a grid of ranks, behind an interface of whole tensors."""

import contextlib
import functools
import importlib
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from opparity._cases.case import Case
from opparity._cases.choosers import Chooser
from opparity._core.errors import UsageError, summary, unknown
from opparity._core.vocabulary import Check
from opparity._targets.base import Batch, Runner, Script, Target, Unsupported
from opparity._targets.dtensor import placements, plans, rank, refusals, repro, spmd
from opparity._targets.dtensor.pool import LOADED_FROM_A_FILE, Pool, RankError

_MOST_RANKS = 16
_DEFAULT_SECONDS = 60
_OUR_SHARE = 0.8
"""Of a worker's time limit, so that a hang is reported by the pool before the worker is killed."""
_STARTS = ("auto", "fork", "spawn")


class Sharded(Target):
    summary = "DTensor on real ranks, such as dtensor:2 or dtensor:2x2, with every placement or a plan of your own"
    defaults: ClassVar[Mapping[str, Any]] = {
        "placements": None,
        "plan": None,
        "combinations": 256,
        "timeout": None,
        "start": "auto",
    }
    # Each shard is a dense tensor of its own, so the layouts of the whole tensors would not reach a kernel.
    checks = frozenset({Check.FORWARD, Check.GRADIENT, Check.MUTATION})
    batch_size = 1
    signatures = 200
    draws = 3
    fuses = False
    compile_seconds = 10

    def __init__(self, variant: str, options: Mapping[str, Any], device: str) -> None:
        super().__init__(variant, options, device)
        self._shape = _mesh_shape(variant)
        self._kind = _device_kind(device, math.prod(self._shape))
        given = self.options["placements"]
        self._asked = None if given is None else placements.read(given, len(self._shape))
        self._plan = _plan_from(self.options["plan"])
        for name in ("timeout", "combinations"):
            value = self.options[name]
            if value is not None and not (type(value) in (int, float) and 0 < value < math.inf):
                raise UsageError(f"The target option {name} must be a positive number, not {value!r}.")
        self._pool = Pool(self._shape, self._kind, _forks(self.options["start"]))
        self._context: rank.Context = contextlib.nullcontext

    def place(self, chooser: Chooser, case: Case) -> Case:
        if self._asked is None and self._plan is None:
            return placements.drawn(chooser, case, len(self._shape))
        return placements.as_asked(case, self._asked or {}, strict=False)

    def variants(self, case: Case) -> Sequence[Case]:
        if self._asked is None and self._plan is None:
            return placements.enumerated(case, len(self._shape), self.options["combinations"])
        placed = placements.as_asked(case, self._asked or {}, strict=True)
        if self._plan is not None and placed.placement.keys() - case.arguments.keys():
            raise UsageError("A plan places the module's parameters and buffers, so placements may only name inputs.")
        return [placed]

    def prepare(self, batch: Batch) -> Runner:
        (call,), (case,) = batch.calls, batch.cases
        if not case.tensors and self._plan is None:
            raise Unsupported("it has no tensor to spread over the ranks")
        for name, text in case.placement.items():
            if name in case.tensors and not placements.fits(placements.words(text), case.tensors[name]):
                raise Unsupported("a placement does not fit its tensor")
        # DTensor imports it on first use, which every forked rank would otherwise repeat.
        importlib.import_module("torch._dynamo")
        where = [each and placements.objects(each) for each in self._words(case)]
        return lambda *tensors: [self._run(call, tensors, where)]

    def script(self, case: Case) -> Script:
        return repro.script(self._shape, self._kind, self._words(case), bool(case.state), self._plan)

    def close(self) -> None:
        self._pool.close()

    @contextlib.contextmanager
    def ranks_inside(self, context: rank.Context) -> Iterator[None]:
        """Meanwhile, each rank enters a new `context` for each forward and backward pass."""
        self._context = context
        try:
            yield
        finally:
            self._context = contextlib.nullcontext

    def _words(self, case: Case) -> list[tuple[str, ...] | None]:
        """Under a plan, the state is the plan's business and inputs without a placement stay plain tensors."""
        otherwise = None if self._plan else (placements.REPLICATE,) * len(self._shape)
        names = case.arguments if self._plan else case.tensors
        return [placements.words(case.placement[name]) if name in case.placement else otherwise for name in names]

    def _run(self, call: Any, tensors: Sequence[torch.Tensor], where: Sequence[Any]) -> Any:
        everything = [*tensors, *plans.named_state(call.owner).values()]
        request = (call, tensors, where, self._plan, torch.get_rng_state())
        self._pool.settle()
        reply = self._ask(rank.Rank.forward, request, awkward=(self._plan or call.function, call.function, call))
        reply = spmd.map_leaves(lambda leaf: leaf.to(self.device) if torch.is_tensor(leaf) else leaf, reply)
        if leaves := [tensor for tensor in dict.fromkeys(everything) if tensor.requires_grad]:
            reply = plans.with_backward(reply, leaves, lambda weights: self._ask(rank.Rank.backward, [weights]))
        for position, after in reply.updated.items():
            _require_own_memory(everything[position], everything)
            spmd.write_back(everything[position], after)
        return spmd.map_leaves(lambda v: everything[v.position] if isinstance(v, rank.Same) else v, reply.result)

    def _ask(self, method: Callable[..., Any], args: Sequence[Any], awkward: Sequence[Any] = ()) -> Any:
        seconds = self.options["timeout"] or (self.timeout * _OUR_SHARE if self.timeout else _DEFAULT_SECONDS)
        try:
            answers = self._pool.ask(rank.Rank.inside, (self._context, method, *args), seconds, awkward)
        except RankError as error:
            raise refusals.as_exception(error, planned=self._plan is not None) from None
        _require_agreement(answers)
        return answers[0]


def _require_agreement(answers: Sequence[Any]) -> None:
    """Here rather than among the ranks, where it would double the number of collectives."""
    leaves = [plans.leaves_of(answer) for answer in answers]
    if len(set(map(len, leaves))) > 1:
        raise AssertionError("ranks disagree about what the call returns or writes to")
    for copies in zip(*leaves, strict=True):
        spmd.assert_agreement(copies)


def _require_own_memory(written: torch.Tensor, everything: Sequence[torch.Tensor]) -> None:
    if any(other is not written and other.untyped_storage() is written.untyped_storage() for other in everything):
        raise Unsupported("it writes to memory that two arguments share, and each is spread on its own")


def _mesh_shape(variant: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d{0,3}(x[1-9]\d{0,3})?", variant.lower()):
        raise UsageError(
            f"dtensor takes a number of ranks or a grid, such as dtensor:2 or dtensor:2x2, not {variant!r}."
        )
    shape = tuple(int(size) for size in variant.lower().split("x"))
    if not 2 <= math.prod(shape) <= _MOST_RANKS:
        raise UsageError(f"dtensor:{variant} asks for {math.prod(shape)} ranks. It takes from 2 to {_MOST_RANKS}.")
    return shape


def _device_kind(device: str, ranks: int) -> str:
    kind = torch.device(device).type
    if kind not in ("cpu", "cuda"):
        raise UsageError(f"The dtensor targets run on cpu (gloo) or cuda (NCCL), not on {device}.")
    if not (dist.is_nccl_available() if kind == "cuda" else dist.is_gloo_available()):
        raise UsageError(f"This build of PyTorch has no {'NCCL' if kind == 'cuda' else 'gloo'}.")
    if kind == "cuda" and torch.cuda.device_count() < ranks:
        raise UsageError(f"NCCL needs a GPU for each of the {ranks} ranks, and there are {torch.cuda.device_count()}.")
    return kind


def _forks(start: str) -> bool:
    """Autograd's accelerator threads and a process group of the caller's do not survive a fork."""
    if start not in _STARTS:
        raise unknown("way to start ranks", start, _STARTS)
    safe = sys.platform == "linux" and not torch.accelerator.is_available() and not dist.is_initialized()
    return safe if start == "auto" else start == "fork"


def _plan_from(option: Any) -> Callable[..., Any] | None:
    if isinstance(option, str) and ".py:" in option:
        file, _, name = option.rpartition(":")
        try:
            option = getattr(_plan_file(Path(file).resolve()), name)
        except Exception as error:
            raise UsageError(f"The plan {option} could not be loaded: {summary(error)}") from None
    if option is not None and not callable(option):
        raise UsageError(
            f"The target option plan must be a function of (module, mesh) or FILE.py:NAME, not {option!r}."
        )
    return option


@functools.cache
def _plan_file(path: Path) -> Any:
    sys.path.insert(0, str(path.parent))
    return rank.load_file(LOADED_FROM_A_FILE + "plan_" + re.sub(r"\W", "_", path.stem), str(path))
