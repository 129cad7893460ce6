"""Starts a job's ranks, shows their output, keeps the deadlines, and says how the job ended."""

import math
import os
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from ringreduce.launch.plan import SECONDS_BETWEEN_SIGNS_OF_LIFE, LaunchPlan
from ringreduce.launch.rank import protocol
from ringreduce.launch.request.hosts import some
from ringreduce.launch.request.options import LaunchOptions
from ringreduce.launch.supervise.output import Output
from ringreduce.launch.supervise.ranks import VANISHED, Rank, as_exit_status, how_it_ended

_TICK_SECONDS = 0.1
_SECONDS_FOR_THE_CAUSE = 3  # A failed rank and its keeper wait longer than this for us.
_SECONDS_TO_STOP = 2.5
_SECONDS_TO_SAVE = 30  # After SIGTERM, a program may need time to write a checkpoint.
_SECONDS_TO_CLEAR_UP = 20


class Outcome(NamedTuple):
    status: int
    explanation: str = ""
    failed_rank: int | None = None
    was_asked_for: bool = False


class Supervisor:
    def __init__(
        self,
        plan: LaunchPlan,
        options: LaunchOptions,
        on_report: Callable[[int, bytes], bytes] | None = None,
    ) -> None:
        """`on_report` gets the lines from the ranks' report pipes, and returns input for rank 0."""
        self._plan, self._spawner = plan, plan.spawner
        self._spawner.feeds_input = on_report is not None
        self._verbose = options.verbose
        self._on_report = on_report
        self._output = Output(options, plan.cluster.ranks)
        self._ranks = [Rank(number) for number in range(plan.cluster.ranks)]
        self._failures: list[Rank] = []
        self._first_stopped = ""
        self._signals: list[int] = []
        self._outcome: Outcome | None = None
        self._warned_of: set[str | None] = set()
        # This counts only time spent listening, so being suspended or blocked uses up no deadline.
        self._clock = 0.0
        self._stop_at = self._kill_at = math.inf

    def pass_on(self, number: int, _: object = None) -> None:
        """Queue a signal for the ranks. This is safe to use as a signal handler."""
        self._signals.append(number)

    def run(self) -> Outcome:
        with self._spawner as spawner:
            try:
                for rank in self._ranks:
                    spawner.start(rank.number)
                self._follow()
            except BaseException:
                # This process cannot go on, as after Ctrl-C in a notebook or with a closed pipe.
                spawner.send_signal(signal.SIGTERM)
                spawner.wait(_SECONDS_TO_STOP)
                spawner.kill()
                raise
        self._output.close()
        return self._conclude()

    def _follow(self) -> None:
        while self._spawner.status() is None:
            before = time.monotonic()
            self._listen(_TICK_SECONDS)
            self._keep_deadlines(min(time.monotonic() - before, 2 * _TICK_SECONDS))
        while self._listen(0):
            pass

    def _listen(self, seconds: float) -> bool:
        heard = self._spawner.listen(seconds)
        for said, record in heard or ():
            # Once the cause is known, the spawner's account of the end would only bury it.
            is_noise = self._failures or self._outcome or self._spawner.is_noise(said)
            if said and (self._verbose or not is_noise):
                self._output.from_launcher(said)
            if record and record.rank < len(self._ranks):
                self._take_record(self._ranks[record.rank], record.kind, record.data)
        self._output.flush()
        return heard is not None

    def _take_record(self, rank: Rank, kind: bytes, data: bytes) -> None:
        rank.silent_seconds = 0
        if kind == protocol.STARTED:
            rank.host = os.fsdecode(data)
        elif kind in (protocol.STDOUT, protocol.STDERR):
            self._output.from_rank(rank.number, kind == protocol.STDERR, data)
            if kind == protocol.STDERR and not rank.failure:
                rank.add_stderr(data)
        elif kind == protocol.REPORT:
            rank.unread_report += data
            if b"\n" in data:
                *lines, rank.unread_report = rank.unread_report.split(b"\n")
                for line in lines:
                    self._take_report(rank, bytes(line))
        elif kind in (protocol.ENDED, protocol.STOPPED):
            rank.has_ended = True
            if kind == protocol.ENDED:
                self._note_status(rank, int(data) or VANISHED * bool(rank.in_job))
            elif int(data):
                self._first_stopped = self._first_stopped or (
                    f" The first rank to be stopped was {rank.number} on {rank.host}, which "
                    f"{how_it_ended(int(data))}."
                )

    def _take_report(self, rank: Rank, line: bytes) -> None:
        word, _, status = line.partition(b" ")
        if word == protocol.FAILED:
            self._note_status(rank, int(status))
        elif word in (protocol.JOINED, protocol.LEFT):
            rank.in_job = word == protocol.JOINED
        elif self._on_report:
            self._spawner.feed(self._on_report(rank.number, line))

    def _note_status(self, rank: Rank, status: int) -> None:
        if status and not rank.failure and not self._outcome:
            rank.failure = status
            self._failures.append(rank)
            # The rank that this one has lost may be about to report the real cause.
            wait = _SECONDS_FOR_THE_CAUSE if rank.has_lost_a_rank() else 0
            self._stop_at = min(self._stop_at, self._clock + wait)

    def _keep_deadlines(self, elapsed: float) -> None:
        self._clock += elapsed
        while self._signals:
            self._on_signal(self._signals.pop(0))
        if self._clock >= self._kill_at:
            self._spawner.kill()
        if self._outcome:
            return
        is_settled = all(each.failure or each.in_job is False for each in self._ranks)
        if self._clock >= self._stop_at or (self._failures and is_settled):
            self._stop(self._blame())
        elif all(rank.has_ended for rank in self._ranks):
            if self._stop_at == math.inf:
                self._stop_at = self._clock + _SECONDS_TO_CLEAR_UP
                self._spawner.all_ranks_ended()
        elif 0 < self._plan.start_timeout <= self._clock and (late := self._unstarted()):
            advice = "Check the firewall and the links' MTU, or raise --start-timeout."
            limit = self._plan.start_timeout
            self._stop(Outcome(1, f"no rank started on {late} within {limit:g} s. {advice}"))
        elif not self._plan.cluster.is_local:
            self._watch_hosts(elapsed)

    def _watch_hosts(self, elapsed: float) -> None:
        """A host that loses power or its link says nothing, and mpiexec waits for it for ever."""
        silence: dict[str | None, float] = {}
        for rank in self._ranks:
            if rank.host and not rank.has_ended:
                rank.silent_seconds += elapsed
                silence[rank.host] = min(silence.get(rank.host, math.inf), rank.silent_seconds)
        settings = self._plan.settings
        for host, seconds in silence.items():
            # With this margin, ranks that wait for the host can first say what for.
            overdue = seconds - 2 * SECONDS_BETWEEN_SIGNS_OF_LIFE
            text = f"nothing has come from host {host} for {seconds:.0f} s. Check that it is up."
            if 0 < settings.timeout <= overdue:
                self._stop(Outcome(1, f"{text} RINGREDUCE_TIMEOUT sets this deadline."))
                return
            if 0 < settings.stall_warning <= overdue and host not in self._warned_of:
                self._warned_of.add(host)
                self._output.say(text)

    def _unstarted(self) -> str:
        names = (host.name for host in self._plan.cluster.hosts for _ in range(host.slots))
        late = (name for name, rank in zip(names, self._ranks, strict=True) if not rank.host)
        return some(list(dict.fromkeys(late)))

    def _on_signal(self, number: int) -> None:
        if number in (signal.SIGUSR1, signal.SIGUSR2):
            self._spawner.send_signal(number)
        elif self._outcome:
            self._kill_at = min(self._kill_at, self._clock + _SECONDS_TO_STOP)
        else:
            text = f"stopped by {signal.Signals(number).name}"
            stopped = Outcome(128 + number, text, was_asked_for=True)
            self._outcome = self._blame() if self._failures else stopped
            patience = _SECONDS_TO_SAVE if number == signal.SIGTERM else _SECONDS_TO_STOP
            self._kill_at = self._clock + patience
            self._spawner.send_signal(number)

    def _stop(self, outcome: Outcome) -> None:
        self._outcome, self._kill_at = outcome, self._clock + _SECONDS_TO_STOP
        self._spawner.send_signal(signal.SIGTERM)

    def _blame(self) -> Outcome:
        if not self._failures:  # All ranks have ended, but the spawner has not.
            return Outcome(int(bool(self._first_stopped)), self._first_stopped.strip())
        first = next((r for r in self._failures if not r.follows_another()), self._failures[0])
        return Outcome(first.exit_status, first.describe_failure(), first.number)

    def _conclude(self) -> Outcome:
        outcome = self._outcome or (self._blame() if self._failures else self._as_spawner_has_it())
        if outcome.status and not outcome.was_asked_for:
            unheard = {rank.host for rank in self._ranks if not rank.has_ended}
            if cause := self._plan.cluster.likely_cause(unheard):
                return outcome._replace(explanation=f"{outcome.explanation}\n{cause}")
        return outcome

    def _as_spawner_has_it(self) -> Outcome:
        status = self._spawner.status() or 0
        unfinished = [rank.number for rank in self._ranks if not rank.has_ended]
        if not status and not unfinished and not self._first_stopped:
            return Outcome(0)
        text = f"{self._spawner.NAME} {how_it_ended(status)}"
        if late := self._unstarted():
            text += f" before any rank had started on {late}"
        elif not status and unfinished:
            text += f" before the end of rank {some(unfinished)}"
        text += f"; see its messages above.{self._first_stopped}"
        return Outcome(as_exit_status(status) or 1, text)
