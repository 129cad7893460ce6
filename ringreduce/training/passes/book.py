"""What one rank knows about one optimizer's gradients. It touches no tensor and sends nothing.

A gradient is either the rank's *own*, or *reduced*: a copy of a result that several ranks, the
*holders*, have alike. Before anything is added to a reduced gradient, it is scaled to this rank's
share of the result, and is then its own. So reducing again never changes the result. The *window*
is the passes since the last step or clearing. Sets of gradients are bit masks.
"""

from functools import reduce
from operator import or_
from typing import NamedTuple

from ringreduce.training.passes.samples import Samples


class Seen(NamedTuple):
    """The gradients as the front end finds them."""

    present: int
    sparse: dict[int, int]  # the number of sparse dimensions, by bit
    changed: int  # These were removed, replaced or written to since the last look.
    new: int = 0  # These tensors were not there at the last look.
    all_zero: bool = False
    all_edited: bool = False  # The program has assigned every gradient, and then written to it.


class Rescale(NamedTuple):
    """A decision: copy the gradients in `keep`, then multiply those in `scale` by `factor`."""

    keep: int
    scale: int
    factor: float


class Facts(NamedTuple):
    """What a rank tells the others. The fields are those of `Book` and `Samples`."""

    present: int
    sparse: tuple[tuple[int, int], ...]
    reduced: int
    doubtful: int
    holders: int
    passes: int
    period: int  # the passes between reductions, or 0 under no_sync
    is_due: bool
    is_reached: bool
    has_local: bool
    has_content: bool
    is_written: bool  # The program has set gradients by hand, perhaps to zeros.
    has_news: bool  # The rank has more than a copy of what the other ranks hold.
    changed_local: bool
    changed_kept: bool
    samples: float | None
    held: float
    reduced_samples: float
    unweighted: bool
    has_new_batch: bool
    has_old_batch: bool


