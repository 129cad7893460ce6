"""The wrapper that makes a torch optimizer data-parallel."""

import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ringreduce.core.checks import whole_number
from ringreduce.core.compression import Compressor
from ringreduce.core.ops import Average
from ringreduce.core.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.torch import hooks, rounds
from ringreduce.torch.arguments import checked_names, checked_options, checked_scheduler
from ringreduce.torch.broadcasts import spread_state, spread_tensors
from ringreduce.torch.compression import Compression
from ringreduce.torch.ledger import Ledger, Options
from ringreduce.torch.operations import eager
from ringreduce.torch.passes import end_failed_pass, is_in_backward
from ringreduce.torch.relaxed import TorchMember
from ringreduce.torch.slots import Slots
from ringreduce.torch.stepping import Stepping
from ringreduce.training import joining
from ringreduce.training.broadcasts import check_joinable, has_state
from ringreduce.training.relaxed.rule import checked_rule
from ringreduce.training.state import seal, unseal
from ringreduce.training.window import Window

_KIND = "torch.DistributedOptimizer"
# In the first parameter group, which a plain optimizer loads and saves whole.
_STATE_KEY = "ringreduce"
# What schedulers and GradScaler set on the optimizer that they are given.
_OWN_ATTRIBUTES = ("step", "_opt_called", "grad_scale", "found_inf")


