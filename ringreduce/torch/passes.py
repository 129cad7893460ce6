"""Follows autograd's backward passes, and reduces gradients within them."""

import functools
import threading
import weakref
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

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
def before_accumulating(ledger: Ledger, slot: Slot, on_first_use: Callable[[], None]) -> None:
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
