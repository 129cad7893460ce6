"""The *agent* is a thread that takes part in every update for its rank while the program works.

The program posts a *request* on the board (see job/board.py) in each step, flush and join. Every
agent reads all requests in one order, so all find the same updates due. They combine the gradients,
and each queues the result as *news* for its program to apply. The *backlog* of news is limited.
"""

import queue
import threading
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ringreduce._native import Status, Ticket
from ringreduce.core.collectives.submit import ASYNC, signal
from ringreduce.core.errors import MismatchError, RankLostError, RingReduceError
from ringreduce.core.groups.calls import Kind
from ringreduce.core.notices import logger
from ringreduce.core.ops import Average
from ringreduce.core.terms import Terms
from ringreduce.job.board import READING_SECONDS, Board
from ringreduce.training.checks.replicas import Fingerprint
from ringreduce.training.gradients.parameters import Parameters, stand_in
from ringreduce.training.gradients.window import Window
from ringreduce.training.relaxed.quorum import Quorum, StepRequest, Then
from ringreduce.training.relaxed.rule import Rule
from ringreduce.training.relaxed.stalls import QuorumWatch
from ringreduce.training.updates import Update, UpdatePolicy

# Each parameter's key, shape and dtype.
Layout: TypeAlias = list[tuple[object, tuple[int, ...], np.dtype[Any]]]

_DROPS_WORTH_A_NOTICE = 10
# These estimate the memory that a queued update needs besides its values.
_BYTES_PER_ARRAY, _BYTES_PER_UPDATE = 256, 1024
_SHUT_DOWN = "the optimizer's job has been shut down. Make a new one after init()."
# Stall messages show this as the purpose of an update's first collective.
_UPDATE = Terms(
    "an update, for which a rank that is RINGREDUCE_BACKLOG_MB behind must first call step()"
)


class Report(NamedTuple):
    """A program posts this for a replica check."""

    check: int
    global_step: int
    fingerprint: Fingerprint


class News(NamedTuple):
    dropped: int  # This and `skipped` are running totals.
    skipped: int
    update: Update | None = None
    check: int = 0  # If not 0, the replica check of this number is due before `update`.
    answers: bool = False  # This ends the program's wait for its request.
    refusal: Exception | None = None  # The request was refused with this error.


