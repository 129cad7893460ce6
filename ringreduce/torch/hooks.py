"""Follows autograd's backward passes, and reduces gradients within them."""

import functools
import threading
import weakref
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from ringreduce.core.group import Group
from ringreduce.torch.ledger import Ledger
from ringreduce.torch.operations import eager
from ringreduce.torch.rounds import Round
from ringreduce.torch.slots import Slot, grads_of

_reaches_every_leaf = torch.autograd.Variable._execution_engine.is_checkpoint_valid


class _Pass:
    """One call of backward(), with those that activation checkpointing nests in it."""

    def __init__(self) -> None:
        self.ledgers: dict[Ledger, bool | None] = {}  # does it reduce? None until a gradient comes
        self.full_buckets: list[tuple[Ledger, int, int]] = []  # with the thread that filled it
        self.handles: list[RemovableHandle] = []  # of hooks for this pass only
        self._rounds: dict[Group, Round] = {}
        # If backward() raises, autograd drops the callback without calling it.
        callback = self._after_backward
        self.callback: Callable[[], Any] = weakref.ref(callback, self._on_failure)
        _call_after_backward(callback)

    def _on_failure(self, _: object) -> None:
        if _pass is self:
            for ledger in self.ledgers:
                ledger.only_counts = False

    def count(self, ledger: Ledger, slot: Slot, on_first_use: Callable[[], None], *_: Any) -> None:
        fired, bucket = ledger.fired, slot.bucket
        if fired & slot.bit:
            ledger.again |= slot.bit & ledger.sent
            return
        ledger.fired |= slot.bit
        if not fired:
            on_first_use()
            self._enter(ledger)
        if bucket and ledger.fired & bucket == bucket and self.ledgers[ledger]:
            self.full_buckets.append((ledger, bucket, threading.get_ident()))

    def _enter(self, ledger: Ledger) -> None:
        """At the optimizer's first gradient."""
        ledger.only_counts = set(map(type, grads_of(ledger.slots.params))) == {NoneType}
        if ledger.only_counts and ledger.samples.next is None:  # an empty batch leaves none either
            ledger.passes = 0  # model.zero_grad() does not tell the optimizer
        ledger.passes += ledger.syncs
        reduces = ledger.syncs and ledger.passes % ledger.passes_per_step == 0
        self.ledgers[ledger] = reduces
        ledger.ran_a_reduction |= reduces

    def send_buckets(self) -> None:
        """By a thread's next gradient, it has stored the one that filled a bucket."""
        while self.full_buckets and self.full_buckets[0][2] == threading.get_ident():
            ledger, mask, _ = self.full_buckets[0]
            assert ledger.group
            if (round := self._rounds.get(ledger.group)) is None:
                round = self._rounds[ledger.group] = Round(ledger.group, None)
            if not round.is_open():
                return
            del self.full_buckets[0]
            round.send_bucket(ledger, mask)

    @eager
    def _after_backward(self) -> None:
        outer, callback = torch._C._current_autograd_node(), self.callback()
        if outer is None:
            self.end()
            return

        @eager
        def after_outer_node(*_: Any) -> None:
            handle.remove()
            _call_after_backward(callback)

        handle = outer.register_hook(after_outer_node)

    def end(self) -> None:
        global _pass
        if _pass is not self:
            return
        _pass, self.callback = None, lambda: None  # which breaks a cycle
        for handle in self.handles:
            handle.remove()
        try:
            reducing = [ledger for ledger, reduces in self.ledgers.items() if reduces]
            groups = {ledger.group for ledger in reducing if ledger.group}
            for group in sorted(groups, key=lambda group: group.set_id):  # since sets may overlap
                offers = {each.key: each.offer() for each in reducing if each.group is group}
                (self._rounds.get(group) or Round(group, offers)).close(offers)
            for ledger in self.ledgers:
                if ledger.fired and not self.ledgers[ledger]:
                    ledger.keep_local()
        finally:
            for ledger in self.ledgers:
                ledger.put_back()


_pass: _Pass | None = None


