"""The elastic state of a program's own objects. Each front end's state adds its kinds of object."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ringreduce.core.groups.world import world
from ringreduce.core.tensors.arrays import front_end_of
from ringreduce.elastic.sampler import ElasticSampler
from ringreduce.elastic.state import State
from ringreduce.training.broadcasts import ArraysInPlace, has_state
from ringreduce.training.distributed_optimizer import DistributedOptimizer, parts_of
from ringreduce.training.joining import join
from ringreduce.training.optimizer import Optimizer
from ringreduce.training.shards.shards import make_whole
from ringreduce.training.stateful import Part, TrainingState


class _Saved(NamedTuple):
    objects: dict[str, Any]
    state: TrainingState
    snapshot: list[Any]
    global_step: int | None


class ObjectState(State):
    """Each keyword becomes an attribute, which is committed and is made equal on all ranks.

    An optimizer with its parameters, and any object with `state_dict` and `load_state_dict`, is
    changed in place. Other values are replaced by copies, so read them from the state each time.
    """

    def __init__(
        self,
        bcast_object: Callable[..., Any] | None = None,
        get_rank: Callable[[], int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        if taken := [name for name in kwargs if callable(getattr(ObjectState, name, None))]:
            raise ValueError(f"{taken[0]!r} is a method of the state. Choose another name.")
        self._names = list(kwargs)
        vars(self).update(kwargs)
        self._saved = self._snapshot([])

    def save(self) -> None:
        self._saved = self._snapshot(self._saved.snapshot)

    def restore(self) -> None:
        vars(self).update(self._saved.objects)
        self._saved.state.restore(self._saved.snapshot)

    def sync(self) -> None:
        self._state_of(self._objects()).sync(world(), 0)
        if not self._is_syncing_only:
            self.save()

    def on_reset(self) -> None:
        for sampler in self._samplers():
            sampler.reset()
        super().on_reset()

    def _is_changed_in_place(self, value: Any) -> bool:
        return has_state(value)

    def _parts_of(self, objects: list[Any]) -> list[Part]:
        """Return the parts of the objects that are changed in place."""
        parts: list[Part] = []
        for each in filter(has_state, objects):
            if isinstance(each, Optimizer):
                parts.append(ArraysInPlace(lambda each=each: each.params))  # type: ignore[misc]
            parts += parts_of(each)
        return parts

    def _values_part(self, names: list[str]) -> Part:
        own = vars(self)  # This does not keep the state alive.
        return _Values(lambda: {name: own[name] for name in names}, own.update)

    def _values(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self._names}

    def _objects(self) -> dict[str, Any]:
        """Return the attributes that are changed in place, or whose members are."""
        values = self._values()
        members = {name: _members_of(value) for name, value in values.items()}
        # A copy of an optimizer's parameters would no longer be trained.
        trained = (_params_of(each) for found in members.values() for each in found)
        arrays = {id(array) for params in trained for array in _members_of(params)}
        for name, found in members.items():
            kinds = {id(each) in arrays or self._is_changed_in_place(each) for each in found}
            if len(kinds) > 1:
                raise TypeError(
                    f"{name} holds plain values beside things that are trained, which must keep "
                    "their memory. Give each kind a keyword of its own."
                )
            if kinds != {True}:
                del values[name]
        return values

    def _held(self) -> list[Any]:
        return _members_of(self._objects())

    def _state_of(self, objects: dict[str, Any]) -> TrainingState:
        values = self._values_part([name for name in self._names if name not in objects])
        return TrainingState([*self._parts_of(_members_of(objects)), values])

    def _snapshot(self, reusing: list[Any]) -> _Saved:
        for sampler in self._samplers():
            sampler._join = weakref.WeakMethod(self._join)
        state = self._state_of(objects := self._objects())
        steps = [step for part in state.parts if (step := part.global_step()) is not None]
        return _Saved(objects, state, state.snapshot(reusing), steps[0] if steps else None)

    def _global_step(self) -> int | None:
        return self._saved.global_step

    def _is_accumulating(self) -> bool:
        return any(part.is_accumulating() for part in self._saved.state.parts)

    def _samplers(self) -> list[ElasticSampler]:
        return [each for each in self._values().values() if isinstance(each, ElasticSampler)]

    def _vote(self) -> tuple[bool, bool]:
        for sampler in self._samplers():
            sampler._catch_up()
        if any(sampler._has_caught_up for sampler in self._samplers()):
            # Ranks with different numbers of batches may also commit a different number of times.
            return False, self._is_accumulating()
        return super()._vote()

    def _join(self) -> None:
        """Serve the ranks that have one more batch. Rank 0 is one, so all then take its state."""
        self._wait_for_work()
        wrapped = (each for each in self._held() if hasattr(type(each), "skipped_steps"))
        # An optimizer's own join also hands over the passes that it has accumulated.
        next((each.join for each in wrapped), join)()
        self._sync_only()
        make_whole()  # Ranks may now commit different numbers of times.


class _Values(Part):
    def copy_of(self, state: Any, old: Any) -> Any:
        for name, value in ((n, each) for n, held in state.items() for each in _members_of(held)):
            is_model = hasattr(value, "trainable_variables") or hasattr(value, "assign")
            if is_model and (front_end := front_end_of(value)):
                raise TypeError(
                    f"{name} would be replaced by a copy, which the program does not train. Use "
                    f"the states in {front_end}.elastic."
                )
        return copy.deepcopy(state)


def _members_of(value: Any) -> list[Any]:
    """Return all but None that it holds in dicts, lists and tuples, or else the value itself."""
    if has_state(value) or not isinstance(value, dict | list | tuple):
        return [] if value is None else [value]
    held = value.values() if isinstance(value, dict) else value
    return [member for each in held for member in _members_of(each)]


def _params_of(value: Any) -> Any:
    optimizer = value.optimizer if isinstance(value, DistributedOptimizer) else value
    return optimizer.params if optimizer is not value or isinstance(value, Optimizer) else None