class Agent:
    """It never touches the parameters. When it stops, it puts an exception last in `news`."""

    def __init__(self, board: Board, rule: Rule, layout: Layout, policy: UpdatePolicy) -> None:
        self.news: queue.SimpleQueue[News | Exception] = queue.SimpleQueue()
        self.window = Window()  # These are the gradients of the program's open request.
        self.is_awaited = False
        self._board, self._group, self._policy = board, board.group, policy
        self._rank = board.group.roster.rank
        self._quorum = Quorum(rule, board.group.roster)
        self._params = Parameters([stand_in(s, dtype, None) for _, s, dtype in layout], False)
        self._params.keys = [key for key, *_ in layout]
        size = _BYTES_PER_UPDATE + sum(_BYTES_PER_ARRAY + a.nbytes for a in self._params.arrays)
        # This limits the backlog. The program releases it for each update that it applies.
        self.room = threading.Semaphore(max(1, (self._group.settings.backlog_mb << 20) // size))
        self._reports: dict[int, dict[int, Fingerprint]] = {}  # by check, then by rank
        self._checks = self._updates_at_rest = 0
        self._has_told_of_drops = False
        board.read_with(self._run)

    def _run(self) -> None:
        try:
            self._serve()
        except RankLostError as error:
            self.news.put(self._reworded(error))
        except Exception as error:
            self.news.put(error)
        else:
            self.news.put(RingReduceError(_SHUT_DOWN))

    def _serve(self) -> None:
        group, watch = self._group, None
        group.finish(ended_call := self._barrier())
        while not self._board.is_closed:
            has_ended = group.engine.has_ended()  # Ask first, or the last posts could be missed.
            if posts := self._board.read():
                watch = None
                self._take(posts)
            elif has_ended:
                group.finish(self._barrier())  # This raises the reason why the engine ended.
            elif self.is_awaited:
                ended_call.watch = watch = watch or QuorumWatch(group, self._quorum)
                group.keep_deadline(ended_call)

    def _barrier(self) -> Ticket:
        ticket: Ticket = signal(self._group, Kind.BARRIER, ASYNC)
        return ticket

    def _reworded(self, error: RankLostError) -> RankLostError:
        self._group.wait(ticket := self._barrier())
        if ticket.status is not Status.RANK_LOST:
            return error
        roster = self._group.roster
        return RankLostError(
            f"{roster.name_self()} cannot go on training: {roster.name(ticket.lost_ranks)} has "
            "exited, or has discarded its optimizer. Have every rank call optimizer.join() after "
            "its last step."
        )

    def _take(self, posts: list[tuple[int, StepRequest | Report]]) -> None:
        quorum = self._quorum
        for rank, post in posts:
            if isinstance(post, Report):
                self._compare(rank, post)
            elif objection := quorum.objection(rank, post.offer):
                if rank == self._rank:
                    self._tell(answers=True, refusal=MismatchError(objection))
            else:
                quorum.take(rank, post)
                if rank == self._rank:
                    self._after_own_request(post)
        if due := quorum.take_due():
            update = self._combine(self._rank in due)
            answers = self._rank in due and self._rank not in quorum.away
            if update or answers:
                self._tell(update, answers, checks=bool(update and update.check_replicas))
        if rested := quorum.take_rested():
            self._policy.schedule.restart()  # Programs may change replicas after a flush or join.
            # Check now as well, since a join copies one replica and would hide any difference.
            checks = not quorum.away and quorum.updates > self._updates_at_rest
            checks &= self._policy.may_check(self._group)
            if checks:
                self._updates_at_rest = quorum.updates
            if self._rank in rested:
                self._tell(answers=True, checks=checks)

    def _tell(
        self,
        update: Update | None = None,
        answers: bool = False,
        checks: bool = False,
        refusal: Exception | None = None,
    ) -> None:
        if answers:
            self.window, self.is_awaited = Window(), False
        self._checks += checks
        counts = self._quorum.dropped, self._policy.skipped_steps
        self.news.put(News(*counts, update, self._checks if checks else 0, answers, refusal))

    def _after_own_request(self, request: StepRequest) -> None:
        quorum, rank = self._quorum, self._rank
        drops = quorum.drops_in_a_row[rank]
        ends_unused = drops and request.then is Then.JOIN and rank not in quorum.used
        if (drops >= _DROPS_WORTH_A_NOTICE or ends_unused) and not self._has_told_of_drops:
            self._has_told_of_drops = True
            logger.warning(
                "%s is too slow for max_staleness=%d: %s been dropped, so its data is not being "
                "learnt. Raise max_staleness, or let every rank draw from all of the data.",
                self._group.roster.name_self(),
                quorum.rule.max_staleness,
                f"its last {drops} gradients have" if drops > 1 else "its only gradient has",
            )
        if rank not in quorum.ready and request.then is Then.NOTHING:
            self._tell(answers=True)

    def _combine(self, takes_part: bool) -> Update | None:
        """Collective. First it waits for room in the backlog."""
        while not self.room.acquire(timeout=READING_SECONDS):
            if self._board.is_closed:
                raise RingReduceError(_SHUT_DOWN)
        window, step = self.window if takes_part else Window(), self._quorum.global_step
        if takes_part and window.samples is None and self._policy.how.op is Average:
            window = replace(window, samples=1)  # This leaves idle ranks out of the divisor.
        update = self._policy.update(self._group, self._params, window, step, _UPDATE)
        if update is None:
            self.room.release()
            return None
        self._quorum.updates += 1
        if update.check_replicas:
            self._policy.schedule.checked()
        return update

    def _compare(self, rank: int, report: Report) -> None:
        by_rank = self._reports.setdefault(report.check, {})
        by_rank[rank] = report.fingerprint
        if len(by_rank) == self._group.roster.size:
            in_order = dict(sorted(self._reports.pop(report.check).items()))
            self._policy.compare(self._group, self._params.keys, in_order, report.global_step)