class DistributedOptimizer(torch.optim.Optimizer):
    """Averages gradients over all ranks during `backward()`, and counts updates in one global step.

    Ranks must run the same number of backward passes outside `no_sync()`.

    Args:
        named_parameters: names for messages, as from `model.named_parameters()`.
        compression: how gradients travel.
        backward_passes_per_step: reduce only in every so many passes.
        op: `Average` or `Sum`, over ranks.
        gradient_predivide_factor: divide by this before averaging, and multiply afterwards.
        num_groups, groups: Horovod's way to fuse gradients. They have no effect.
        sparse_as_dense: send sparse gradients as dense ones.
        process_set: the ranks that train together. Other ranks step on their own.
        skip_nonfinite: skip an update on all ranks if a gradient on any has a NaN or an infinity.
        scheduler: of the wrapped optimizer, to be stepped once for each update and saved with it.
        replicas_to_aggregate: make an update as soon as this many ranks have a gradient ready.
            Below the number of ranks, gradients are reduced in `step`.
        max_staleness: drop a gradient that was computed more than this many global steps ago.
    """

    # Makes GradScaler call step() after an overflow too, so that it can be counted.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        named_parameters: Iterable[tuple[str, Tensor]] | None = None,
        compression: Compressor = Compression.none,
        backward_passes_per_step: int = 1,
        op: int = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: int | list[list[Tensor]] | None = None,
        sparse_as_dense: bool = False,
        process_set: ProcessSet = global_process_set,
        *,
        skip_nonfinite: bool = False,
        scheduler: Any = None,
        replicas_to_aggregate: int | None = None,
        max_staleness: int = 0,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            raise TypeError("the optimizer is already a DistributedOptimizer. Wrap it only once.")
        names = checked_names(optimizer, named_parameters)
        options = checked_options(
            op, gradient_predivide_factor, compression, sparse_as_dense, skip_nonfinite, process_set
        )
        scheduler = checked_scheduler(scheduler, optimizer)
        rule = checked_rule(replicas_to_aggregate, max_staleness, process_set)
        self._wrap(optimizer, names, options, backward_passes_per_step, scheduler)
        self._register()
        self._relaxed = rule and TorchMember(self._ledger, self._stepping, rule)

    def _wrap(
        self,
        optimizer: torch.optim.Optimizer,
        names: list[tuple[str, Tensor]],
        options: Options,
        passes: int,
        scheduler: Any = None,
    ) -> None:
        """torch.optim.Optimizer.__init__ is left out: all its attributes are the wrapped one's."""
        ledger = Ledger(options, whole_number(passes, "backward_passes_per_step", minimum=1))
        this = weakref.ref(self)
        vars(self).update(optimizer=optimizer, _ledger=ledger, _names=names, _param_ids=[])
        self._process_set = options.process_set
        self._stepping = Stepping(ledger, optimizer, scheduler)
        self._hooks = hooks.Hooks(ledger, lambda: DistributedOptimizer._catch_up(this()))
        self._synchronized = self._skipping_synchronize = False
        self._adopt_counts()
        self._find_parameters()

    optimizer: torch.optim.Optimizer
    _ledger: Ledger
    _names: list[tuple[str, Tensor]]
    _param_ids: list[int]
    _relaxed: TorchMember | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name in _OWN_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_property = isinstance(getattr(type(self.optimizer), name, None), property)
        theirs = is_property or name in vars(self.optimizer)
        theirs &= name not in _OWN_ATTRIBUTES and name not in vars(self)
        object.__setattr__(self.optimizer if theirs else self, name, value)

    def __repr__(self) -> str:
        return f"DistributedOptimizer({self.optimizer!r})"

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_if_relaxed("copying or pickling the optimizer", "Save its state_dict().")
        ledger, options, scheduler = self._ledger, self._ledger.options, self._stepping.scheduler
        arguments = (
            options.how.op,
            options.how.postscale,
            options.compression,
            options.sparse_as_dense,
            options.skip_nonfinite,
            options.process_set,
        )
        return self._sealed() | {
            "wrapped": (self.optimizer, self._names, arguments, ledger.passes_per_step, scheduler)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        optimizer, names, arguments, passes, scheduler = state["wrapped"]
        # It is not registered until it is used, since one rank alone may keep copies.
        self._wrap(optimizer, names, checked_options(*arguments), passes, scheduler)
        self._unseal(state)

    @property
    def global_step(self) -> int:
        """The number of updates applied. Only `replicas_to_aggregate` lets a rank lag."""
        return self._ledger.global_step

    @property
    def skipped_steps(self) -> int:
        """The number of updates skipped for non-finite gradients."""
        return self._stepping.policy.skipped_steps

    @property
    def dropped_gradients(self) -> int:
        """The number of gradients, from all ranks, that were too stale for this optimizer."""
        return self._relaxed.dropped_gradients if self._relaxed else 0

    @property
    def backward_passes_per_step(self) -> int:
        return self._ledger.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @property
    def op(self) -> int:
        return self._ledger.options.how.op

    @property
    def process_set(self) -> ProcessSet:
        return self._process_set

    @property
    def _parameter_names(self) -> dict[Tensor, str]:
        return {slot.param: slot.name for slot in self._ledger.slots}

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._ledger.passes_per_step = whole_number(passes, "backward_passes_per_step", minimum=1)
        self._ledger.passes = 0

    @eager
    def set_samples(self, samples: int) -> None:
        """Before `backward()`, give the size of the batch that the loss is the mean over.

        The gradient is then the mean over the samples of all ranks and passes.
        """
        samples = self._stepping.policy.checked_samples(samples)
        if self._hooks.others():
            raise ValueError(
                "set_samples cannot weigh parameters that a newer optimizer has too. Give each "
                "parameter to one optimizer only."
            )
        self._ledger.samples.next = samples

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within it, backward passes only accumulate this optimizer's gradients, on this rank."""
        with ExitStack() as stack:
            for ledger in (self._ledger, *self._hooks.others()):
                stack.enter_context(ledger.not_syncing())
            yield

    @eager
    def synchronize(self) -> None:
        """Reduce whatever is still unreduced, as `step` would. Every rank must call this."""
        self._refuse_if_relaxed("synchronize()", "Leave it out, and clip each rank's own gradient.")
        self._prepare("synchronize")
        self._stepping.synchronize()
        self._synchronized = True

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """For Horovod's scripts. With or without it, `step` reduces nothing a second time."""
        before, self._skipping_synchronize = self._skipping_synchronize, True
        try:
            yield
        finally:
            self._skipping_synchronize = before

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Apply one update on all ranks. A closure's loss is combined as its gradients are."""
        try:
            return self._step(closure, options)
        except BaseException:
            # GradScaler would leave them, and multiply its next scale by this one.
            vars(self).pop("grad_scale", None)
            vars(self).pop("found_inf", None)
            raise

    @eager
    def _step(self, closure: Callable[[], Any] | None, options: dict[str, Any]) -> Any:
        self._prepare("step")
        if any(other.terms != self._ledger.terms for other in self._hooks.others()):
            raise ValueError(
                "a newer DistributedOptimizer has some of these parameters too, and reduces them "
                "with other options. Give both the same, or each parameter to one only."
            )
        scaler = vars(self).get("grad_scale"), vars(self).get("found_inf")
        if closure or options:
            self._refuse_if_relaxed("a closure or other argument", "Call backward(), then step().")
        if scaler[1] is not None:
            self._refuse_if_relaxed("GradScaler", "Use bfloat16, which needs no scaling.")
        if self._relaxed:
            self._relaxed.step(self._relaxed.take_window())
            return None
        if self._synchronized and not self._skipping_synchronize:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after "
                "optimizer.synchronize(). That is harmless here, but Horovod would reduce twice.",
                stacklevel=4,
            )
        self._synchronized = False
        return self._stepping.step(closure, options, *scaler)

    @eager
    def flush(self) -> None:
        """With `replicas_to_aggregate`, bring all ranks to the same global step; without, they are.

        Every rank must call this.
        """
        self._prepare("flush")
        if self._relaxed:
            self._relaxed.flush(Window())

    @eager
    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        if not is_in_backward():
            self._prepare("zero_grad")
        self.optimizer.zero_grad(*arguments, **options)
        plain = type(self.optimizer).zero_grad is torch.optim.Optimizer.zero_grad
        self._ledger.after_zeroing(to_none=plain and not arguments and not options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._refuse_if_relaxed(
            "add_param_group()",
            "After join(), load its state into .optimizer, add the group there, and wrap that.",
        )
        self.optimizer.add_param_group(param_group)
        self._find_parameters()

    @eager
    def join(self, *stateful: Any) -> int:
        """Call this on every rank after its last batch. Returns the last rank to do so.

        Until then this rank serves the others' updates, adding its unreduced passes to the next.
        Then the parameters, the optimizer's state, the global step and each of `stateful` (a model,
        scaler, scheduler or optimizer) are copied from that last rank, and gradients are cleared.
        """
        [*map(check_joinable, stateful)]
        self._prepare("join")
        group, ledger = group_of(self._process_set), self._ledger
        if self._relaxed and ledger.has_local_passes:
            self._relaxed.leave(self._relaxed.take_window())
        unreduced = ledger.has_local_passes and ledger.offer()
        last = joining._wait_for_all(group, rounds.RULE if unreduced else "")
        while last is None:
            rounds.Round(group, {ledger.key: ledger.offer()}).close()
            last = joining._wait_for_all(group, "")

        joining._equalize_steps(self._process_set, last)
        for thing in (self, *stateful):
            if isinstance(thing, torch.optim.Optimizer):
                params = [param for each in thing.param_groups for param in each["params"]]
                spread_tensors(group, params, last)
                thing.zero_grad()
            if has_state(thing):
                thing.load_state_dict(spread_state(group, thing.state_dict, last))
            else:
                spread_tensors(group, thing, last)
        self.flush()  # to hear of the last replica check
        return last

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, with the global step. A plain optimizer can load it too."""
        state = self.optimizer.state_dict()
        first, *others = state["param_groups"]
        return state | {"param_groups": [first | {_STATE_KEY: self._sealed()}, *others]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore, on this rank, what `state_dict` returned. A plain optimizer's is at step 0."""
        if self._relaxed:
            self._relaxed.check_at_rest()
        for group in state_dict.get("param_groups", [])[:1]:
            if _STATE_KEY in group:  # before anything is changed
                unseal(group[_STATE_KEY], _KIND, "skipped_steps")
        self.optimizer.load_state_dict(state_dict)
        self._adopt_counts()

    def _sealed(self) -> dict[str, Any]:
        state = seal(_KIND, self.global_step, skipped_steps=self.skipped_steps)
        scheduler = self._stepping.scheduler
        return state if scheduler is None else state | {"scheduler": scheduler.state_dict()}

    def _unseal(self, state: Mapping[str, Any]) -> None:
        global_step, skipped = unseal(state, _KIND, "skipped_steps")
        self._set_counts(
            joining.Counts(global_step, whole_number(skipped, "skipped_steps"), 0, None)
        )
        if self._stepping.scheduler is not None and "scheduler" in state:
            self._stepping.scheduler.load_state_dict(state["scheduler"])

    def _adopt_counts(self) -> None:
        first = self.optimizer.param_groups[0]
        self._unseal(first.get(_STATE_KEY) or seal(_KIND, 0, skipped_steps=0))
        first.pop(_STATE_KEY, None)

    def _counts(self) -> joining.Counts:
        return joining.Counts(self.global_step, self.skipped_steps, self._ledger.passes, None)

    def _set_counts(self, counts: joining.Counts) -> None:
        self._ledger.global_step, self._ledger.passes = counts.global_step, counts.calls
        self._stepping.policy.restart(counts.skipped_steps)

    def _register(self) -> None:
        shapes = [
            None if torch.nn.parameter.is_lazy(s.param) else s.param.shape
            for s in self._ledger.slots
        ]
        model, count = joining.register(self, f"torch {shapes}")
        self._ledger.key = f"optimizer {zlib.crc32(model.encode()):08x}-{count}"
        rounds.ledgers[self._ledger.key] = self._ledger

    def _catch_up(self: "DistributedOptimizer | None") -> None:
        if self and not self._ledger.key:
            self._register()

    def _refuse_if_relaxed(self, what: str, advice: str) -> None:
        if self._relaxed:
            raise ValueError(
                f"{what} does not work with replicas_to_aggregate, under which ranks apply an "
                f"update at different times. {advice}"
            )

    def _prepare(self, method: str) -> None:
        if is_in_backward():
            raise RuntimeError(
                f"{method}() cannot be called during backward(). Call it afterwards."
            )
        end_failed_pass()
        self._catch_up()
        self._find_parameters()

    def _find_parameters(self) -> None:
        """The program may have changed the wrapped optimizer's groups directly."""
        params = list(chain.from_iterable(group["params"] for group in self.optimizer.param_groups))
        if changed := (ids := list(map(id, params))) != self._param_ids:
            self._param_ids = ids
            self._hooks.remove_all()
            self._ledger.set_slots(Slots(params, {id(param): name for name, param in self._names}))
        self._hooks.attach(take_over=changed)
