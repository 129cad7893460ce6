"""Shares an epoch's samples among however many ranks there are, so that each counts once."""

import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ringreduce.core.checks import whole_number
from ringreduce.core.collectives.objects import gather_objects
from ringreduce.core.collectives.submit import submit
from ringreduce.core.errors import MismatchError
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.world import place, world
from ringreduce.core.ops import Sum
from ringreduce.core.terms import Terms
from ringreduce.training.datasets import shuffled


class ElasticSampler:
    """Yields this rank's share of the indices that the epoch has left. Put it in the elastic state.

    `dataset` is anything with a length, or a number of samples. No index is repeated to make the
    shares equal, so some ranks may have one batch more. The others serve that update from their
    next `commit` or `set_epoch`.

    Do not use `drop_last`. A loop that makes a collective call for each batch but does not call
    `record_batch`, such as a validation, must end with `join()`.

    Its `len` is the longest share on every rank, so that schedules agree.
    """

    def __init__(self, dataset: Any, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, whole_number(seed, "seed")
        self.epoch = self.processed_num = 0
        # The state that holds the sampler sets this to a weak reference to its own method.
        self._join: Callable[[], Callable[[], None] | None] = type(None)
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Begin an epoch, with all of its samples. It does not restart an epoch just restored."""
        if self._is_restored and epoch == self.epoch:
            return
        self._catch_up(must=True)
        if self._has_caught_up and len(set(gather_objects(world(), epoch, "set_epoch"))) > 1:
            raise MismatchError(
                "Mismatched epochs in set_epoch, after one in which some ranks had a batch more. "
                "Call state.commit() right after the loop over the batches."
            )
        self.epoch, self.processed_num = whole_number(epoch, "epoch"), 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Count one batch on each rank as done. Every rank calls this for each of its batches."""
        left, self._is_restored = self._length - self._start, False
        fewest, before = left // self.num_replicas, self._recorded
        self._recorded += whole_number(batch_size, "batch_size")
        self.processed_num = min(self._length, self._start + self._recorded * self.num_replicas)
        if before < fewest <= self._recorded and left % self.num_replicas:
            # A rank cannot tell from the size of its own last batch whether others have one more.
            own, terms = (
                np.array(min(self._recorded, self._share_of(self.rank))),
                Terms("a sampler's last batch"),
            )
            done = int(submit(world(), Kind.ALLREDUCE, own, 0, "record_batch", Sum, terms))
            self.processed_num, self._is_uneven = self._start + done, done < left

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()
        self._is_restored = True

    def reset(self) -> None:
        """Share what is left of the epoch among the present ranks."""
        self.rank, self.num_replicas = place().rank, place().size
        is_count = isinstance(self.dataset, numbers.Integral)
        self._length = whole_number(self.dataset if is_count else len(self.dataset), "dataset")
        self._start, self._recorded = self.processed_num, 0
        self._is_uneven = self._has_caught_up = self._is_restored = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_join": type(None)}

    def __len__(self) -> int:
        """This is rank 0's share on every rank, since schedules of the learning rate use it."""
        return self._share_of(0)

    def _share_of(self, rank: int) -> int:
        return len(range(self._start + rank, self._length, self.num_replicas))

    def __iter__(self) -> Iterator[int]:
        if 0 < self._length < self.num_replicas:
            raise ValueError(
                f"the data set has {self._length} samples, too few for {self.num_replicas} "
                "ranks. Lower --max-np."
            )
        self._is_restored = False
        if 0 < self._length - self._start < self.num_replicas:
            self._is_uneven = self.processed_num < self._length
        entropy = [self.seed, self.epoch]
        order = shuffled(self._length, entropy) if self.shuffle else np.arange(self._length)
        return map(int, order[self._start + self.rank :: self.num_replicas])

    def _catch_up(self, must: bool = False) -> None:
        """After this rank's last batch, join the ranks that have one more or one less."""
        if self._is_uneven and (must or self._recorded >= self._share_of(self.rank)):
            self._is_uneven = False
            if join := self._join():
                join()
            self.processed_num, self._has_caught_up, self._is_restored = self._length, True, False
