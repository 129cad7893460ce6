"""Gives each parameter the hook by which backward passes are followed."""

import weakref
from collections.abc import Callable

from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from ringreduce.torch.ledger import Ledger
from ringreduce.torch.operations import eager
from ringreduce.torch.passes import before_accumulating
from ringreduce.torch.slots import Slot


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
                before_accumulating(ledger, slot, on_first_use)

        skip_code(on_gradient.__code__)  # as `eager` does, but at no cost for each call
        # A frozen parameter takes no hook, but keeps one, and may be thawed at any time.
        trained = param.requires_grad
        param.requires_grad_(True)
        handle: RemovableHandle = param.register_hook(unserializable_hook(on_gradient))  # type: ignore[no-untyped-call]
        param.requires_grad_(trained)
        return handle
