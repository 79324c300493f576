"""Recording and replaying on the engine's workers, which pin a crash or a hang on its case."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from opparity._checks.outcome import Outcome
from opparity._checks.runner import Watch
from opparity._engine import worker
from opparity._engine.bench import Bench, Request
from opparity._engine.isolation import WorkerLane
from opparity._engine.lanes import Lane

Item = TypeVar("Item")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Job(Request):
    """A request that says for itself how its cases are run."""

    def perform(self, bench: Bench, watch: Watch | None) -> list[Outcome]:
        raise NotImplementedError


class JobLane(WorkerLane):
    def _ask(self, method: Callable[..., Any], args: Any, kwargs: Any, until: float | None = None) -> Any:
        is_job = method is worker.evaluate and isinstance(args[0], Job)
        return super()._ask(_in_worker if is_job else method, args, kwargs, until)


def _in_worker(bench: Bench, job: Job) -> list[Outcome]:
    def evaluate(_: Request, watch: Watch) -> list[Outcome]:
        return job.perform(bench, watch)

    stand_in = SimpleNamespace(**vars(bench), evaluate=evaluate)
    return worker.evaluate(cast(Bench, stand_in), job)


def spread(task: Callable[[Item, Lane], Answer], items: Sequence[Item], lanes: Sequence[Lane]) -> Iterator[Answer]:
    """The answers, as they come. Closing the lanes ends whatever is still running."""
    work: queue.SimpleQueue[Item | None] = queue.SimpleQueue()
    answers: queue.SimpleQueue[Answer | BaseException] = queue.SimpleQueue()
    for item in (*items, *[None] * len(lanes)):
        work.put(item)

    def serve(lane: Lane) -> None:
        try:
            while (item := work.get()) is not None:
                answers.put(task(item, lane))
        except BaseException as error:
            answers.put(error)

    for lane in lanes[: len(items)]:
        threading.Thread(target=serve, args=(lane,), daemon=True).start()
    for _ in items:
        if isinstance(answer := answers.get(), BaseException):
            raise answer
        yield answer
