"""Decides which workers form each job. core/bootstrap/tcp/wire.py has the words that it uses.

It knows nothing of how workers are started, and does no waiting: its owner reports what happens,
and calls `advance` often. Times are in the seconds of the owner's clock.
"""

import enum
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ringreduce.core.bootstrap.tcp import wire
from ringreduce.core.process.ending import start_limits
from ringreduce.core.settings import Settings
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.request.hosts import some
from ringreduce.launch.request.options import ElasticOptions

_SECONDS_TO_GATHER_NEWCOMERS = 5  # Those that start together then cost only one reset.
_SECONDS_AFTER_A_STALL = 10  # The rank that is missing has had the whole deadline already.
_SECONDS_FOR_THE_CAUSE = 1
_MOST_FAILURES_WITHOUT_LOSS = 3


class Phase(enum.Enum):
    STARTING = enum.auto()  # A newcomer is in this phase until it enters elastic.run.
    WAITING = enum.auto()  # It has asked for a job.
    IN_JOB = enum.auto()
    GONE = enum.auto()


@dataclass(eq=False)
class Worker:
    number: int
    host: str
    tell: Callable[..., None]
    has_state: bool = True  # The first workers begin with one, and newcomers are sent it.
    phase: Phase = Phase.STARTING
    commit: list[int] | None = None  # It is None while the worker waits in init().
    waiting_since: float = 0
    attendee: Any = None
    has_finished: bool = False
    must_leave: bool = False
    why_gone: str = ""
    gone_since: float = 0

    def __str__(self) -> str:
        return f"worker {self.number} on {self.host}"


