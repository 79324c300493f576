"""Shares whole goldens out among the engine's workers."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from opparity._engine.lanes import Lane

Item = TypeVar("Item")
Answer = TypeVar("Answer")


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
