"""Keeps a hook on each parameter of an optimizer, and settles which optimizer reduces which."""

import functools
import itertools
import operator
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ringreduce.core.ops import Adasum
from ringreduce.torch import internals
from ringreduce.torch.collectives.operations import eager
from ringreduce.torch.gradients.passes import before_accumulating
from ringreduce.torch.gradients.tensors import TorchGradients
from ringreduce.training.passes.stepper import Stepper, StepperOptions

_live: "weakref.WeakValueDictionary[int, Hooks]" = weakref.WeakValueDictionary()  # oldest first
_numbers = itertools.count()


class Hooks:
    """The hooks of one optimizer, which are removed when it is freed."""

    has_orphans = False  # A freed optimizer's parameters have yet to be handed to the others.

    def __init__(
        self, names: list[tuple[str, Tensor]], settings: StepperOptions, period: int
    ) -> None:
        self.names, self.params = names, list[Tensor]()
        self._handles: list[RemovableHandle] = []
        # Swapping a tensor replaces its `vars`, which are kept here.
        self._attributes: list[Any] = []
        self._forward_hook: RemovableHandle | None = None
        self._lazy: list[Tensor] = []
        self.reduces = settings.how.op is not Adasum  # With that op, the gradients stay local.
        self.gradients = TorchGradients(_all_parameters)
        self.stepper = Stepper(self.gradients, settings, period)
        _live[next(_numbers)] = self

    def __del__(self) -> None:
        for handle in filter(None, [*self._handles, self._forward_hook]):
            handle.remove()
        # Garbage is collected at any time, and our own code must not see parameters change hands.
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if any(name.startswith("ringreduce.") and name != __name__ for name in callers):
            Hooks.has_orphans = True
        elif self._handles:
            _assign_parameters(without=self)

    def follow(self, params: list[Tensor]) -> None:
        """The program may have added or removed parameters, or made or swapped their tensors."""
        if Hooks.has_orphans:
            Hooks.has_orphans = False
            _assign_parameters()
        is_same = len(params) == len(self._attributes) and all(map(is_lazy, self._lazy))
        if not (is_same and all(map(operator.is_, map(vars, params), self._attributes))):
            self._attributes = list(map(vars, params))
            self._attach(list({id(param): param for param in params}.values()))
        # Lazy tensors are made, and others swapped, unseen by the optimizer, so look after forward.
        watches = self._lazy or torch.__future__.get_swap_module_params_on_conversion()
        if watches and not self._forward_hook:
            hook = functools.partial(_follow_after_forward, weakref.ref(self))
            self._forward_hook = register_module_forward_hook(hook)
        elif self._forward_hook and not watches:
            self._forward_hook.remove()
            self._forward_hook = None

    def _attach(self, params: list[Tensor]) -> None:
        if not all(map(operator.is_, params, self.params)):  # Their bits have moved.
            self.stepper.book.zeroed()
        self.params, self._lazy = params, list(filter(is_lazy, params))
        for handle in self._handles:
            handle.remove()
        self._handles = [
            _hook(self.stepper, 1 << place, param)
            for place, param in enumerate(params)
            if self.reduces
            and not is_lazy(param)
            and (param.is_floating_point() or param.is_complex())
        ]
        self.own((1 << len(params)) - 1 if self.reduces else 0)
        _assign_parameters()

    def own(self, mask: int) -> None:
        names = {id(param): name for name, param in self.names}
        labels = [names.get(id(param), f"#{place}") for place, param in enumerate(self.params)]
        self.gradients.set_parameters(self.params, labels, mask)
        self.stepper.parameters_changed()


def run_ours_last() -> None:
    """Our hooks weight a gradient by its samples, so the program's hooks must run first."""
    for hooks in list(_live.values()):
        for handle in hooks._handles:
            if (table := handle.hooks_dict_ref()) and len(table) > 1:
                table[handle.id] = table.pop(handle.id)


@eager
def _follow_after_forward(reference: "weakref.ref[Hooks]", *_: object) -> None:
    if hooks := reference():
        hooks.follow(hooks.params)


def _hook(stepper: Stepper, bit: int, param: Tensor) -> RemovableHandle:
    # It runs just before autograd adds to param.grad. A second hook, for afterwards, would slow a
    # model of small layers down.
    def on_gradient(grad: Tensor | None) -> Tensor | None:
        if bit & stepper.watched and grad is not None:
            return before_accumulating(stepper, bit, param, grad)
        return None

    internals.never_trace(on_gradient)
    # A frozen parameter takes no hook, but keeps one, and may be thawed at any time.
    trained = param.requires_grad
    param.requires_grad_(True)
    handle: RemovableHandle = param.register_hook(unserializable_hook(on_gradient))  # type: ignore[no-untyped-call]
    internals.revive_hooks(param)
    param.requires_grad_(trained)
    return handle


def _assign_parameters(without: Hooks | None = None) -> None:
    """The newest optimizer over a parameter reduces its gradient, for all of them."""
    owners: dict[int, tuple[Stepper, int]] = {}  # by the parameter's id, with its bit there
    for hooks in reversed(
        [each for each in _live.values() if each is not without and each.reduces]
    ):
        masks: defaultdict[Stepper, int] = defaultdict(int)
        for place, param in enumerate(hooks.params):
            owner, bit = owners.setdefault(id(param), (hooks.stepper, 1 << place))
            masks[owner] |= bit
        owned, hooks.stepper.reducers = masks.pop(hooks.stepper, 0), dict(masks)
        if owned != hooks.gradients.owned:
            hooks.own(owned)


def _all_parameters() -> Iterator[Tensor]:
    return iter({id(p): p for hooks in list(_live.values()) for p in hooks.params}.values())
