"""The weights that `set_samples` gives to backward passes."""

from collections.abc import Callable


class Samples:
    """Counts the samples behind an optimizer's gradients, which are their mean."""

    def __init__(self) -> None:
        self.next: int | None = None  # of the pass to come, or under way
        self.weights: tuple[float, float] | None = None  # in that pass, of older gradients and its
        self.forget()

    def forget(self) -> None:
        self.own = self.reduced = 0.0
        self.weighted: bool | None = None  # None until a pass has said

    def total(self, has_pass: bool, is_cleared: Callable[[], bool]) -> float | None:
        """Behind this rank's unreduced gradients, with the present pass; None if not weighted."""
        if self.own or self.next is not None:
            self._notice_clearing(is_cleared)
        if self.next is None:
            return self.own if self.weighted and not has_pass else None
        return self.own + self.next

    def weigh(self, has_pass: bool, is_cleared: Callable[[], bool]) -> None:
        """Set `weights` for the present pass."""
        weighted = self.next is not None
        if not has_pass and not weighted:
            return
        if self.weighted is (not weighted):
            self._notice_clearing(is_cleared)
            if self.weighted is not None:
                raise ValueError("call set_samples before every backward pass of a step, or none")
        if self.next is not None and self.weights is None:
            total = self.total(has_pass, is_cleared) or 0
            self.weights = self.own / total if self.own else 1, self.next / total if total else 0
        self.weighted = weighted

    def share(self, ranks: int, is_cleared: Callable[[], bool]) -> float:
        """This rank's, of the samples behind the reduced gradients."""
        if self.reduced:
            self._notice_clearing(is_cleared)
        return self.reduced / ranks

    def take_share(self, ranks: int, is_cleared: Callable[[], bool]) -> float:
        share = self.share(ranks, is_cleared)
        self.own, self.reduced = self.own + share, 0
        return share

    def after_local_pass(self) -> None:
        self.own, self.next = self.own + (self.next or 0), None

    def after_reduction(self, of_all_ranks: float) -> None:
        self.own, self.reduced, self.next = 0, self.reduced + of_all_ranks, None
        if of_all_ranks:
            self.weighted = True

    def _notice_clearing(self, is_cleared: Callable[[], bool]) -> None:
        """model.zero_grad() does not tell the optimizer."""
        if self.weighted is not None and self.weights is None and is_cleared():
            self.forget()
