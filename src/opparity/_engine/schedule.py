"""Hands the campaigns' tasks to lanes until all are done."""

import queue
import threading
import time
from collections.abc import Sequence

from opparity._core import events
from opparity._core.result import Result
from opparity._engine.campaign import Apply, Campaign, Task
from opparity._engine.inquiry import Allowance
from opparity._engine.journal import Journal, Shared
from opparity._engine.lanes import Lane
from opparity._engine.sources import Source, unique_names
from opparity._store.ledger import Ledger
from opparity._store.records import Batch, Planned, Record

_SEARCH_SHARE = 0.6
"""Of a time limit, for a subject that has failures to shrink in the rest."""
_SHRINK_SHARE = 0.6
"""Of a subject's time for explaining. The rest is for running its repros."""
_GRACE_SECONDS = 3
"""How far the run of a repro may pass the limit."""


def run(sources: Sequence[Source], shared: Shared, lanes: Sequence[Lane], threaded: bool) -> Result:
    try:
        ledger = work(sources, shared, lanes, threaded)
    finally:
        for lane in lanes:
            lane.close()
    elsewhere = [name for name in unique_names(sources) if name not in ledger.tallies]
    return ledger.result(shared.bench.settings, [*shared.bench.runner.notes, *shared.notes], elsewhere)


def work(sources: Sequence[Source], shared: Shared, lanes: Sequence[Lane], threaded: bool) -> Ledger:
    """Leaves the lanes open."""
    named = enumerate(zip(unique_names(sources), sources, strict=True))
    ours = {name: source for position, (name, source) in named if shared.shard.owns(position)}
    journal = Journal(ours, shared)
    _Scheduler(_open_campaigns(ours, shared, journal, len(lanes)), lanes, threaded, journal.start, shared).run()
    return journal.ledger


def _open_campaigns(sources: dict[str, Source], shared: Shared, journal: Journal, lanes: int) -> list[Campaign]:
    """Those that are still to be done, each where an earlier run left it."""
    tallies, campaigns = journal.ledger.tallies, {}
    share = shared.limit and shared.limit * min(1, lanes / len(sources))
    for name, tally in tallies.items():
        if tally.finished:
            findings = tuple(claim.finding for claim in tally.claims if claim.finding)
            shared.emit(events.Finished(name, dict(tally.counts), findings))
        else:
            campaigns[name] = Campaign(name, sources[name], shared, journal, share)
    resumed = {name for name in campaigns if tallies[name].drawn and tallies[name].resumable}

    def restore(record: Record) -> None:
        name = record.subject
        if name in resumed and isinstance(record, Batch):
            campaigns[name].search.restore(record)
        elif name in resumed and isinstance(record, Planned) and not record.top_up:
            campaigns[name] = Campaign(name, sources[name], shared, journal, share)

    if shared.store and resumed:
        shared.store.replay(restore)
    for name in campaigns.keys() - resumed:
        if tallies[name].drawn:
            journal.write(Planned(name, 0))
    return list(campaigns.values())


class _Scheduler:
    def __init__(
        self, campaigns: list[Campaign], lanes: Sequence[Lane], threaded: bool, start: float, shared: Shared
    ) -> None:
        self._open, self._threaded, self._start, self._limit = campaigns, threaded, start, shared.limit
        self._idle, self._lanes = list(lanes), len(lanes)
        self._answers: queue.Queue[tuple[Campaign, Lane, Apply | BaseException]] = queue.Queue()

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
            campaign, lane, answer = self._answers.get()
            if isinstance(answer, BaseException):
                raise answer
            self._idle.append(lane)
            campaign.running -= 1
            answer()
            if campaign.done:
                self._open.remove(campaign)

    def _choose(self) -> tuple[Campaign, Task] | None:
        """In order; or under a time limit, whichever must be explained and then whichever has had the least time.

        Lanes share a subject only when they must, since each has to generate all its earlier signatures.
        """
        now = time.monotonic()
        if self._limit is None:
            order = sorted(self._open, key=lambda c: c.running)
        else:
            order = sorted(self._open, key=lambda c: (self._searches(c, now), c.running, c.search.tally.seconds))
        for campaign in order:
            until = self._moment((1 + _SEARCH_SHARE) / 2 if campaign.has_failures else 1)
            if task := campaign.next_task(self._searches(campaign, now), until, self._allowance):
                return campaign, task
        return None

    def _searches(self, campaign: Campaign, now: float) -> bool:
        end = self._moment(_SEARCH_SHARE if campaign.has_failures else 1)
        return end is None or now < end

    def _allowance(self) -> Allowance:
        """An even share of the time that is left, among the subjects that have failures."""
        if (end := self._moment(1)) is None:
            return Allowance()
        now = time.monotonic()
        share = max(end - now, 0) * min(1, self._lanes / sum(campaign.has_failures for campaign in self._open))
        return Allowance(now + _SHRINK_SHARE * share, min(now + share, end) + _GRACE_SECONDS)

    def _moment(self, share: float) -> float | None:
        return None if self._limit is None else self._start + share * self._limit

    def _perform(self, campaign: Campaign, task: Task, lane: Lane) -> None:
        try:
            answer: Apply | BaseException = task(lane)
        except BaseException as error:
            answer = error
        self._answers.put((campaign, lane, answer))
