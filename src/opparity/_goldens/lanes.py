"""Shares whole goldens out among the engine's workers."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from opparity._pipeline.executors import Executor

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def spread(
    task: Callable[[Item, Executor], Answer], items: Sequence[Item], executors: Sequence[Executor]
) -> Iterator[Answer]:
    """The answers, as they come. Closing the executors ends whatever is still running."""
    work: queue.SimpleQueue[Item | None] = queue.SimpleQueue()
    answers: queue.SimpleQueue[Answer | BaseException] = queue.SimpleQueue()
    for item in (*items, *[None] * len(executors)):
        work.put(item)

    def serve(executor: Executor) -> None:
        try:
            while (item := work.get()) is not None:
                answers.put(task(item, executor))
        except BaseException as error:
            answers.put(error)

    for executor in executors[: len(items)]:
        threading.Thread(target=serve, args=(executor,), daemon=True).start()
    for _ in items:
        if isinstance(answer := answers.get(), BaseException):
            raise answer
        yield answer
