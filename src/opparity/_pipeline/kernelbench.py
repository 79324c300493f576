"""KernelBench's files as a subject: a problem with `Model`, and a solution with `ModelNew`."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._aten import semantics
from opparity._cases import tree
from opparity._checks import flags, subject
from opparity._checks.subject import Subject, copy_of, state_of
from opparity._core.errors import UsageError
from opparity._core.text import abridged
from opparity._pipeline import limits
from opparity._pipeline.user_files import in_users_code, load_file, symbol_in, with_contract_of

_HARDLY = 0.02
"""The change of the output between two draws of the inputs, relative to its size."""
_HEAVY = re.compile(r"attention|_norm$|softmax")


def pairs_in(problems: Path, solutions: Path) -> dict[Path, Path]:
    """The solution of each problem in a folder: the file of the same name, in any letter case, that has one."""
    found = {path.relative_to(solutions).as_posix().casefold(): path for path in _scripts(solutions)}
    pairs = {path: found.get(path.relative_to(problems).as_posix().casefold()) for path in _scripts(problems)}
    if not any(pairs.values()):
        raise UsageError(f"No Python file in {problems} has a solution of the same name in {solutions}.")
    return {path: solution or solutions / path.relative_to(problems) for path, solution in pairs.items()}


def _scripts(folder: Path) -> list[Path]:
    named = (
        path for path in folder.rglob("*") if path.suffix.lower() == ".py" and not path.name.startswith(("_", "."))
    )
    return sorted(named, key=lambda path: [part.zfill(9) for part in re.split(r"(\d+)", path.as_posix())])


def subject_of(problem: Path, solution: Path, name: str, seed: int, limited: bool) -> Subject:
    posed, (solved, own_flags) = load_file(problem)[0], load_file(solution)
    make_inputs, make_arguments = (symbol_in(posed, problem, key) for key in ("get_inputs", "get_init_inputs"))
    kinds = symbol_in(posed, problem, "Model"), symbol_in(solved, solution, "ModelNew")
    with flags.in_force(own_flags):
        with _users_code(problem, seed):
            arguments = list(make_arguments())
        with _users_code(problem, seed):
            inputs = tuple(make_inputs())
        with _users_code(problem, seed):
            reference = kinds[0](*arguments)
        with _users_code(solution, seed):
            model = kinds[1](*arguments)
        _copy_weights(reference, model)
        if limited:
            limits.refuse_large(name, (inputs, state_of(model)), ", or pass --huge to try anyway")
        made = subject.for_inputs(model, inputs, {}, reference, seed, name)
        notes = (*_on_the_problem(reference, inputs, make_inputs, name, seed), *_on_the_solution(model, inputs, name))
        made.restore()
    made = replace(made, notes=(*made.notes, *notes), flags=flags.inherited(own_flags), made_with=tuple(arguments))
    return with_contract_of(solved, made)


@contextlib.contextmanager
def _users_code(file: Path, seed: int) -> Iterator[None]:
    """Under one seed, so that models which draw their weights in the same order get the same ones."""
    torch.manual_seed(seed)
    try:
        with flags.in_force({}):
            yield
    except Exception as error:
        raise in_users_code(f"{file} raised", error) from None


def _copy_weights(reference: torch.nn.Module, model: torch.nn.Module) -> None:
    """By name, and what is left in order among the tensors of one shape."""
    theirs, mine = state_of(reference), state_of(model)
    named = {name for name in mine.keys() & theirs.keys() if mine[name].shape == theirs[name].shape}
    left = [tensor for name, tensor in theirs.items() if name not in named]
    # Those that the common seed has made equal stay, whatever their order.
    unequal = [tensor for name, tensor in mine.items() if name not in named and not _taken(left, tensor, True)]
    with torch.no_grad():
        for name in named:
            mine[name].copy_(theirs[name])
        for tensor in unequal:
            for partner in _taken(left, tensor, False):
                tensor.copy_(partner)


def _taken(candidates: list[torch.Tensor], tensor: torch.Tensor, equal: bool) -> list[torch.Tensor]:
    """Removes and returns the first of the same shape and kind, if there is one."""
    for position, other in enumerate(candidates):
        alike = other.shape == tensor.shape and other.is_floating_point() == tensor.is_floating_point()
        if alike and (not equal or torch.equal(other.to(tensor), tensor)):
            return [candidates.pop(position)]
    return []


def _outputs(model: torch.nn.Module, inputs: tuple[Any, ...]) -> list[torch.Tensor]:
    torch.manual_seed(0)
    with torch.no_grad(), flags.in_force({}):
        return tree.tensors_in(copy_of(model, {})(*(x.clone() if torch.is_tensor(x) else x for x in inputs)))


def _on_the_problem(
    model: torch.nn.Module, inputs: tuple[Any, ...], make_inputs: Any, name: str, seed: int
) -> list[str]:
    """A solution that returns a constant would pass such a problem on its own inputs."""
    with contextlib.suppress(Exception):
        torch.manual_seed(seed + 1)
        others = tuple(make_inputs())
        first, second = (torch.cat([y.double().flatten() for y in _outputs(model, each)]) for each in (inputs, others))
        if (change := ((first - second).norm() / first.norm()).nan_to_num(0).item()) < _HARDLY:
            return [f"the output of {name} hardly depends on its input: another draw changes it by {change:.2%}"]
    return []


def _on_the_solution(model: torch.nn.Module, inputs: tuple[Any, ...], name: str) -> list[str]:
    # Where it does not run, the checks will say why.
    with contextlib.suppress(Exception), _HeavyCalls() as calls:
        _outputs(model, inputs)
    return [f"the solution of {name} still calls PyTorch's {abridged(sorted(calls.names), 6)}"] if calls.names else []


class _HeavyCalls(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        meaning = semantics.describe(op, private.by_name(op, args, kwargs), tree.tensors_in(result))
        if private.op_name(op).startswith("aten::") and (meaning.kind or _HEAVY.search(meaning.name)):
            self.names.add(meaning.name.strip("_").removeprefix("native_"))
        return result
