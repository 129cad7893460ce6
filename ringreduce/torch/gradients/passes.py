"""Tells the training layer when autograd is about to add a gradient, and when its pass ends."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from ringreduce.torch import bridge, internals, on_cuda
from ringreduce.torch.collectives.operations import eager
from ringreduce.training.passes.peers import Peers
from ringreduce.training.passes.stepper import Stepper
from ringreduce.training.passes.tracker import Tracker


class _Pass:
    """One call of backward(), with those that activation checkpointing nests in it."""

    def __init__(self) -> None:
        self.trackers: dict[Peers, Tracker] = {}
        self.task = -1  # This is the latest autograd task that is known to write to `.grad`.
        self.streams: dict[int, int] = {}  # This has, by GPU, the stream of the latest gradient.
        self.has_failed = False
        self._is_compiled = internals.is_in_compiled_backward()
        callback = self._after_backward
        self._callback: Any = weakref.ref(callback, self._on_callback_dropped)
        internals.call_after_backward(callback)

    @eager
    def _after_backward(self) -> None:
        outer, callback = internals.current_node(), self._callback()
        if outer is None:
            self.end()
            return

        @eager
        def after_outer_node(*_: Any) -> None:
            handle.remove()
            internals.call_after_backward(callback)

        handle = outer.register_hook(after_outer_node)

    @eager
    def _on_callback_dropped(self, _: object) -> None:
        """Autograd drops the callback uncalled if backward() raises, and always when compiled."""
        global _error
        if self._is_compiled:
            try:
                self.end()
            except BaseException as error:  # Nothing can be raised from here.
                _error = error
            return
        self.has_failed = True
        for tracker in self.trackers.values():
            tracker.pass_interrupted()

    def end(self) -> None:
        global _pass
        if _pass is not self:
            return
        _pass = self._callback = None
        errors = []
        # Process sets may overlap, so all ranks take them in one order.
        for peers in sorted(self.trackers, key=lambda peers: peers.group.set_id):
            try:
                self.trackers[peers].pass_ended(peers, self.has_failed)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]


_pass: _Pass | None = None
_error: BaseException | None = None
_lock = threading.RLock()  # Autograd has a thread for each device.


def end_last_pass() -> None:
    """End a pass that has raised, since other ranks may wait for it. Raise any deferred error."""
    global _error
    if error := _error:
        _error = None
        raise error
    if _pass and _pass.has_failed:
        _pass.end()


def forget_last_pass() -> None:
    global _pass, _error
    _pass = _error = None


@eager
def before_accumulating(stepper: Stepper, bit: int, param: Tensor, grad: Tensor) -> Tensor | None:
    """Returns what autograd is to add in place of `grad`, if anything."""
    global _pass
    with _lock:
        task = internals.current_task()
        if not ((_pass and _pass.task == task) or internals.will_accumulate(param)):
            return None
        if not (peers := stepper.peers_if_running):
            return None
        end_last_pass()
        _pass = _pass or _Pass()
        _pass.task, _pass.trackers[peers] = task, stepper.tracker
        # Autograd adds a gradient on the stream of its forward operation. Each stream follows the
        # one before, so that a bucket that is sent from here has all of its gradients.
        if bridge.is_cuda(param):
            on_cuda.follow(param, _pass.streams)
        stepper.register()
        weight = stepper.tracker.gradient_ready(peers, stepper, bit)
    if weight == 1:
        return None
    return grad * weight if weight else torch.zeros_like(grad)


def is_in_backward() -> bool:
    return bool(internals.current_task() != -1)