class Book:
    def __init__(self, period: int, is_sum: bool) -> None:
        self.period = period  # One pass in this many is reduced.
        self.syncs = True
        self._is_sum = is_sum
        self._holders = 0  # This many ranks hold the last result. It is 0 if this one does not.
        self._is_written_unseen = False  # The program has changed gradients undetectably before.
        self._present, self._sparse = 0, dict[int, int]()
        self.hollow = 0  # These count as missing, and are zeros only to keep their memory.
        self.is_reached = False  # The running pass has given this optimizer a gradient.
        self.samples = Samples()
        self.zeroed()

    def zeroed(self, mask: int = -1) -> None:
        """The program has cleared these gradients."""
        if mask == -1:
            self.reduced = 0
            # These own gradients have a copy of the last result, in case a holder joins.
            self.kept = 0
            self._changed = 0  # The program has changed these since they were reduced.
            self._stepped: dict[str, int] = {}  # by optimizer, the gradients that it has applied
            self.samples.clear()
            self._begin_window()
        self.reduced, self.kept = self.reduced & ~mask, self.kept & ~mask

    def stepped(self, optimizer: str, mask: int, ends_window: bool) -> None:
        """An optimizer has applied these gradients. It need not be the one that reduces them."""
        self._stepped[optimizer] = mask & self._present
        if ends_window:
            self.samples = Samples()
            self._begin_window()

    def _begin_window(self) -> None:
        self.passes = 0
        self.has_content = False  # If true, finding only zeros means that they were cleared.
        self.has_local = False  # Some passes have not been reduced yet.
        self.ran_reduction = False  # One of this rank's passes has been reduced.
        self._changed_local = self._changed_kept = self._is_by_hand = self._is_replaced = False

    def leaving(self) -> bool:
        """The rank has run out of data. Has it anything for the others' next reduction?"""
        if self._is_by_hand:
            self.has_local = True
            self.reduced &= ~(self._changed & self.applied_by(None))
        return self.has_local and self.syncs

    def touched(self, seen: Seen, applied: int) -> None:
        """Record the program's changes. An `applied` gradient that it changes becomes own."""
        # Clearing a model does not tell its optimizer.
        if seen.all_zero or (seen.changed and not seen.present):
            self.zeroed()
        self.found(seen)
        all_changed = bool(self._present) and seen.changed == self._present  # Clipping does this.
        self._changed_local |= self.has_local and all_changed
        self._changed_kept |= bool(seen.changed & self.kept)
        self._changed |= seen.changed & self.reduced
        self.reduced &= ~(self._changed & applied)
        self._changed &= self.reduced | self.kept
        self._changed_local |= seen.all_edited and not self.reduced
        # Merely reading a gradient that a step has left can look like a change, so for those only a
        # new tensor counts as written by hand.
        left = self.applied_by(None)
        replaced = seen.new & left
        self._is_replaced |= bool(seen.new & self.reduced)
        written = (seen.changed | seen.new) & self._own & ~left
        self._is_by_hand |= bool(replaced or written) and not seen.all_zero

    @property
    def _own(self) -> int:
        return self._present & ~self.reduced

    def found(self, seen: Seen) -> None:
        self.hollow &= seen.present & ~seen.changed
        self._present = seen.present & ~self.hollow
        self._sparse = {bit: dims for bit, dims in seen.sparse.items() if bit & self._present}
        self.zeroed(seen.changed & ~seen.present)

    def applied_by(self, optimizer: str | None) -> int:
        """Return the gradients that are left over from the last step of any optimizer.

        If `optimizer` is given and has not stepped with the present gradients, none count as left
        over.
        """
        if optimizer is None or optimizer in self._stepped:
            return reduce(or_, self._stepped.values(), 0)
        return 0

    def settled(self, optimizer: str) -> None:
        """Gradients left from its last step now belong to its next, and may be clipped for it."""
        self._stepped.pop(optimizer, None)

    def batch_begun(self, for_pass: bool) -> Rescale | None:
        """Count an announced batch when a pass or a step begins, even if it has no gradients."""
        weight = self.samples.count(for_pass)
        self.has_local |= weight is not None
        if weight is None or weight == 1:
            return None
        keep, self.has_content = self.reduced, self.has_content and weight > 0
        self.kept, self.reduced = self.kept | keep, 0
        return Rescale(keep, self._present, weight)

    @property
    def is_due(self) -> bool:
        """By this rank's count, is a pass that reaches the optimizer to be reduced?"""
        return self.syncs and self.passes + 1 >= self.period

    def pass_counted(self, passes: int, was_reduced: bool) -> None:
        """The meeting has found that a pass reached the optimizer on at least one rank."""
        self.passes = passes
        self.ran_reduction |= was_reduced
        self.samples.use(elsewhere=True)

    def reached(self) -> None:
        """The running pass has its first gradient for this optimizer."""
        self.is_reached = self.has_local = True
        self.has_content |= self.samples.weight > 0
        self._changed_local = False
        self.samples.use()

    def made_own(self, mask: int, ranks: int, keep: bool = True) -> Rescale:
        """Turn reduced gradients into this rank's share, before they are added to or sent."""
        mask &= self.reduced
        self.reduced &= ~mask
        copied = mask if keep else 0
        self.kept |= copied
        is_weighted = self.samples.total is not None  # Then the sample count expresses the share.
        factor = 1 if is_weighted or not mask else self.divisor(ranks) / self._holders
        return Rescale(copied, mask, factor)

    def divisor(self, ranks: int) -> int:
        """Return what the sum of all ranks' own gradients is divided by, if none gave samples."""
        return 1 if self._is_sum else ranks

    def facts(self, applied: int = 0) -> Facts:
        """`applied` gradients count as doubtful, since a change through `.data` does not show."""
        doubtful = self._changed | self.reduced & (-1 if self._is_written_unseen else applied)
        has_own = self._own or self._changed
        samples = self.samples
        return Facts(
            self._present,
            tuple(self._sparse.items()),
            self.reduced,
            doubtful,
            self._holders,
            self.passes,
            self.period * self.syncs,
            self.is_due,
            self.is_reached,
            self.has_local,
            self.has_content,
            self._is_by_hand or self._is_replaced,
            bool(self.has_local or has_own),
            self._changed_local,
            self._changed_kept,
            samples.total,
            samples.held,
            samples.reduced,
            samples.unweighted,
            samples.is_new,
            samples.is_old,
        )

    def found_unequal(self, mask: int, unseen: bool, applied: int) -> None:
        """These reduced gradients have come to differ between the ranks."""
        self._is_written_unseen |= unseen
        self.reduced &= ~(mask & applied)

    def reduction_ended(
        self, mask: int, sparse: dict[int, int], holders: int, samples: tuple[float, float] | None
    ) -> None:
        """Record that this rank holds a result. `samples` is (its share, all ranks' total)."""
        self._present = self.reduced = self.reduced | mask
        self._sparse = {bit: dims for bit, dims in self._sparse.items() if not bit & mask} | sparse
        self._holders, self.kept, self._changed = holders, 0, 0
        self.hollow &= ~mask
        if mask:
            self._stepped = {
                key: left & ~mask for key, left in self._stepped.items() if left & ~mask
            }
        self.has_local = self._changed_local = self._changed_kept = self._is_by_hand = False
        if samples:
            self.samples.held, self.samples.reduced = samples
            self.samples.total, self.samples.is_new = self.samples.held, False

    def gave_up(self, mask: int) -> None:
        """The other ranks hold the result, and the gradients in `mask` have been set to zero."""
        passes, self.samples = self.passes, Samples()
        self.zeroed()
        self.hollow |= mask
        self.passes, self._holders, self._present, self._sparse = passes, 0, 0, {}
