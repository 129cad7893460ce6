"""Counts the samples behind one rank's gradients, so that those stay the mean over all of them.

A *batch* is all backward passes from one `set_samples` to the next, or to the step. `set_samples`
*announces* its size, which is *counted* when the next pass or step begins. The batch is *used* once
one of its passes reaches this optimizer, and *repeated* if the gradients are then cleared.
"""


class Samples:
    def __init__(self) -> None:
        self.announced: int | None = None
        self._batch: int | None = None
        self._is_used = False
        self.is_new = False  # The batch began after the last reduction.
        self._is_repeated = False
        self.clear()

    def clear(self) -> None:
        """Forget the counts of cleared gradients. Later passes still belong to the same batch."""
        self.total: float | None = None
        self.unweighted = False  # A pass reached the optimizer with no batch announced.
        self.held = 0.0  # this rank's part of `reduced`
        self.reduced = 0.0  # The last reduction was the mean over this many samples of all ranks.
        self._is_counted = False
        self._is_repeated |= self._is_used and self._batch is not None
        self._is_used = False

    def count(self, for_pass: bool) -> float | None:
        """Count the batch, and return the factor for older gradients, or None if not counted."""
        if self.announced is not None:
            if self._is_repeated and not self._is_used:  # None of its later passes reached us.
                self.clear()
            self._batch, self.announced, self.is_new = self.announced, None, True
            self._is_counted = self._is_used = self._is_repeated = False
        elif not for_pass:
            return None
        if self._batch is None or self._is_counted:
            return None
        before = self.total or 0
        self.total, self._is_counted = before + self._batch, True
        return before / self.total if self.total and (before or self.reduced) else 1

    def use(self, elsewhere: bool = False) -> None:
        """A pass has reached the optimizer, on this rank or `elsewhere`."""
        self._is_used = True
        self.unweighted |= self._batch is None and not elsewhere

    @property
    def is_old(self) -> bool:
        """Are the gradients from a batch that has been reduced and cleared before?"""
        return self._is_repeated and self._is_counted and self._is_used and not self.is_new

    @property
    def weight(self) -> float:
        """A new gradient is multiplied by this, which is its batch's part of the samples."""
        if self._batch is None:
            return 1
        return self._batch / self.total if self.total else 0
