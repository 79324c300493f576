"""The part of a repro script that starts ranks and runs the call on them, made from the code that really ran."""

import ast
import atexit
import functools
import inspect
import math
import os
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from opparity._targets.base import Script
from opparity._targets.dtensor import plans, spmd
from opparity._targets.dtensor.spmd import join_mesh

_MODULES = ("atexit", "copy", "dataclasses", "math", "os", "shutil", "signal", "sys", "tempfile", "traceback")
_FROM_TORCH = ("DTensor", "Partial", "Replicate", "Shard")


def start_ranks(shape: tuple[int, ...], device: str) -> DeviceMesh:
    """Each rank returns from here and runs the rest of the script. The first that fails ends it."""
    if "REPRO_RANK" not in os.environ:
        os.environ["REPRO_FOLDER"], running = tempfile.mkdtemp(), []
        for rank in range(math.prod(shape)):
            os.environ["REPRO_RANK"] = str(rank)
            running.append(os.fork())
            if running[-1] == 0:
                break
        else:
            sys.exit(watch_ranks(running, Path(os.environ["REPRO_FOLDER"])))
        if torch.cuda.is_initialized():
            os.execv(sys.executable, sys.orig_argv)
    folder = Path(os.environ["REPRO_FOLDER"])
    mesh = join_mesh(int(os.environ["REPRO_RANK"]), shape, device, str(folder / "store"))

    def fail(*error: Any) -> None:
        (folder / str(os.getpid())).write_text("".join(traceback.format_exception(*error)))
        os._exit(1)

    sys.excepthook = fail
    atexit.register(lambda: (sys.stdout.flush(), os._exit(0)))
    return mesh


def watch_ranks(running: list[int], folder: Path) -> str | None:
    try:
        while running:
            pid, status = os.wait()
            running.remove(pid)
            if status:
                log = folder / str(pid)
                return log.read_text() if log.exists() else f"a rank ended with {os.waitstatus_to_exitcode(status)}"
        return None
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)
        shutil.rmtree(folder, ignore_errors=True)


def script(
    shape: tuple[int, ...],
    device: str,
    placements: Sequence[Sequence[str] | None],
    stateful: bool,
    plan: Callable[..., Any] | None,
) -> Script:
    listed = ", ".join("None" if each is None else f"[{', '.join(each)}]" for each in placements)
    with_module = stateful and plan is None
    lines = [
        f"mesh = start_ranks({shape}, {device!r})",
        *["subject = under_plan(users_plan, subject, mesh)"] * (plan is not None),
        f"run = lambda *tensors: run_sharded(fn, tensors, mesh, [{listed}], to_agreed_whole{', module' * with_module})",
    ]
    unreached = ["own_summand"] * ("Partial" not in listed) + ["install_state"] * (not with_module)
    body = "\n".join(lines)
    functions = _needed(body, unreached)
    helpers = "\n\n\n".join(functions.values())
    used = [*_names_in(helpers), *_names_in(body)]
    imports = [f"import {name}" for name in _MODULES if name in used]
    imports += ["from pathlib import Path", "import torch.distributed as dist"]
    imports.append(f"from torch.distributed.tensor import {', '.join(name for name in _FROM_TORCH if name in used)}")
    names = (*functions, "mesh", "users_plan", *["subject"] * (plan is not None))
    return Script(body, tuple(imports), {"users_plan": plan} if plan else {}, names, helpers=helpers)


def _needed(source: str, unreached: Iterable[str]) -> dict[str, str]:
    """The functions that the source calls, directly or not, each without the branches that it does not take."""
    found: dict[str, str] = {}
    pending = _names_in(source)
    while pending:
        name = pending.pop(0)
        if name in _functions() and name not in found:
            tree = _Plainer(set(unreached)).visit(ast.parse(inspect.getsource(_functions()[name])))
            found[name] = ast.unparse(tree)
            pending += _names_in(found[name])
    return found


@functools.cache
def _functions() -> dict[str, Any]:
    own = [f for module in (spmd, plans) for f in vars(module).values() if inspect.isfunction(f)]
    shared: list[Any] = [function for function in own if function.__module__ in (spmd.__name__, plans.__name__)]
    return {function.__name__: function for function in (*shared, start_ranks, watch_ranks)}


def _names_in(source: str | ast.AST) -> list[str]:
    tree = ast.parse(source) if isinstance(source, str) else source
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]


class _Plainer(ast.NodeTransformer):
    """Drops annotations, and each `if` that leads to a function that this script has no use for."""

    def __init__(self, unreached: set[str]) -> None:
        self._unreached = unreached

    def visit_If(self, node: ast.If) -> ast.AST | None:
        return None if self._unreached.intersection(_names_in(node)) else self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        assert node.value is not None
        return ast.copy_location(ast.Assign([node.target], node.value), node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)
