"""An account joins one optimizer's gradients to its `Book`, and does what the book decides."""

from collections.abc import Sequence

from ringreduce.core.ops import Sum
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.training.checks.replicas import Schedule
from ringreduce.training.gradients.rows import Gradient
from ringreduce.training.passes.book import Book, Rescale
from ringreduce.training.passes.buckets import Buckets
from ringreduce.training.passes.gradients import Gradients
from ringreduce.training.passes.notes import Entry
from ringreduce.training.passes.peers import Peers


class Account:
    def __init__(
        self, gradients: Gradients, how: Arithmetic, period: int, sparse_as_dense: bool
    ) -> None:
        self.gradients, self.how, self.sparse_as_dense = gradients, how, sparse_as_dense
        self.book = Book(period, is_sum=how.op is Sum)
        self.key = ""  # All ranks know the optimizer by this name.
        self.global_step = 0
        self.buckets = Buckets(0, {})
        self.share: float | None = None  # this rank's part of the samples in the last reduction
        self.lacked_samples = False  # A pass in the last reduction had no set_samples.
        self.pass_schedule = Schedule()
        self.skips_check = False  # The next reduced pass asks for no replica check.
        self._notices: set[str] = set()
        self.end_pass()

    def parameters_changed(self) -> None:
        self.buckets = Buckets(0, {})
        self.watched = self.gradients.owned

    def end_pass(self) -> None:
        self.book.is_reached = False
        self.ready = self.sent = self.late = 0
        # The front end need report only these gradients. That saves time on many small layers.
        self.watched = self.gradients.owned

    def look(self, applied: int) -> None:
        book, gradients = self.book, self.gradients
        book.touched(gradients.look(for_zeros=book.has_content), applied)
        gradients.free_kept(book.kept)

    def look_after_pass(self) -> None:
        seen, sent = self.gradients.look(after_pass=True), self.sent
        if sent:  # A gradient that is being sent may have been taken off its parameter.
            sparse = {bit: dims for bit, dims in seen.sparse.items() if not bit & sent}
            seen = seen._replace(present=seen.present | sent, sparse=sparse)
        self.book.found(seen)

    def look_after_failure(self) -> None:
        """If the program has cleared the gradients since the pass raised, forget that pass."""
        seen = self.gradients.look(after_pass=True, for_zeros=True)
        self.book.touched(seen, applied=0)
        self.book.is_reached = not seen.all_zero

    def rescale(self, decision: Rescale | None) -> None:
        if decision and decision.keep:
            self.gradients.keep(decision.keep)
        if decision and decision.factor != 1:
            self.gradients.scale(decision.scale, decision.factor)

    def give_up(self, mask: int) -> None:
        """Leave the result to the other ranks, and zero this rank's gradients in `mask`."""
        self.gradients.scale(mask, 0)
        self.book.gave_up(mask)

    def entry(self, applied: int = 0) -> Entry:
        wants_check = not self.skips_check and self.pass_schedule.is_due
        return Entry(self.key, self.buckets.mask, self.late, wants_check, self.book.facts(applied))

    def standing(self) -> tuple[int, str]:
        """Ranks must agree on these to reduce together."""
        return self.global_step, self.gradients.summary()

    def pass_reduced(self, peers: Peers, wants_check: bool) -> None:
        self.pass_schedule.events += 1
        self.skips_check = False
        if wants_check:
            self.pass_schedule.checked()
            self.check_after_pass(peers)

    def notice_once(self, peers: Peers, reporter: int, text: str) -> None:
        if text not in self._notices and peers.rank == reporter:
            peers.notice(text)
        self._notices.add(text)

    def watch_transfer(self, mask: int, grads: Sequence[Gradient]) -> None:
        """A subclass can inspect these gradients here, just before they are sent."""

    def check_after_pass(self, peers: Peers) -> None:
        """Collective. A subclass compares the replicas here, when `pass_schedule` says so."""
