"""The program's side of relaxed updates: it offers gradients, and applies what agent.py queues.

A rank is *at rest* from a flush or join until its next step. Then all have the same global step.
"""

import abc
import weakref
import zlib
from dataclasses import replace
from typing import Any

from ringreduce.core.errors import RankLostError, RingReduceError
from ringreduce.core.groups.group import Group
from ringreduce.core.tensors.devices import is_on_gpu, to_host
from ringreduce.core.terms import Terms
from ringreduce.job.lifecycle import current_job
from ringreduce.training import joining
from ringreduce.training.checks.replicas import Fingerprint
from ringreduce.training.gradients.rows import Gradient, Rows
from ringreduce.training.gradients.window import Window
from ringreduce.training.relaxed.agent import Agent, Layout, News, Report
from ringreduce.training.relaxed.quorum import Offer, StepRequest, Then
from ringreduce.training.relaxed.rule import Rule
from ringreduce.training.updates import Update, UpdatePolicy


class Member(abc.ABC):
    """Making one is collective. `counter` holds the global step, and `policy` the skipped steps."""

    _HOW_TO_SCHEDULE: str

    def __init__(self, group: Group, rule: Rule, counter: Any, policy: UpdatePolicy) -> None:
        self.group = group
        self.dropped_gradients = 0
        self._counter, self._policy = counter, policy
        self._first_layout = layout = self._layout()
        self._updates = self._skips = 0  # These count what has been taken from the agent.
        self._asked: Then | None = None  # It is None unless a request is open.
        self._has_left = False
        self.is_at_rest = True
        self._expected_options: dict[str, object] = {}
        self.failure: Exception | None = None

        purpose = (
            f"making an optimizer with {rule}, skip_nonfinite={policy.skip_nonfinite} and "
            f"{len(layout)} parameters (checksum: {zlib.crc32(ascii(layout).encode()):08x})"
        )
        self._board = current_job().open_board(group, Terms(purpose), "DistributedOptimizer()")
        weakref.finalize(self, self._board.close).atexit = False
        own_policy = UpdatePolicy(policy.how, policy.skip_nonfinite)
        self._agent = Agent(self._board, rule, layout, own_policy)
        current_job().identities.followers[self] = None

    @abc.abstractmethod
    def _layout(self) -> Layout: ...

    @abc.abstractmethod
    def _options(self) -> dict[str, object]:
        """Return the wrapped optimizer's options, such as its learning rate."""

    @abc.abstractmethod
    def _fingerprint(self) -> Fingerprint: ...

    @abc.abstractmethod
    def _apply(self, grads: list[Gradient | None]) -> None:
        """Step the wrapped optimizer with these gradients, which are in host memory."""

    def is_open(self) -> bool:
        return not self._board.is_closed

    def step(self, window: Window) -> bool:
        """Offer the gradients, wait until they are used or dropped, and say if any update came."""
        self._check_is_alone()
        before = self._updates
        try:
            self._ask(window, Then.NOTHING)
            self._await_answer()
            self.catch_up()
        except RankLostError:
            # The lost rank may just have finished training at the step that this one has reached.
            if self._updates == before:
                raise
        return self._updates > before

    def flush(self, window: Window) -> bool:
        self._check_is_alone()
        before = self._updates
        self._ask(window, Then.FLUSH)
        self._await_answer()
        return self._updates > before

    def leave(self, window: Window | None = None) -> None:
        """Stop counting towards the quorum, until `settle`."""
        if not self._has_left:
            self._ask(window or Window(), Then.JOIN)
            self._has_left = True

    def catch_up(self) -> bool:
        """Apply only the updates already queued, since new ones might keep coming for ever."""
        before = self._updates
        for _ in range(self._agent.news.qsize()):
            if self.is_at_rest:  # Later news is from after the flush or join.
                break
            self._take_news()
        return self._updates > before

    def settle(self) -> None:
        """Wait for the answer to any open request. After `leave`, all ranks must have left."""
        self._await_answer()
        self._has_left = False

    def check_at_rest(self) -> None:
        if not self.is_at_rest:
            raise ValueError(
                "with replicas_to_aggregate, ranks can be at different global steps, so no state "
                "can be loaded between steps. Call optimizer.flush() on every rank first."
            )

    def _ask(self, window: Window, then: Then) -> None:
        self._check_unchanged(window)
        origin = self._counter.global_step - self._updates
        offer = Offer(self._updates, origin, window.samples is not None) if window.passes else None
        self.settle()  # An interrupted call may have left a request open.
        if self.failure:
            raise self.failure
        # The agent gets a copy, since the program may reuse its arrays after an interrupted step.
        self._agent.window = replace(window, grads=tuple(map(_host_copy, window.grads)))
        self.is_at_rest, self._expected_options = False, self._options()
        self._asked = then
        self._board.post(StepRequest(offer, then))

    def _check_unchanged(self, window: Window) -> None:
        if window.passes and self._layout() != self._first_layout:
            raise ValueError(
                "the optimizer's parameters have changed in number, shape or dtype, which they "
                "cannot with replicas_to_aggregate. Call join() first, and wrap it anew."
            )
        for name, value in () if self.is_at_rest else self._options().items():
            if value != (expected := self._expected_options.get(name, value)):
                raise ValueError(
                    f"{name} was changed between steps, from {expected} to {value}. With "
                    "replicas_to_aggregate a step can apply several updates, so the replicas would "
                    f"drift apart. {self._HOW_TO_SCHEDULE}, or change it after flush()."
                )

    def _check_is_alone(self) -> None:
        """Ranks that waited in two optimizers could each keep the other from its quorum."""
        if any(each is not self and not each.is_at_rest for each in joining.followers()):
            raise ValueError(
                "another optimizer with replicas_to_aggregate is between steps, and the two could "
                "wait for each other. Give all parameters to one, or flush() the other first."
            )

    def _await_answer(self) -> None:
        self._agent.is_awaited = self._asked is not None
        try:
            while self._asked:
                self._take_news()
        finally:
            self._agent.is_awaited = False

    def _take_news(self) -> None:
        news: News | Exception = self.failure or self._agent.news.get()
        if isinstance(news, Exception):
            self.failure = news
            raise news
        self.dropped_gradients = news.dropped
        self._policy.skipped_steps += news.skipped - self._skips
        self._skips = news.skipped
        if news.check:
            self._board.post(Report(news.check, self._counter.global_step, self._fingerprint()))
        if news.update:
            self._follow(news.update)
        if news.answers:
            asked, self._asked = self._asked, None
            if news.refusal:
                self._has_left = False
                raise news.refusal
            self.is_at_rest = asked is not Then.NOTHING

    def _follow(self, update: Update) -> None:
        step = self._counter.global_step
        try:
            self._apply(update.grads)
        except BaseException as error:
            self.failure = RingReduceError(
                f"the update at global step {step} failed on this rank with {error!r}, so its "
                "replica is no longer equal to the others. Start again from a checkpoint."
            )
            self._board.close()
            raise
        self._counter.global_step, self._updates = step + 1, self._updates + 1
        self._expected_options = self._options()
        self._agent.room.release()


def _host_copy(grad: Gradient | None) -> Gradient | None:
    if isinstance(grad, Rows):
        return replace(grad, indices=grad.indices.copy(), values=grad.values.copy())
    if grad is None:
        return None
    copy: Gradient = to_host(grad) if is_on_gpu(grad) else grad.copy()
    return copy
