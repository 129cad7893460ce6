"""Decides, alike on all ranks, whether a step is applied, and watches for updates without one."""

import logging
import math
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ringreduce.core.checks import whole_number
from ringreduce.core.errors import MismatchError
from ringreduce.core.groups.process_sets import ProcessSet, group_of
from ringreduce.core.ops import Sum
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.core.terms import NO_TERMS, Terms
from ringreduce.training import joining
from ringreduce.training.checks.findings import Diagnosis
from ringreduce.training.checks.nonfinite import explain_nonfinite, is_finite
from ringreduce.training.gradients.parameters import Parameters
from ringreduce.training.gradients.rows import Gradient
from ringreduce.training.passes.account import Account
from ringreduce.training.passes.book import Book
from ringreduce.training.passes.gradients import Gradients
from ringreduce.training.passes.peers import RULE, Peers
from ringreduce.training.passes.reduction import bits_of
from ringreduce.training.passes.tracker import Tracker
from ringreduce.training.stateful import TrainingState
from ringreduce.training.updates import UpdatePolicy

BYPASSED = (
    "parameters are being updated without DistributedOptimizer.step(), so the global step does not "
    "count, and gradients that no backward pass has reduced stay unaveraged. Keep what "
    "DistributedOptimizer(...) returns, and call step() on that."
)
_NO_SAMPLES = (
    "the ranks' batches differed in size at the last step, but set_samples was not called for this "
    "one, so all ranks count equally. It holds for one step: call it before each."
)
_MOST_STATES_IN_A_STEP = 4
_IN_HOOKS = " Update them in step(), not during backward(), where gradients are not averaged yet."

_trackers: "weakref.WeakKeyDictionary[ProcessSet, Tracker]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class StepperOptions:
    how: Arithmetic
    sparse_as_dense: bool
    skip_nonfinite: bool
    process_set: ProcessSet


class Scaler(NamedTuple):
    """What a loss scaler has found on this rank."""

    scale: float | None  # It is None unless the optimizer is to do the unscaling.
    overflow: bool


