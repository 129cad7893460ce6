"""Calls the training function again in each new job, until it has returned on all ranks."""

import functools
import traceback
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from ringreduce.core.bootstrap.start import enrol
from ringreduce.core.bootstrap.tcp import wire
from ringreduce.core.collectives.objects import gather_objects
from ringreduce.core.collectives.submit import signal
from ringreduce.core.errors import HostsUpdatedInterrupt, MismatchError, RingReduceError
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.world import world
from ringreduce.core.process.invitation import is_elastic
from ringreduce.core.terms import Terms
from ringreduce.elastic.state import State, agree
from ringreduce.job import lifecycle
from ringreduce.training import joining
from ringreduce.training.shards.shards import make_whole

_P = ParamSpec("_P")
_T = TypeVar("_T")
_S = TypeVar("_S", bound=State)

_MOST_ATTEMPTS = 3


def run(func: Callable[Concatenate[_S, _P], _T]) -> Callable[Concatenate[_S, _P], _T]:
    """Decorate `func(state, ...)`, which trains from wherever the state says.

    Every rank first gets rank 0's state. When a worker is lost, the others go back to the last
    commit, form a new job, and call `func` again. Workers join and leave at a commit.
    """

    @functools.wraps(func)
    def elastic(state: _S, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        if not isinstance(state, State):
            raise TypeError(
                f"the first argument must be an elastic state, not {type(state).__name__}"
            )
        call = functools.partial(func, state, *args, **kwargs)
        if not is_elastic():
            return _run_in_fixed_job(state, call)
        return _Worker(state, getattr(func, "__qualname__", "")).run(call)

    return elastic


def _run_in_fixed_job(state: State, call: Callable[[], _T]) -> _T:
    """No worker comes or goes, but a program may raise HorovodInternalError to go back."""
    failed_at: list[int] = []
    while True:
        try:
            state._sync_only()
            state.save()
            return call()
        except HostsUpdatedInterrupt:
            pass
        except RingReduceError as error:
            failed_at.append(state._commits)
            has_failed = lifecycle.current_job().failure or type(error) is not RingReduceError
            if has_failed or failed_at.count(state._commits) == _MOST_ATTEMPTS:
                raise
            state.restore()
            joining.start_afresh()
        state.on_reset()


class _Worker:
    def __init__(self, state: State, name: str) -> None:
        self._state, self._name = state, name
        self._job = job = lifecycle.current_job()
        self._settings = job.world.settings
        self._enrolment = enrol(self._settings)
        # What the function makes, it makes again in each job. Only these are carried over.
        self._sets, self._optimizers = job.process_sets(), job.identities.made.copy()
        self._synced_in = 0  # the number of the last job that has given this worker the state

    def run(self, call: Callable[[], _T]) -> _T:
        self._enrolment.say(wire.TRAINING)
        self._state._is_running = self._enrolment.rolls_back = True
        try:
            if self._enrolment.is_newcomer:
                self._reset(None)
            return self._run_until_finished(call)
        finally:
            self._state._is_running = self._enrolment.rolls_back = False

    def _run_until_finished(self, call: Callable[[], _T]) -> _T:
        is_new_job = self._enrolment.is_newcomer
        while True:
            try:
                self._begin(is_new_job)
                result = call()
                self._finish()
                return result
            except HostsUpdatedInterrupt:
                self._reset(None)
            except Exception as error:
                # Frameworks wrap our errors in their own. An error of the program's comes again.
                is_ours = isinstance(error, RingReduceError) and not isinstance(
                    error, MismatchError
                )
                if not is_ours and not self._job.has_ended():
                    raise
                traceback.clear_frames(error.__traceback__)  # They hold a step's activations.
                self._reset(error)
            is_new_job = True

    def _begin(self, is_new_job: bool) -> None:
        state = self._state
        if not is_new_job:  # The program may have changed it, as by loading a checkpoint.
            state.save()
        own = self._name, [each._asked_for for each in self._sets], state._commits
        everyone = gather_objects(world(), own, "the start of elastic.run")
        self._check_alike([(name, len(sets)) for name, sets, _ in everyone])
        if is_new_job:
            for process_set, ranks in zip(self._sets, everyone[0][1], strict=True):
                process_set._asked_for = ranks
                self._job.add(process_set)
            state.on_reset()
        state._sync_only()
        state.save()
        state._commits, self._synced_in = everyone[0][2], self._enrolment.job_number
        self._enrolment.is_newcomer = False
        step = state._global_step()
        where = f"commit {state._commits}" if step is None else f"global step {step}"
        self._enrolment.say(wire.SYNCED, self._synced_in, where)

    def _check_alike(self, everyone: list[tuple[str, int]]) -> None:
        if odd := [rank for rank, each in enumerate(everyone) if each != everyone[0]]:
            (name, sets), (first_name, first_sets) = everyone[odd[0]], everyone[0]
            raise MismatchError(
                f"Mismatched elastic functions: {world().roster.name(odd)} runs {name} with {sets} "
                f"process sets, and rank 0 runs {first_name} with {first_sets}. A new worker "
                "starts the script from the top, so put all training into one elastic function."
            )

    def _finish(self) -> None:
        self._state._wait_for_work()
        # A rank that waits here is named in the stall warnings of those that still train.
        signal(world(), Kind.BARRIER, terms=Terms("the end of elastic.run"))
        agree([False, False])
        self._enrolment.finish()

    def _reset(self, error: Exception | None) -> None:
        """Leave the job and open the next. After an error, go back to the last commit."""
        state, enrolment = self._state, self._enrolment
        if error is None:
            try:
                if not enrolment.is_newcomer:  # Its state is about to be replaced.
                    make_whole()
                lifecycle.shutdown()
            except RingReduceError as failure:
                error = failure
        if error is not None:
            self._job.abandon(str(error) or type(error).__name__)
            state._forget_work()
            lifecycle.give_up_job(error)
        commit = [self._synced_in, state._global_step() or 0, state._commits]
        commit = wire.NO_COMMIT if enrolment.is_newcomer else commit
        enrolment.ask_for_job(commit, error)
        self._job = lifecycle.open_next_job(self._settings, commit)
        self._job.identities.carry_on_from(self._optimizers)
        if error is not None:
            state.restore()
        joining.start_afresh()
