"""The wrapper that makes a torch optimizer data-parallel."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ringreduce.core.groups.process_sets import ProcessSet, global_process_set
from ringreduce.core.ops import Average
from ringreduce.torch import internals
from ringreduce.torch.arguments import checked_names, checked_scheduler, checked_settings
from ringreduce.torch.broadcasts import parts_of
from ringreduce.torch.collectives.operations import eager
from ringreduce.torch.compression import Compression
from ringreduce.torch.gradients.hooks import Hooks, run_ours_last
from ringreduce.torch.gradients.passes import end_last_pass, is_in_backward
from ringreduce.torch.relaxed import TorchMember
from ringreduce.torch.shards import TorchShards
from ringreduce.torch.stepping import Stepping
from ringreduce.training.adasum import refuse_with_adasum
from ringreduce.training.gradients.window import Window
from ringreduce.training.passes.stepper import Stepper
from ringreduce.training.relaxed.rule import checked_rule
from ringreduce.training.shards.part import ShardedPart
from ringreduce.training.shards.shards import refuse_with_shards
from ringreduce.training.state import seal, unseal
from ringreduce.training.stateful import Part, TrainingState

_KIND = "torch.DistributedOptimizer"
# Our counts go under this key in the first parameter group, which plain optimizers save whole.
_STATE_KEY = "ringreduce"
# Schedulers and GradScaler set these on the optimizer that they are given.
_OWN_ATTRIBUTES = ("step", internals.WAS_STEPPED, "grad_scale", "found_inf")
# This keeps the hooks alive if a program drops the wrapper before stepping: it still averages.
_not_yet_stepped: "weakref.WeakKeyDictionary[Any, Hooks]" = weakref.WeakKeyDictionary()


class DistributedOptimizer(torch.optim.Optimizer):
    """Averages gradients over all ranks during `backward()`, and counts updates in one global step.

    Ranks must run the same number of backward passes outside `no_sync()`.

    They must also make the same optimizers in the same order, with parameters of the same names,
    shapes and memory format. The state, groups and hooks are the wrapped optimizer's, and it can be
    pickled.

    - Gradients from 32 KiB leave in buckets of 8 MiB while the pass runs, and smaller ones at its
      end. `.grad` stays the same tensor. Adding a pass to reduced gradients holds a second copy
      until the next reduction.
    - A parameter with no gradient on some ranks counts as zeros there. With none on any, it keeps
      None. A gradient that is sparse on every rank stays sparse.
    - A pass that raises on one rank still counts, and the others get that rank's gradients at its
      next call. If it raises on all ranks after some were sent, all are dropped, with a notice.
      Under compiled autograd, the optimizer's next call raises the error.
    - A group that is added to `.optimizer` is found at the next `zero_grad` or `step`. A parameter
      that several optimizers share is reduced by the newest; the others must have the same options
      and samples.
    - Overflows under `GradScaler` are skipped on all ranks, and counted. For that, each step reads
      the scaler's state on the host.
    - If you step the wrapped optimizer, or change the parameters by hand, the gradients are still
      averaged, and a notice says that the global step stands still. Dropping the wrapper after its
      first step ends the averaging.

    Args:
        named_parameters: names for messages, as from `model.named_parameters()`.
        compression: how gradients travel.
        backward_passes_per_step: reduce only in every so many passes.
        op: `Average` or `Sum` of the gradients, or `Adasum` of the changes that they make.
        gradient_predivide_factor: divide by this before averaging, and multiply afterwards.
        num_groups, groups: Horovod's way to fuse gradients. They have no effect.
        sparse_as_dense: send sparse gradients as dense ones.
        process_set: the ranks that train together. Other ranks step on their own.
        skip_nonfinite: skip an update on all ranks if a gradient on any has a NaN or an infinity.
        scheduler: of the wrapped optimizer, to be stepped once for each update and saved with it.
        replicas_to_aggregate: make an update as soon as this many ranks have a gradient ready.
            Below the number of ranks, gradients are reduced in `step`.
        max_staleness: drop a gradient that was computed more than this many global steps ago.
        sharded: have each rank keep and update only its share of the optimizer's state.
    """

    optimizer: torch.optim.Optimizer
    _stepper: Stepper
    _relaxed: TorchMember | None = None

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        named_parameters: Iterable[tuple[str, Tensor]] | None = None,
        compression: Any = Compression.none,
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
        sharded: bool = False,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            raise TypeError("the optimizer is already a DistributedOptimizer. Wrap it only once.")
        names = checked_names(optimizer, named_parameters)
        how = op, gradient_predivide_factor, compression, sparse_as_dense, skip_nonfinite
        scheduler = checked_scheduler(scheduler, optimizer)
        rule = checked_rule(replicas_to_aggregate, max_staleness, process_set)
        refuse_with_adasum(op, sharded=sharded, replicas_to_aggregate=rule)
        refuse_with_shards(sharded, rule)
        self._wrap(optimizer, names, (*how, process_set), backward_passes_per_step, scheduler)
        if sharded and process_set.included() is not False:
            self._stepping.shards = TorchShards(optimizer, process_set)
        self._stepper.register()
        self._relaxed = rule and TorchMember(self._hooks, self._stepping, rule)
        _not_yet_stepped[optimizer] = self._hooks

    def _wrap(
        self,
        optimizer: torch.optim.Optimizer,
        names: list[tuple[str, Tensor]],
        arguments: tuple[Any, ...],
        passes: int,
        scheduler: Any,
    ) -> None:
        """torch.optim.Optimizer.__init__ is left out: all its attributes are the wrapped one's."""
        hooks = Hooks(names, checked_settings(*arguments), passes)
        # With this, GradScaler calls step() after an overflow too, so that it can be counted.
        vars(self).update({"optimizer": optimizer, internals.HANDLES_SCALING: True})
        self._hooks, self._stepper, self._arguments = hooks, hooks.stepper, arguments
        self._stepping = Stepping(hooks.stepper, optimizer, scheduler)
        self._synchronized = self._skipping_synchronize = False
        self._load_counts(optimizer.param_groups[0].get(_STATE_KEY))
        self._find_parameters()
        shapes = [None if is_lazy(param) else param.shape for param in hooks.params]
        hooks.stepper.model = f"torch {shapes}"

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
        if self._stepping.shards:
            self._stepping.shards.__reduce__()  # This raises.
        how = self._arguments, self.backward_passes_per_step, self._stepping.scheduler
        return self._sealed() | {"wrapped": (self.optimizer, self._hooks.names, *how)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # It is not registered until it is used, since one rank alone may keep copies.
        self._wrap(*state["wrapped"])
        self._load_counts(state)

    @property
    def global_step(self) -> int:
        """The number of updates applied. Only `replicas_to_aggregate` lets a rank lag."""
        return self._stepper.global_step

    @property
    def skipped_steps(self) -> int:
        """The number of updates skipped for non-finite gradients."""
        return self._stepper.policy.skipped_steps

    @property
    def dropped_gradients(self) -> int:
        """The number of gradients, from all ranks, that were too stale for this optimizer."""
        return self._relaxed.dropped_gradients if self._relaxed else 0

    @property
    def backward_passes_per_step(self) -> int:
        return self._stepper.book.period

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @property
    def op(self) -> int:
        return self._stepper.how.op

    @property
    def process_set(self) -> ProcessSet:
        return self._stepper.settings.process_set

    @property
    def _parameter_names(self) -> dict[Tensor, str]:
        """Horovod's tests read this."""
        gradients = self._hooks.gradients
        return {gradients.params[bit]: each.name for bit, each in gradients.describe(-1).items()}

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Reduce only in every so many passes from now on."""
        self._stepper.set_period(passes)

    @eager
    def set_samples(self, samples: int) -> None:
        """Before `backward()`, give the size of the batch that the loss is the mean over.

        The gradient is then the mean over the samples of all ranks and batches.

        All passes until the next call or step belong to one batch, even if it gives this optimizer
        no gradient. Call it for every step, on every rank that runs a pass, or on none. An empty
        batch has 0. A hook that was put on a parameter before the call sees the gradient
        unweighted.

        To drop passes without a step, call this optimizer's `zero_grad`. A rank whose passes gave
        it no gradient, or had no samples, cannot see `model.zero_grad()`.
        """
        self._prepare("set_samples")
        self._stepper.set_samples(samples)
        run_ours_last()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within it, backward passes only accumulate this optimizer's gradients, on this rank."""
        with self._stepper.not_syncing():
            yield

    @eager
    def synchronize(self) -> None:
        """Reduce whatever is still unreduced, as `step` would. Every rank must call this."""
        self._refuse_if_relaxed("synchronize()", "Leave it out, and clip each rank's own gradient.")
        self._prepare("synchronize")
        self._stepper.synchronize()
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
        """Apply one update on all ranks. A closure's loss is combined as its gradients are.

        It first reduces leftover passes and gradients that were set by hand. A rank that ran no
        pass gets the others' gradients as they left them. It refuses to run in a backward hook.

        A gradient that you have touched since it was averaged is compared across the ranks by
        checksum, and averaged again only if they differ. On a GPU the host waits for that. These
        cases need care:

        - Under `Sum`, or while a rank is idle or has joined, such a gradient is averaged over the
          ranks that changed it, with a notice.
        - After `step` or `zero_grad`, whatever you set is this rank's own, even a copy of a reduced
          gradient, which `Sum` then adds up again.
        - PyTorch does not record a change through `.data` or NumPy. It is found at the steps on
          which replicas are compared, and from then on at every step.
        - A change that leaves nothing but zeros counts as `zero_grad`.

        Under `Adasum` a closure's loss stays this rank's own, as its gradients do.
        """
        try:
            scaler = self._before_step(bool(closure or options))
            return None if self._relaxed else self._stepping.step(closure, options, *scaler)
        except BaseException:
            # GradScaler would leave these set, and multiply its next scale by this one.
            vars(self).pop("grad_scale", None)
            vars(self).pop("found_inf", None)
            raise

    @eager
    def _before_step(self, has_arguments: bool) -> tuple[Tensor | None, Tensor | None]:
        """Returns what GradScaler has set. With `replicas_to_aggregate`, it is the whole step."""
        self._prepare("step")
        _not_yet_stepped.pop(self.optimizer, None)
        scale, found_inf = vars(self).get("grad_scale"), vars(self).get("found_inf")
        if has_arguments:
            self._refuse_if_relaxed("a closure or other argument", "Call backward(), then step().")
        if found_inf is not None:
            self._refuse_if_relaxed("GradScaler", "Use bfloat16, which needs no scaling.")
        if self._relaxed:
            self._relaxed.step(self._relaxed.take_window())
        if self._synchronized and not self._skipping_synchronize:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after "
                "optimizer.synchronize(). That is harmless here, but Horovod would reduce twice.",
                stacklevel=4,
            )
        self._synchronized = False
        return scale, found_inf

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
            self._stepper.zeroed()
        self.optimizer.zero_grad(*arguments, **options)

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

        So call `step` first for passes that no later step would apply. New gradients that were set
        by hand count as a pass, but a reduced gradient that was changed or replaced since the last
        step is dropped.
        """
        things = self, *stateful
        state = TrainingState(part for thing in things for part in parts_of(thing))
        self._prepare("join")
        if self._relaxed and self._stepper.book.has_local:
            self._relaxed.leave(self._relaxed.take_window())
        last = self._stepper.join(state)
        for thing in things:
            if hasattr(thing, "param_groups"):
                thing.zero_grad()
        self.flush()  # This raises any error from the last replica check.
        return last

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, with the global step. A plain optimizer can load it too.

        The first parameter group has one more entry, `"ringreduce"`, with `format` (1), `kind`,
        `global_step`, `skipped_steps` and any `scheduler`. If the state has no groups, the entry is
        at its top. A plain optimizer keeps it, so the step comes back when you wrap that.
        """
        return self._with_counts(self.optimizer.state_dict())

    @eager
    def consolidate_state_dict(self) -> dict[str, Any]:
        """Return `state_dict()` with all shards in it. Every rank calls this, and gets it.

        It loads on any number of ranks, and into an optimizer that is not sharded.
        """
        if self._stepping.shards:
            self._stepping.shards.consolidate()
        return self.state_dict()

    def _sharded_part(self, whole: Part) -> Part:
        if not (shards := self._stepping.shards):
            return whole
        options = Part(lambda: self._with_counts(shards.state_with({})), self._load_options)
        return ShardedPart(
            shards, lambda: self._with_counts(shards.state_with(shards.gather())), whole, options
        )

    def _load_options(self, state: dict[str, Any]) -> None:
        for group, theirs in zip(self.optimizer.param_groups, state["param_groups"], strict=True):
            group.update(theirs, params=group["params"])
        self._load_counts(state["param_groups"][0][_STATE_KEY])

    def _with_counts(self, state: dict[str, Any]) -> dict[str, Any]:
        ours = {_STATE_KEY: self._sealed()}
        if "param_groups" not in state:
            return state | ours
        first, *others = state["param_groups"]
        return state | {"param_groups": [first | ours, *others]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore, on this rank, what `state_dict` returned. A plain optimizer's is at step 0."""
        if self._relaxed:
            self._relaxed.check_at_rest()
        if counts := state_dict.get("param_groups", [state_dict])[0].get(_STATE_KEY):
            unseal(counts, _KIND, "skipped_steps")  # It is checked before anything is changed.
        groups = self.optimizer.param_groups
        self.optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != _STATE_KEY})
        if type(self.optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
            # An optimizer around this one shares these groups, and would be left with stale ones.
            for group, loaded in zip(groups, self.optimizer.param_groups, strict=True):
                group.clear()
                group.update(loaded)
            self.optimizer.param_groups = groups
        self._load_counts(counts)

    def _sealed(self) -> dict[str, Any]:
        state = seal(_KIND, self.global_step, skipped_steps=self.skipped_steps)
        scheduler = self._stepping.scheduler
        return state if scheduler is None else state | {"scheduler": scheduler.state_dict()}

    def _load_counts(self, state: Mapping[str, Any] | None) -> None:
        state = state or seal(_KIND, 0, skipped_steps=0)
        self._stepper.restart(*unseal(state, _KIND, "skipped_steps"))
        if self._stepping.scheduler is not None and "scheduler" in state:
            self._stepping.scheduler.load_state_dict(state["scheduler"])
        self.optimizer.param_groups[0].pop(_STATE_KEY, None)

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
        end_last_pass()
        self._stepper.register()
        self._find_parameters()

    def _find_parameters(self) -> None:
        """The program may have changed the wrapped optimizer's groups directly."""
        groups = self.optimizer.param_groups
        self._hooks.follow(list(chain.from_iterable(group["params"] for group in groups)))
