"""Follows autograd's backward passes, and reduces gradients within them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from ringreduce.core.group import Group
from ringreduce.torch.ledger import Ledger, Slot
from ringreduce.torch.rounds import Round


class _Pass:
    """One call of backward(), with those that activation checkpointing nests in it."""

    def __init__(self) -> None:
        self.ledgers: dict[Ledger, bool | None] = {}  # does it reduce? None until a gradient comes
        self.full_buckets: list[tuple[Ledger, int]] = []
        self._rounds: dict[Group, Round] = {}
        # If backward() raises, autograd drops the callback without calling it.
        callback = self._after_backward
        self.callback = weakref.ref(callback)
        _call_after_backward(callback)

    def enter(self, ledger: Ledger) -> None:
        """At the optimizer's first gradient."""
        assert ledger.group
        ledger.passes += ledger.syncs
        reduces = self.ledgers[ledger] = (
            ledger.syncs and ledger.passes % ledger.passes_per_step == 0
        )
        if reduces and ledger.group not in self._rounds:
            self._rounds[ledger.group] = Round(ledger.group)

    def send_buckets(self) -> None:
        while self.full_buckets:
            ledger, mask = self.full_buckets[0]
            round = self._rounds[ledger.group]  # type: ignore[index]
            if not round.is_open():
                return
            del self.full_buckets[0]
            round.send_bucket(ledger, mask)

    def _after_backward(self) -> None:
        outer, callback = torch._C._current_autograd_node(), self.callback()
        if outer is None:
            self.end()
            return

        def after_outer_node(*_: Any) -> None:
            handle.remove()
            _call_after_backward(callback)

        handle = outer.register_hook(after_outer_node)

    def end(self) -> None:
        global _pass
        if _pass is not self:
            return
        _pass = None
        try:
            # In one order, since sets may overlap.
            for group in sorted(self._rounds, key=lambda group: group.set_id):
                mine = [
                    each
                    for each, reduces in self.ledgers.items()
                    if reduces and each.group is group
                ]
                self._rounds[group].close({each.key: each.offer() for each in mine})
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


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Hooks:
    """Those of one optimizer. They go when it goes."""

    # The newest optimizer over a parameter reduces its gradient, for all of them.
    _holders = WeakIdKeyDictionary()

    def __init__(self, ledger: Ledger, on_first_use: Callable[[], None]) -> None:
        self._ledger = ledger
        self._on_first_use = on_first_use
        self._handles: dict[int, tuple[Slot, list[RemovableHandle]]] = {}  # by the parameter's id

    def __del__(self) -> None:
        self.remove_all()

    def remove_all(self) -> None:
        for param_id in list(self._handles):
            self._remove(param_id)

    def _remove(self, param_id: int) -> None:
        slot, handles = self._handles.pop(param_id)
        slot.hooked = False
        for handle in handles:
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
            holder = self._holders.get(param, lambda: None)()  # type: ignore[no-untyped-call]
            if holder and id(param) in holder._handles:
                if not take_over:
                    continue
                holder._remove(id(param))
            self._holders[param] = weakref.ref(self)
            self._handles[id(param)], slot.hooked = (slot, self._register(slot)), True

    def _register(self, slot: Slot) -> list[RemovableHandle]:
        ledger, param, bit, on_first_use = self._ledger, slot.param, slot.bit, self._on_first_use

        def before_accumulating(_: Tensor) -> None:
            # Buckets go from here, since the hook before this one still shared its gradient.
            if _pass is not None and (_pass.full_buckets or _pass.callback() is None):
                _running_pass().send_buckets()
            if param.grad is not None and ledger.group:
                _running_pass().ledgers.setdefault(ledger, None)
                ledger.make_way(slot, param.grad)

        def after_accumulating(_: Tensor) -> None:
            fired = ledger.fired
            if fired & bit:
                ledger.again |= bit & ledger.sent
                return
            if not fired and not ledger.group:
                return
            ledger.fired = now = fired | bit
            if not fired:
                on_first_use()
                _running_pass().enter(ledger)
            if (
                (bucket := slot.bucket)
                and now & bucket == bucket
                and _pass
                and _pass.ledgers[ledger]
            ):
                _pass.full_buckets.append((ledger, bucket))

        # A frozen parameter takes no hooks, but keeps them, and may be thawed at any time.
        trained = param.requires_grad
        param.requires_grad_(True)
        handles = [
            param.register_hook(unserializable_hook(before_accumulating)),  # type: ignore[no-untyped-call]
            param.register_post_accumulate_grad_hook(after_accumulating),  # type: ignore[no-untyped-call]
        ]
        param.requires_grad_(trained)
        return handles
