"""Shards the optimizers of `ringreduce.optim`."""

from typing import Any

from ringreduce.core.groups.process_sets import ProcessSet
from ringreduce.core.tensors.devices import beside, to_host
from ringreduce.training.gradients.parameters import Parameters
from ringreduce.training.optimizer import Optimizer
from ringreduce.training.shards.division import Extent
from ringreduce.training.shards.part import ShardedPart
from ringreduce.training.shards.shards import Shards, SlotsByPlace
from ringreduce.training.stateful import Part
from ringreduce.training.updates import Update


class ArrayShards(Shards):
    def __init__(self, optimizer: Any, process_set: ProcessSet) -> None:
        kind = type(optimizer)
        methods = (getattr(kind, name, None) for name in ("step", "_direction", "state_dict"))
        if not all(getattr(m, "__module__", "").startswith("ringreduce.") for m in methods):
            raise TypeError(
                f"{kind.__name__} cannot be sharded, since it may not treat each element by "
                "itself. Use ringreduce.optim.SGD or Adam, or leave out sharded=True."
            )
        self._optimizer: Optimizer = optimizer
        self._keys = Parameters(optimizer.params).keys
        super().__init__(process_set)
        optimizer._shards = self

    def _params(self) -> Parameters:
        if (params := Parameters(self._optimizer.params)).keys != self._keys:
            raise ValueError("a sharded optimizer's parameters must stay the same. Make a new one.")
        return params

    def extents(self) -> list[list[Extent]]:
        return [[Extent(each.size, each.flags.c_contiguous) for each in self._params().arrays]]

    def shapes(self) -> list[tuple[int, ...]]:
        return [each.shape for each in self._params().arrays]

    def read(self) -> SlotsByPlace:
        found = enumerate(map(self._optimizer._slots.get, self._keys))
        return {place: {n: to_host(v) for n, v in slots.items()} for place, slots in found if slots}

    def write(self, slots: SlotsByPlace) -> None:
        arrays = self._params().arrays
        self._optimizer._slots = {
            self._keys[place]: {
                name: value if isinstance(value, int) else beside(value, arrays[place])
                for name, value in each.items()
            }
            for place, each in slots.items()
        }

    def saved_slots(self) -> dict[Any, Any]:
        return {self._keys[place]: each for place, each in self.saved().items()}

    def part(self) -> Part:
        optimizer = self._optimizer

        def consolidate() -> dict[str, Any]:
            slots = {self._keys[place]: each for place, each in self.gather().items()}
            return optimizer._state(dict) | {"slots": slots}

        options = Part(lambda: optimizer._state(dict)["options"], vars(optimizer).update)
        return ShardedPart(
            self, consolidate, Part(optimizer.state_dict, optimizer.load_state_dict), options
        )

    def step(self, update: Update) -> None:
        optimizer, params, own, grads = self._optimizer, update.params, {}, {}
        whole = zip(params.keys, params.arrays, update.grads, self.own_pieces(), strict=True)
        for key, param, grad, piece in whole:
            if piece is not None and grad is not None:
                cut = [a if piece.stop is None else a.reshape(-1)[piece] for a in (param, grad)]  # type: ignore[union-attr]
                own[key], grads[key] = cut
        given, optimizer.params = optimizer.params, own
        try:
            optimizer.step(grads)
        finally:
            optimizer.params = given
        changed = {p: a for p, a in enumerate(params.arrays) if update.grads[p] is not None}
        plain = {p: a if a.flags.c_contiguous else a.copy() for p, a in changed.items()}
        self.spread(plain)
        for place, array in changed.items():
            if array is not plain[place]:
                array[...] = plain[place]