def _call_after_backward(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _running_pass() -> _Pass:
    global _pass
    if _pass is None or _pass.callback() is None:
        end_failed_pass()
        _pass = _Pass()
    return _pass


def end_failed_pass() -> None:
    """After a backward() that raised. The other ranks may be waiting in its round."""
    if _pass is not None:
        slots = [slot for ledger in _pass.ledgers for slot in ledger.slots]
        cleared = [slot.param for slot in slots if slot.param.grad is None]
        _pass.end()
        for param in cleared:
            param.grad = None


@eager
def _before_accumulating(ledger: Ledger, slot: Slot, on_first_use: Callable[[], None]) -> None:
    running = _running_pass()
    running.send_buckets()
    running.ledgers.setdefault(ledger, None)
    if slot.param.grad is not None:
        ledger.make_way(slot, slot.param.grad)
    if _reaches_every_leaf():
        running.count(ledger, slot, on_first_use)
    else:  # autograd.grad, which adds to nothing, or backward(inputs=...)
        hook = functools.partial(eager(running.count), ledger, slot, on_first_use)
        running.handles.append(slot.param.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Hooks:
    """Those of one optimizer. They go when it goes."""

    # The newest optimizer over a parameter reduces its gradient, for all of them.
    _holders = WeakIdKeyDictionary()

    def __init__(self, ledger: Ledger, on_first_use: Callable[[], None]) -> None:
        self._ledger = ledger
        self._on_first_use = on_first_use
        self._handles: dict[int, tuple[Slot, RemovableHandle]] = {}  # by the parameter's id
        self._taken_from: weakref.WeakSet[Hooks] = weakref.WeakSet()
        self._lazy_watch: RemovableHandle | None = None

    def __del__(self) -> None:
        self.remove_all()
        if self._lazy_watch:
            self._lazy_watch.remove()
        for older in list(self._taken_from):
            older.attach(take_over=False)

    def others(self) -> list[Ledger]:
        """Those of the newer optimizers that reduce some of this one's parameters."""
        if len(self._handles) == len(self._ledger.slots):
            return []
        holders = (self._holder_of(slot.param) for slot in self._ledger.slots if not slot.hooked)
        return list({holder._ledger for holder in holders if holder})

    def _holder_of(self, param: Tensor) -> "Hooks | None":
        holder: Hooks | None = self._holders.get(param, lambda: None)()  # type: ignore[no-untyped-call]
        return holder if holder and id(param) in holder._handles else None

    def remove_all(self) -> None:
        for param_id in list(self._handles):
            self._remove(param_id)

    def _remove(self, param_id: int) -> None:
        slot, handle = self._handles.pop(param_id)
        slot.hooked = False
        handle.remove()

    def attach(self, take_over: bool) -> None:
        """To every parameter that has none of ours and can have them."""
        if len(self._handles) == len(self._ledger.slots):
            return
        for slot in self._ledger.slots:
            param = slot.param
            if (
                slot.hooked
                or is_lazy(param)
                or not (param.is_floating_point() or param.is_complex())
            ):
                continue
            if holder := self._holder_of(param):
                if not take_over:
                    continue
                holder._remove(id(param))
                self._taken_from.add(holder)
            self._holders[param] = weakref.ref(self)
            self._handles[id(param)], slot.hooked = (slot, self._register(slot)), True
        self._watch_lazy_parameters()

    def _watch_lazy_parameters(self) -> None:
        """They take a hook only after their first forward pass, and need it before the backward."""
        this, waiting = weakref.ref(self), any(map(is_lazy, self._ledger.slots.params))

        def after_forward(*_: object) -> None:
            if hooks := this():
                hooks.attach(take_over=False)

        if waiting and not self._lazy_watch:
            self._lazy_watch = register_module_forward_hook(eager(after_forward))
        elif self._lazy_watch and not waiting:
            self._lazy_watch.remove()
            self._lazy_watch = None

    def _register(self, slot: Slot) -> RemovableHandle:
        ledger, param, bit, on_first_use = self._ledger, slot.param, slot.bit, self._on_first_use

        # It runs just before autograd adds to param.grad. A second hook, for afterwards, would
        # slow a model of small layers down.
        def on_gradient(grad: Tensor | None) -> None:
            # Most need only be counted: no old gradient is in the way, and no bucket waits.
            if ledger.only_counts and not slot.bucket and grad is not None:
                ledger.fired |= bit
            elif grad is not None and ledger.group:
                _before_accumulating(ledger, slot, on_first_use)

        skip_code(on_gradient.__code__)  # as `eager` does, but at no cost for each call
        # A frozen parameter takes no hook, but keeps one, and may be thawed at any time.
        trained = param.requires_grad
        param.requires_grad_(True)
        handle: RemovableHandle = param.register_hook(unserializable_hook(on_gradient))  # type: ignore[no-untyped-call]
        param.requires_grad_(trained)
        return handle