class Stepper(Account):
    """An optimizer's account, with its global step. The front end applies each update."""

    def __init__(self, gradients: Gradients, settings: StepperOptions, period: int) -> None:
        if not isinstance(settings.process_set, ProcessSet):
            raise TypeError(f"process_set must be a ProcessSet, not {settings.process_set!r}")
        period = whole_number(period, "backward_passes_per_step", minimum=1)
        super().__init__(gradients, settings.how, period, settings.sparse_as_dense)
        self.settings, self._process_set = settings, settings.process_set
        self.policy = UpdatePolicy(settings.how, settings.skip_nonfinite)
        self.tracker = _trackers.setdefault(settings.process_set, Tracker())
        # Newer optimizers reduce the parameters that they share with this one. Each has its mask.
        self.reducers: dict[Stepper, int] = {}
        self.model = ""  # This describes the model, so that ranks can pair up their optimizers.
        self.is_relaxed = self._had_unequal_batches = False
        self._reached: tuple[int, ...] = ()  # (steps, skips) at the last step since a join or load
        self._was_finite: dict[int, list[object]] = {}  # by bit, for each time that it was sent
        self._unstepped: list[list[int]] = []  # the parameters' checksums since the last step

    def register(self) -> None:
        """Ranks must register optimizers of like models in one order. A repeat does nothing."""
        if not self.key:
            model, job, place = joining.register(self, self.model)
            self.key = f"optimizer {zlib.crc32(model.encode()):08x}-{job}-{place}"
            self.tracker.accounts[self.key] = self

    @property
    def peers_if_running(self) -> Peers | None:
        group = self._process_set._group
        return Peers(group) if group else None

    @property
    def peers(self) -> Peers | None:
        """Return None on a rank outside the process set."""
        is_outside = self._process_set.included() is False
        return None if is_outside else Peers(group_of(self._process_set))

    def _involved(self) -> list["Stepper"]:
        """Return this stepper and those that reduce gradients for it."""
        if any(each._sharing_options() != self._sharing_options() for each in self.reducers):
            raise ValueError(
                "a newer DistributedOptimizer has some of these parameters too, and reduces them "
                "with other options. Give both the same, or each parameter to one only."
            )
        return [self, *self.reducers]

    def _sharing_options(self) -> object:
        return self if self.is_relaxed else (self.settings, self.book.period)

    def set_samples(self, samples: int) -> None:
        for each in self._involved():
            each.book.samples.announced = self.policy.checked_samples(samples)

    def set_period(self, period: int) -> None:
        self._catch_up()
        self.book.period = whole_number(period, "backward_passes_per_step", minimum=1)
        self.book.passes = 0

    @contextmanager
    def not_syncing(self) -> Iterator[None]:
        before = {each.book: each.book.syncs for each in (self, *self.reducers)}
        # Ranks may move their parameters by their own gradients until the first step is due.
        for each in (self, *self.reducers):
            each.skips_check |= not each.pass_schedule.events
        try:
            for book in before:
                book.syncs = False
            yield
        finally:
            for book, syncs in before.items():
                book.syncs = syncs

    def _catch_up(self) -> None:
        if peers := self.peers_if_running:
            self.tracker.catch_up(peers)

    def zeroed(self) -> None:
        self._catch_up()
        self._was_finite = {}
        self.book.zeroed()
        for other, mask in self.reducers.items():
            other.book.zeroed(-1 if mask == other.gradients.owned else mask)

    def synchronize(self) -> None:
        if peers := self.peers:
            self.tracker.settle(peers, [*self._involved()])

    def admit(self, learning_rate: object, scaler: Scaler | None) -> bool:
        """Collective. Reduces what is left, and returns whether the update is to be applied."""
        policy, peers, involved = self.policy, self.peers, self._involved()
        if peers is None:
            policy.skipped_steps += (is_skipped := bool(scaler and scaler.overflow))
            return not is_skipped

        group = peers.group
        may_check = policy.may_check(group)
        due = may_check and policy.schedule.is_due
        own = due, repr(learning_rate), *(scaler or (None, False))
        reports = self.tracker.settle(peers, [*involved], own, policy.schedule.is_due)
        dues, rates, scales, overflows = zip(*reports.values(), strict=True)
        if len(set(scales)) > 1:
            raise MismatchError(
                "Mismatched loss scales. If a step follows passes that were not reduced, call "
                "optimizer.synchronize() before the scaler sees them. Pass the scaler to join()."
            )
        self._check_samples(peers, involved, min(reports))
        if any(dues) or (may_check and len(set(rates)) > 1):
            self._compare_replicas(peers, learning_rate)
        if policy.schedule.is_due:
            policy.schedule.checked()
        if fault := self._fault(peers, involved, any(overflows), min(reports)):
            # A scaler overflows now and then on purpose.
            policy.skip(group, self.global_step, fault, logging.INFO if scaler else logging.WARNING)
            return False
        policy.accept()
        return True

    def _check_samples(self, peers: Peers, involved: list["Stepper"], reporter: int) -> None:
        counts = [round(each.book.samples.reduced) for each in involved]
        if not self.gradients.owned:  # It cannot see gradients being cleared, so it overcounts.
            counts[0] = min(counts)
        if len(set(counts) - {0}) > 1:
            raise ValueError(
                "a newer DistributedOptimizer has some of these parameters too, and has counted "
                "other samples. Call set_samples, step and zero_grad on both alike."
            )
        if self._had_unequal_batches and any(each.lacked_samples for each in involved):
            self.notice_once(peers, reporter, _NO_SAMPLES)
        self._had_unequal_batches = any(each.share is not None for each in involved)

    def unscale(self, factor: float) -> None:
        for each, mask in self._masks().items():
            each.gradients.scale(mask, factor)

    def take_samples(self) -> int | None:
        """Relaxed updates call this instead of `admit` and `stepped`, and reduce nothing here."""
        self.look(applied=-1)
        samples = self.book.samples
        if samples.total is not None and samples.unweighted:
            raise ValueError("call set_samples for every batch of a step, or for none")
        self.rescale(self.book.batch_begun(for_pass=False))
        self.stepped()
        return None if samples.total is None else round(samples.total)

    def _masks(self) -> dict["Stepper", int]:
        """Map each stepper that reduces some of this one's parameters to a mask of them."""
        return {self: self.gradients.owned, **self.reducers}

    def stepped(self) -> None:
        """The update has been applied or skipped."""
        self._reached = self.global_step, self.policy.skipped_steps
        self.tracker.has_unapplied_pass = False
        for each, mask in self._masks().items():
            each.book.stepped(self.key, mask, ends_window=mask == each.gradients.owned)
            each._was_finite, each.skips_check = {}, True  # The step has had its own check.
            each.expect_change()

    def expect_change(self) -> None:
        """The parameters may change now, and that is no sign of a step that bypasses ours."""
        self._unstepped = []

    def join(self, state: TrainingState) -> int:
        peers = Peers(group_of(self._process_set))
        reached, self._reached = self._reached, ()
        self.tracker.has_unapplied_pass = False
        return joining.join_and_sync(
            self._process_set,
            state,
            lambda: reached,
            lambda: Terms(RULE) if self.tracker.has_passes_to_give(peers) else NO_TERMS,
            lambda: self.tracker.serve(peers),
        )

    def restart(self, global_step: int, skipped_steps: int) -> None:
        skipped_steps = whole_number(skipped_steps, "skipped_steps")
        self._set_counts(joining.Counts(global_step, skipped_steps, 0))
        self._reached = ()

    def _counts(self) -> joining.Counts:
        self._catch_up()
        return joining.Counts(self.global_step, self.policy.skipped_steps, self.book.passes)

    def _set_counts(self, counts: joining.Counts) -> None:
        self._catch_up()
        self.global_step, self.book.passes = counts.global_step, counts.calls
        self.policy.restart(counts.skipped_steps)
        self.pass_schedule.restart()

    def _start_afresh(self) -> None:
        self.tracker.start_afresh()
        self.gradients.start_afresh()
        self.book = Book(self.book.period, is_sum=self.how.op is Sum)
        self.end_pass()
        self.expect_change()
        self._reached, self._was_finite = (), {}
        self.policy.meet_new_ranks()

    def watch_transfer(self, mask: int, grads: Sequence[Gradient]) -> None:
        """Record which are finite, since after the reduction no rank could be blamed."""
        if self.settings.skip_nonfinite:
            for bit, grad in zip(bits_of(mask), grads, strict=True):
                self._was_finite.setdefault(bit, []).append(is_finite(grad))

    def check_after_pass(self, peers: Peers) -> None:
        if not self.policy.may_check(peers.group):
            return
        if self.pass_schedule.events == 1:
            self.expect_change()
        checksums = self._compare_replicas(peers, None, _IN_HOOKS)
        # A few changes prove nothing: some methods move the parameters between a step's passes.
        if checksums not in self._unstepped[-1:]:
            self._unstepped.append(checksums)
        if len(self._unstepped) > _MOST_STATES_IN_A_STEP:
            self.notice_once(peers, 0, BYPASSED)

    def _compare_replicas(self, peers: Peers, rate: object, advice: str = "") -> list[int]:
        with self.gradients.stream():
            params = Parameters(self.gradients.parameters(), written=False)
            own = self.policy.check_replicas(peers.group, params, self.global_step, rate, advice)
        return own.checksums

    def _fault(
        self, peers: Peers, involved: list["Stepper"], overflow: bool, reporter: int
    ) -> Diagnosis | None:
        if not overflow and not self.settings.skip_nonfinite:
            return None
        names, earlier, finite = [], [], list[object]()
        for each in involved:
            mask = each.book.reduced & self.reducers.get(each, -1)
            with each.gradients.stream():
                finite += map(is_finite, each.gradients.read(mask))
            for bit, param in each.gradients.describe(mask).items():
                names.append(param.name)
                earlier.append(each._was_finite.get(bit, []))

        def first_fault(index: int) -> float:
            return next((when for when, fine in enumerate(earlier[index]) if not fine), math.inf)

        with self.gradients.stream():
            if self.settings.skip_nonfinite:
                fault = explain_nonfinite(peers.group, names, finite, first_fault)
                if fault or not overflow:
                    return fault
            bad = next((name for name, fine in zip(names, finite, strict=True) if not fine), None)
        what = "a gradient" if bad is None else f"the gradient of parameter {bad!r}"
        return Diagnosis(f"{what} overflowed under the loss scale", reporter)
