"""Starts a job's ranks, shows their output, keeps the deadlines, and says how the job ended."""

import math
import os
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from ringreduce.launch.plan import LaunchPlan
from ringreduce.launch.rank import protocol
from ringreduce.launch.rank.signals import STOPPING
from ringreduce.launch.request.hosts import some
from ringreduce.launch.request.options import LaunchOptions
from ringreduce.launch.supervise.lookout import Lookout
from ringreduce.launch.supervise.output import Output
from ringreduce.launch.supervise.ranks import VANISHED, Rank, Stage, as_exit_status, how_it_ended

_TICK_SECONDS = 0.1
_SECONDS_FOR_THE_CAUSE = 3  # A failed rank and its keeper wait longer than this for us.
_SECONDS_TO_STOP = 2.5
_SECONDS_TO_CLEAR_UP = 20
_SECONDS_OF_SILENT_GRACE = 5
_STAGES = {
    protocol.ARRIVING: Stage.ARRIVING,
    protocol.JOINED: Stage.JOINED,
    protocol.LEFT: Stage.LEFT,
    protocol.EXITING: Stage.EXITING,
}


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
        output: Output | None = None,
    ) -> None:
        """`on_report` gets the lines from the ranks' report pipes, and returns input for rank 0."""
        self._plan, self._spawner = plan, plan.spawner
        self._spawner.feeds_input = on_report is not None
        self._verbose, self._grace_period = options.verbose, options.grace_period
        self._on_report = on_report
        self._output = output or Output(options, plan.cluster.ranks)
        self._ranks = [Rank(number) for number in range(plan.cluster.ranks)]
        self._failures: list[Rank] = []
        self._first_stopped = ""
        self._signals: list[int] = []
        self.was_told_to_stop = False
        self._outcome: Outcome | None = None
        self._lookout = Lookout(plan, self._ranks, self._output.say)
        # This counts only time spent listening, so being suspended or blocked uses up no deadline.
        self._clock = 0.0
        self._stop_at = self._kill_at = self._grace_ends_at = self._explain_at = math.inf

    def pass_on(self, number: int, _: object = None) -> None:
        """Queue a signal for the ranks. This is safe to use as a signal handler."""
        self._signals.append(number)
        if number in STOPPING:
            self.was_told_to_stop = True
            self._output.outlast_the_console()

    def run(self) -> Outcome:
        with self._spawner as spawner:
            try:
                self._start()
                self._follow()
            except BaseException:
                # This process cannot go on, as after Ctrl-C in a notebook or with a closed pipe.
                spawner.stop()
                spawner.wait(_SECONDS_TO_STOP)
                spawner.kill()
                raise
        self._output.close()
        return self._conclude()

    def _start(self) -> None:
        for rank in self._ranks:
            self._spawner.start(rank.number)

    def _is_over(self) -> bool:
        return self._spawner.has_ended()

    def _alarms(self) -> list[int]:
        """Return other descriptors that need attention as soon as they can be read."""
        return []

    def _follow(self) -> None:
        while not self._is_over():
            before = time.monotonic()
            self._listen(_TICK_SECONDS)
            self._keep_deadlines(min(time.monotonic() - before, 2 * _TICK_SECONDS))
        while self._listen(0):
            pass

    def _listen(self, seconds: float) -> bool:
        heard = self._spawner.listen(seconds, self._alarms())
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
        if (kind, data) != (protocol.ALIVE, protocol.FROZEN):
            rank.frozen_seconds = 0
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
        elif kind in (protocol.ENDED, protocol.STOPPED) and not rank.has_ended:
            rank.has_ended, rank.has_ended_well = True, (kind, data) == (protocol.ENDED, b"0")
            self._take_end(rank, int(data), was_stopped=kind == protocol.STOPPED)

    def _take_end(self, rank: Rank, status: int, was_stopped: bool) -> None:
        if not was_stopped:
            self._note_status(rank, status or VANISHED * (rank.stage is Stage.JOINED))
        elif self._grace_ends_at < math.inf:  # It got the signal directly, as from systemd.
            self._note_status(rank, status)
        elif status:
            self._first_stopped = self._first_stopped or (
                f" The first rank to be stopped was {rank.number} on {rank.host}, which "
                f"{how_it_ended(status)}."
            )
            self._stop_soon()

    def _take_report(self, rank: Rank, line: bytes) -> None:
        word, _, status = line.partition(b" ")
        if word in _STAGES:
            rank.stage = _STAGES[word]
            self._note_status(rank, int(status) if word == protocol.EXITING else 0)
        elif self._on_report:
            self._spawner.feed(self._on_report(rank.number, line))

    def _note_status(self, rank: Rank, status: int) -> None:
        if not status or rank.failure:
            return
        rank.failure = status
        if not self._outcome:
            self._failures.append(rank)
            # The rank that this one has lost may be about to report the real cause.
            self._stop_soon(_SECONDS_FOR_THE_CAUSE if rank.has_lost_a_rank() else 0)

    def _stop_soon(self, seconds: float = _SECONDS_FOR_THE_CAUSE) -> None:
        self._stop_at = min(self._stop_at, self._clock + seconds)

    def _keep_deadlines(self, elapsed: float) -> None:
        self._clock += elapsed
        signals, self._signals = self._signals, []
        for number in dict.fromkeys(signals):  # `timeout` sends its signal to us and to our group.
            self._on_signal(number)
        if self._clock >= self._kill_at:
            self._spawner.kill()
        if self._outcome:
            if self._kill_at == math.inf:
                self._keep_grace_period(self._outcome)
            return
        self._watch(elapsed)

    def _watch(self, elapsed: float) -> None:
        """Look for a reason to end a job that nothing has ended yet."""
        if self._spawner.failure():
            self._stop_soon()
        is_settled = all(r.failure or r.stage in (Stage.LEFT, Stage.EXITING) for r in self._ranks)
        if self._clock >= self._stop_at or (self._failures and is_settled):
            self._stop(self._blame())
        elif all(rank.has_ended for rank in self._ranks):
            if self._stop_at == math.inf:
                self._stop_soon(_SECONDS_TO_CLEAR_UP)
                self._spawner.all_ranks_ended()
        elif problem := self._lookout.problem(elapsed):
            self._stop(Outcome(1, problem))

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGTSTP:  # The ranks are not in the terminal's process group.
            self._spawner.pass_on(number)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._spawner.pass_on(signal.SIGCONT)
        elif number in (signal.SIGUSR1, signal.SIGUSR2):
            if not self._spawner.pass_on(number):
                self._spawner.send_signal(number)
        elif self._outcome:
            if number == signal.SIGINT and self._grace_ends_at < math.inf:
                self._kill_ranks(self._outcome, "the ranks were ended by another SIGINT")
        elif self._failures:
            self._stop(self._blame())
        else:
            text = f"stopped by {signal.Signals(number).name}"
            self._outcome = Outcome(128 + number, text, was_asked_for=True)
            if self._spawner.pass_on(number):
                self._grace_ends_at, self._stop_at = self._clock + self._grace_period, math.inf
                self._explain_at = self._clock + _SECONDS_OF_SILENT_GRACE
            else:
                self._stop(self._outcome)

    def _keep_grace_period(self, outcome: Outcome) -> None:
        # A rank that waits in init() has nothing to save, and may be unable to handle a signal.
        busy = [r for r in self._ranks if not r.is_done and r.stage is not Stage.ARRIVING]
        # If all have ended well, they may still be finalizing MPI, or have wrappers at work.
        has_failed = any(rank.failure or rank.stage is Stage.ARRIVING for rank in self._ranks)
        is_over = all(rank.has_ended for rank in self._ranks) or (has_failed and not busy)
        late = some([rank.number for rank in busy or self._ranks if not rank.has_ended])
        limit = f"the --grace-period of {self._grace_period:g} s"
        if is_over or self._clock >= self._stop_at:
            self._stop(outcome)
        elif self._clock >= self._grace_ends_at:
            self._kill_ranks(outcome, f"rank {late} did not end within {limit}")
        elif self._clock >= self._explain_at:
            self._explain_at = math.inf
            self._output.say(f"waiting for rank {late}, for {limit}. Ctrl-C ends the wait.")

    def _kill_ranks(self, outcome: Outcome, reason: str) -> None:
        """Do this well before the spawner's SIGTERM, which would run their handlers again."""
        self._outcome = outcome._replace(explanation=f"{outcome.explanation}; {reason}")
        self._grace_ends_at = self._explain_at = math.inf
        self._spawner.pass_on(signal.SIGKILL)
        self._stop_soon()

    def _stop(self, outcome: Outcome) -> None:
        self._outcome, self._kill_at = outcome, self._clock + _SECONDS_TO_STOP
        self._grace_ends_at = math.inf
        self._spawner.stop()

    def _blame(self) -> Outcome:
        if self._failures:
            first = next((r for r in self._failures if not r.follows_another()), self._failures[0])
            return Outcome(first.exit_status, first.describe_failure(), first.number)
        if self._spawner.failure():
            return self._as_spawner_has_it()
        return Outcome(int(bool(self._first_stopped)), self._first_stopped.strip())

    def _conclude(self) -> Outcome:
        outcome = self._outcome or (self._blame() if self._failures else self._as_spawner_has_it())
        if outcome.status and not outcome.was_asked_for:
            unheard = {rank.host for rank in self._ranks if not rank.has_ended}
            if cause := self._plan.cluster.likely_cause(unheard):
                return outcome._replace(explanation=f"{outcome.explanation}\n{cause}")
        return outcome

    def _as_spawner_has_it(self) -> Outcome:
        status = self._spawner.failure()
        unfinished = [rank.number for rank in self._ranks if not rank.has_ended]
        if not status and not unfinished and not self._first_stopped:
            return Outcome(0)
        if desertion := self._lookout.desertion():  # Open MPI may notice that before we do.
            return Outcome(1, desertion)
        text = f"{self._spawner.name} {how_it_ended(status)}"
        if late := self._lookout.unstarted_hosts():
            text += f" before any rank had started on {late}"
        elif not status and unfinished:
            text += f" before the end of rank {some(unfinished)}"
        text += f"; see its messages above.{self._first_stopped}"
        return Outcome(as_exit_status(status) or 1, text)