class Coordinator:
    """`advance` raises a LaunchError if the job must end.

    Args:
        address_of: gives the address of a host's workers.
        evict: must end a worker that the job has given up.
    """

    def __init__(
        self,
        options: ElasticOptions,
        settings: Settings,
        say: Callable[[str], None],
        address_of: Callable[[str], str],
        evict: Callable[[Worker], None],
    ) -> None:
        self._options, self._settings, self._least = options, settings, options.least or 1
        self._say, self._address_of, self._evict = say, address_of, evict
        self.workers: list[Worker] = []  # These are alive.
        self.members: list[Worker] = []  # These are the latest job's, by rank.
        self.is_training = self.has_finished = False
        self._now = 0.0
        self._job_number = self._resets = self._failures_without_loss = 0
        self._is_broken = self._has_asked_for_change = self._has_synced = False
        self._error = ""
        self._late_since = self._short_since = self._deadline = self._report_by = math.inf
        self._has_warned = self._has_quitter = self._is_news = self._has_stalled = False
        self._last_commit: list[int] = []
        self._reported: list[Worker] = []  # These are the members that the user knows of.
        self._where = ""

    @property
    def wants_workers(self) -> bool:
        """Once members end, newcomers are needed only if the rest ask for another job."""
        if self.members and self._is_at_reset_limit():
            return False
        if self._in(Phase.WAITING, self.members):
            return True
        if not self.members:  # A command that never calls init() runs only once in each slot.
            return not self._has_quitter
        return not self.has_finished and not self._in(Phase.GONE, self.members)

    @property
    def is_over(self) -> bool:
        has_begun = bool(self.members) or self._has_quitter
        return has_begun and not any(each.has_state for each in self.workers)

    def will_report(self, worker: Worker) -> bool:
        """Will the line about the next job say that this worker has gone?"""
        return worker in self._reported and not self.has_finished

    def add(self, worker: Worker) -> None:
        worker.has_state = not self.members
        self.workers.append(worker)

    def place_for(self, worker: Worker) -> tuple[int, list[str]]:
        """Return a guess at its rank, and at the host of each rank."""
        return self.workers.index(worker), [each.host for each in self.workers]

    def remove(self, worker: Worker, why: str, has_left_in_order: bool = False) -> None:
        """The worker has ended. Call this again if the cause becomes known only later."""
        worker.why_gone = worker.why_gone or why
        self._has_quitter |= has_left_in_order
        if worker.phase is not Phase.GONE:
            was_in_job, worker.phase = worker.phase is Phase.IN_JOB, Phase.GONE
            self.workers.remove(worker)
            worker.gone_since = self._now
            # One that leaves in order lets the others complete what they have begun together.
            if was_in_job and (not has_left_in_order or any(m.has_finished for m in self.members)):
                self._break(f"{worker} {why or 'has died'}")

    def hear(self, worker: Worker, word: str, *details: Any) -> None:
        is_current = worker.phase is Phase.IN_JOB and details[:1] == (self._job_number,)
        if worker.phase is Phase.GONE:
            return
        if word == wire.READY:
            self._take_request(worker, *details)
        elif word == wire.TRAINING and worker.has_state:
            self.is_training, self.has_finished = True, False
        elif word == wire.LISTENING and is_current and not self._is_broken:
            worker.attendee = details[1]
            if all(entries := [each.attendee for each in self.members]):
                salt = secrets.token_hex()
                for rank, member in enumerate(self.members):
                    member.tell(wire.FORMED, rank, entries, salt)
        elif word == wire.SYNCED and is_current:
            worker.has_state = self._has_synced = True
            if worker is self.members[0] and self._is_news:
                self._is_news = False
                self._where, self._report_by = details[1], self._now + _SECONDS_FOR_THE_CAUSE
        elif word == wire.FINISHED and is_current and not self._is_broken:
            worker.has_finished = True
            if gone := self._in(Phase.GONE, self.members):
                self._break(f"{gone[0]} {gone[0].why_gone}")
            elif all(each.has_finished for each in self.members):
                self._finish()

    def advance(self, now: float, expects_more: bool = False) -> None:
        """If it `expects_more` workers at the start, the first job waits for them."""
        self._now = now
        self._report_change()
        for worker in self._in(Phase.WAITING):
            if worker.commit is None and self.is_training:
                worker.phase, worker.has_state = Phase.STARTING, False
                worker.tell(wire.ALONE, *self.place_for(worker))
            elif worker.must_leave and not worker.has_state:
                self._dismiss(worker)
        ready = [w for w in self._in(Phase.WAITING) if (w.commit is not None) == self.is_training]
        awaited = self._in(Phase.IN_JOB) if self.members else self._in(Phase.STARTING)
        if not awaited:
            self._late_since = self._deadline = math.inf
            if not expects_more and not self.is_over:
                self._form(ready)
        elif any(each.has_state for each in ready):
            self._wait_for(awaited)
        elif self.is_training and not self._has_asked_for_change and self._is_change_due(ready):
            self._has_asked_for_change = True
            for member in awaited:
                member.tell(wire.CHANGE)

    def _in(self, phase: Phase, among: list[Worker] | None = None) -> list[Worker]:
        return [each for each in (self.workers if among is None else among) if each.phase is phase]

    def _take_request(
        self, worker: Worker, commit: list[int] | None, error: str | None, is_stall: bool
    ) -> None:
        was_in_job, worker.phase = worker.phase is Phase.IN_JOB, Phase.WAITING
        worker.commit, worker.waiting_since = commit, self._now
        if commit is not None:
            worker.has_state = commit != wire.NO_COMMIT
        if was_in_job and error and not self._is_broken:
            self._error = f"{worker} got {error}"
            self._break(f"{worker} has left the job, which had failed there")
        elif was_in_job and any(each.has_finished for each in self.members):
            self._break(f"{worker} has left the job")
        if was_in_job and is_stall:
            self._has_stalled = True
            seconds = min(_SECONDS_AFTER_A_STALL, self._settings.timeout)
            self._deadline = min(self._deadline, self._now + seconds)

    def _break(self, reason: str) -> None:
        if not self._is_broken:
            self._is_broken = True
            for member in self._in(Phase.IN_JOB):
                member.tell(wire.BROKEN, reason)

    def _finish(self) -> None:
        self._report_by = min(self._report_by, self._now) if self._where else math.inf
        self._report_change()
        self.is_training, self.has_finished = False, True
        for member in self.members:
            member.has_finished = False
            member.tell(wire.DONE)

    def _wait_for(self, late: list[Worker]) -> None:
        """A member notices that a job has ended only at its next collective, which may be far."""
        warning, timeout = start_limits(self._settings)
        if self._late_since == math.inf:
            self._late_since, self._has_warned = self._now, False
            self._deadline = min(self._deadline, self._now + (timeout or math.inf))
        waited, call = self._now - self._late_since, "a collective" if self.members else "init()"
        if self._now >= self._deadline:
            for worker in late:
                self.remove(worker, f"did not get to {call} by the deadline")
                self._evict(worker)
        elif 0 < warning <= waited and not self._has_warned:
            self._has_warned = True
            self._say(f"the job has waited {waited:.0f} s for {some(late)} to get to {call}")

    def _is_at_reset_limit(self) -> bool:
        return self._options.reset_limit is not None and self._resets >= self._options.reset_limit

    def _is_change_due(self, newcomers: list[Worker]) -> bool:
        if not self._has_synced or self._is_at_reset_limit():
            return False
        if leaving := [each for each in self.members if each.must_leave]:
            return bool(newcomers) or len(leaving) < len(self.members)
        waited = self._now - min((each.waiting_since for each in newcomers), default=math.inf)
        return waited >= (_SECONDS_TO_GATHER_NEWCOMERS if self._in(Phase.STARTING) else 0)

    def _form(self, ready: list[Worker]) -> None:
        newest = max((each.commit or [] for each in ready), default=[])
        holders = [each for each in ready if (each.commit or []) == newest]
        # Workers that must leave stay until another has their state.
        if any(not each.must_leave for each in holders):
            for worker in [each for each in ready if each.must_leave]:
                self._dismiss(worker)
        ready = self._in(Phase.WAITING, ready)
        if not self._has_enough(ready) or not (ready := self._after_checks(ready)):
            return
        ranks = {worker: rank for rank, worker in enumerate(self.members)}
        ready.sort(key=lambda each: (each not in holders, ranks.get(each, math.inf), each.number))
        # While the state is handed over, one leaving worker is enough if room is short.
        room = max(2, self._options.most or len(ready))
        kept = [ready[0], *sorted(ready[1:], key=lambda each: each.must_leave)][:room]
        for worker in [each for each in ready if each.must_leave and each not in kept]:
            self._dismiss(worker)
        ready = [each for each in ready if each in kept]
        hosts = list(dict.fromkeys(each.host for each in ready))
        ready.sort(key=lambda each: hosts.index(each.host))
        if self.members and not self._has_synced and ready[0] is not self.members[0]:
            self._say(
                f"rank 0 was lost before it had shared its state, so training starts from that of "
                f"{ready[0]}. If only rank 0 loads the checkpoint, start the job again."
            )
        self._is_news = bool(self.members)
        self._resets += self._is_news
        self._reported, self.members = self._reported or ready, ready
        self._job_number += 1
        self._error = self._error if self._failures_without_loss else ""
        self._is_broken = self._has_asked_for_change = self._has_stalled = False
        for worker in ready:
            worker.phase, worker.attendee, worker.has_finished = Phase.IN_JOB, None, False
            worker.has_state |= not self.is_training
            address = self._address_of(worker.host)
            worker.tell(wire.INVITED, self._job_number, address, len(hosts) == 1)

    def _has_enough(self, ready: list[Worker]) -> bool:
        if len(ready) >= self._least:
            self._short_since = math.inf
            return True
        timeout, lost = self._options.timeout, self._news(self._in(Phase.GONE, self._reported), [])
        shortage = f"the job has {len(ready)} of the {self._least} workers that --min-np asks for"
        if self._short_since == math.inf and all(each.why_gone for each in self._gone()):
            self._short_since = self._now
            self._say(f"{lost}{'; ' * bool(lost)}{shortage}, and waits {timeout:g} s for more")
        if self._now - self._short_since >= timeout:
            raise LaunchError(
                f"{shortage}, and no more came within {timeout:g} s. Add hosts, or see "
                "--elastic-timeout and --blacklist-cooldown-range."
            )
        return False

    def _after_checks(self, ready: list[Worker]) -> list[Worker]:
        """Return the workers for another job, unless the jobs have failed too often."""
        if self.members and self._is_at_reset_limit():
            raise LaunchError(
                f"the job has been reset {self._resets} times, which is the --reset-limit, and "
                f"needs another: {self._news(self._gone(), []) or self._error}"
            )
        is_unexplained = self._is_broken and not self._in(Phase.GONE, self.members)
        if is_unexplained and self._has_stalled:
            raise LaunchError(
                f"{self._error}\nEvery worker is alive, so another job would stall too. With an "
                "ElasticSampler, call state.commit() right after the loop over the batches."
            )
        newest = max(each.commit or [] for each in ready)[1:]
        earlier = self._failures_without_loss if newest == self._last_commit else 0
        self._failures_without_loss, self._last_commit = (earlier + 1) * is_unexplained, newest
        if self._failures_without_loss < _MOST_FAILURES_WITHOUT_LOSS:
            return ready
        if all(each.has_state for each in self.members):
            raise LaunchError(
                f"the job has failed {_MOST_FAILURES_WITHOUT_LOSS} times in a row with no commit "
                f"between, although no worker was lost. The last time, {self._error}"
            )
        for worker in [each for each in self.members if not each.has_state]:
            self.remove(worker, why := f"could not join: {self._error}")
            self._say(f"{worker} {why}")
            self._evict(worker)
        return []

    def _dismiss(self, worker: Worker) -> None:
        worker.tell(wire.DISMISSED)
        self.remove(worker, "left, since its slot is no longer listed")

    def _gone(self) -> list[Worker]:
        return self._in(Phase.GONE, self._reported)

    def _news(self, gone: list[Worker], new: list[Worker]) -> str:
        news = [f"{each} {each.why_gone or 'has died'}" for each in gone]
        return "; ".join([*news, *[f"{some(new)} joined"] * bool(new)])

    def _report_change(self) -> None:
        gone = [each for each in self._reported if each not in self.members]
        if self._where and (self._now >= self._report_by or all(each.why_gone for each in gone)):
            new = [each for each in self.members if each not in self._reported]
            news, size = self._news(gone, new) or self._error or "a reset", len(self.members)
            ranks = f"{size} rank{'s' * (size > 1)}"
            self._say(f"{news.rstrip('.')}; going on with {ranks} from {self._where}")
            self._reported, self._where = self.members, ""
