"""Hands the campaigns' tasks to lanes until all are done."""

import queue
import threading
import time
from collections.abc import Sequence

from opparity._core.result import Result
from opparity._engine.campaign import Apply, Campaign, Shared, Task
from opparity._engine.lanes import Lane
from opparity._engine.sources import Source
from opparity._engine.tally import result_of

_SEARCH_SHARE = 0.6
"""Of a time limit, when there are failures to shrink in the rest."""


def run(sources: Sequence[Source], shared: Shared, lanes: Sequence[Lane], threaded: bool) -> Result:
    campaigns = [Campaign(source, shared) for source in sources]
    try:
        _Scheduler(campaigns, shared.deadline, lanes, threaded).run()
    finally:
        for lane in lanes:
            lane.close()
    findings = [finding for campaign in campaigns for finding in campaign.findings]
    tallies = {_unique(c.source.name, campaigns[:n]): c.tally for n, c in enumerate(campaigns)}
    return result_of(tallies, findings, shared.bench.settings, shared.bench.runner.notes)


def _unique(name: str, earlier: Sequence[Campaign]) -> str:
    twins = sum(campaign.source.name == name for campaign in earlier)
    return f"{name} ({twins + 1})" if twins else name


class _Scheduler:
    def __init__(
        self, campaigns: list[Campaign], deadline: float | None, lanes: Sequence[Lane], threaded: bool
    ) -> None:
        self._open, self._deadline, self._threaded = list(campaigns), deadline, threaded
        self._start = time.monotonic()
        self._idle = list(lanes)
        self._answers: queue.Queue[tuple[Campaign, Lane, float, Apply | BaseException]] = queue.Queue()

    def run(self) -> None:
        while self._open:
            while self._idle and (chosen := self._choose()):
                campaign, task = chosen
                campaign.running += 1
                work = (campaign, task, self._idle.pop())
                if self._threaded:
                    threading.Thread(target=self._perform, args=work, daemon=True).start()
                else:
                    self._perform(*work)
            campaign, lane, seconds, answer = self._answers.get()
            if isinstance(answer, BaseException):
                raise answer
            self._idle.append(lane)
            campaign.running -= 1
            campaign.seconds += seconds
            answer()
            if campaign.done:
                self._open.remove(campaign)

    def _choose(self) -> tuple[Campaign, Task] | None:
        """In order; or under a time limit, whichever has had the least time."""
        order = self._open if self._deadline is None else sorted(self._open, key=lambda c: (c.running, c.seconds))
        searching = self._searching()
        return next(((campaign, task) for campaign in order if (task := campaign.next_task(searching))), None)

    def _searching(self) -> bool:
        if self._deadline is None:
            return True
        share = _SEARCH_SHARE if any(campaign.has_failures for campaign in self._open) else 1
        return time.monotonic() < self._start + share * (self._deadline - self._start)

    def _perform(self, campaign: Campaign, task: Task, lane: Lane) -> None:
        start = time.monotonic()
        try:
            answer: Apply | BaseException = task(lane)
        except BaseException as error:
            answer = error
        self._answers.put((campaign, lane, time.monotonic() - start, answer))
