"""Counts the samples behind one rank's gradients, which are then the mean over those samples."""


class Samples:
    """All backward passes from one `set_samples` to the next, or to the step, are of one batch."""

    def __init__(self) -> None:
        self.announced: int | None = None  # the size of a batch that has had no pass yet
        self._batch: int | None = None
        self._is_used = False  # a pass of the batch has reached the optimizer
        self.is_new = False  # the batch has begun since the last reduction
        self._is_repeated = False  # the gradients from its earlier passes have been cleared
        self.clear()

    def clear(self) -> None:
        """The gradients are gone. The batch can still give others."""
        self.total: float | None = None
        self.unweighted = False  # a pass has reached the optimizer outside any batch
        self.held = 0.0  # this rank's part of `reduced`
        self.reduced = 0.0  # the samples of all ranks that the last reduction was the mean over
        self._is_counted = False
        self._is_repeated |= self._is_used and self._batch is not None
        self._is_used = False

    def count(self, for_pass: bool) -> float | None:
        """Add a new batch, if there is one, and return the weight that older gradients now have."""
        if self.announced is not None:
            if self._is_repeated and not self._is_used:  # Its later passes were not for us.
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
        """The weight of a gradient from the present batch."""
        if self._batch is None:
            return 1
        return self._batch / self.total if self.total else 0
