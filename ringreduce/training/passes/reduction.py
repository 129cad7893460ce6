"""Reduces one optimizer's gradients in one meeting, by a plan from notes.py."""

from collections.abc import Callable

from ringreduce.training.gradients.checksums import gradient_checksums
from ringreduce.training.gradients.rows import Gradient
from ringreduce.training.passes.account import Account
from ringreduce.training.passes.buckets import Buckets
from ringreduce.training.passes.notes import ReductionPlan
from ringreduce.training.passes.peers import Peers

_AMBIGUOUS = (
    "gradients were changed by hand after they had been reduced, and the result may differ from "
    "that of one process: under op=Sum, or while a rank is idle or has joined, there is no telling "
    "what is each rank's own in such a change. Make it before backward(), or add it to the loss."
)
_CHANGED_EARLY = (
    "gradients were changed before they had been reduced, so each rank changed only its own. That "
    "is right for scaling and adding, but not for clipping. Call optimizer.synchronize() before "
    "the change."
)


class GradientReduction:
    """The weights come from the first plan, since buckets may be sent before the second notes."""

    def __init__(self, account: Account, peers: Peers, plan: ReductionPlan) -> None:
        self._account, self._book, self._gradients = account, account.book, account.gradients
        self._peers, rank = peers, peers.rank
        self._inheritance = plan.inheritance(rank, self._book.divisor(peers.size))
        self._share = plan.share(rank, peers.size)
        self._averaging = peers.averaging(account.how, self._share)
        self._own_weight = 1.0
        if self._inheritance and plan.is_weighted:  # The gradients must stay a mean.
            total = (self._book.samples.total or 0) + self._inheritance
            self._inheritance /= total
            self._own_weight -= self._inheritance
        self._has_buckets = plan.has_same_buckets
        self._transfers: list[tuple[int, Callable[[], None]]] = []  # (a bit of the bucket, finish)

    def send_early(self, bucket: int) -> None:
        """Send a full bucket during the pass. The other ranks send the same one, now or later."""
        if self._has_buckets and self._gradients.take_early(bucket):
            self._prepare(bucket)
            self._send(bucket, self._account.buckets.names[bucket], wait=False)

    def send_rest(self, plan: ReductionPlan, applied: int, is_last: bool) -> None:
        """`applied` has the gradients left over from the stepping optimizer's last step."""
        account, rank = self._account, self._peers.rank
        if rank not in plan.givers:
            account.give_up(plan.present[rank])
        self._mask = mask = self._what_to_send(plan, applied)
        self._sparse = {bit: dims for bit, dims in plan.sparse.items() if bit & mask}
        self._prepare(mask & ~account.sent)
        buckets = self._buckets_for(mask & ~sum(self._sparse) & ~account.sent)
        for place, (bucket, name) in enumerate(buckets.items(), 1):
            # Waiting for the last one here saves waking another thread.
            self._send(bucket, name, wait=is_last and place == len(buckets))

    def finish(self, plan: ReductionPlan) -> None:
        account, gradients = self._account, self._gradients
        mask, rank = self._mask, self._peers.rank
        if self._sparse:
            self._reduce_sparse()
        self._wait()
        if late := plan.late:
            gradients.park(late)
            gradients.scale(late, self._own_weight)
            for bucket, name in Buckets(late, gradients.describe(late)).names.items():
                self._send(bucket, f"{name} again", wait=False)
            self._wait()
            gradients.unpark()

        if rank in plan.holders:
            holders, samples = len(plan.holders), plan.samples_held(rank)
            self._book.reduction_ended(mask, self._sparse, holders, samples)
            self._book.has_content |= bool(mask) and plan.has_content
        else:
            account.give_up(mask | plan.present[rank])
        if plan.is_settling and self._book.hollow:
            gradients.drop(self._book.hollow)
            self._book.hollow = 0
        gradients.free_kept(0)
        if mask:
            account.share, account.lacked_samples = self._share, plan.lacks_samples
        layout = mask & ~sum(self._sparse) & ~late
        if mask and (layout != account.buckets.mask or not self._has_buckets):
            account.buckets = Buckets(layout, gradients.describe(layout))

    def _what_to_send(self, plan: ReductionPlan, applied: int) -> int:
        """A change that all ranks have made alike, such as clipping, needs no second reduction."""
        peers, reporter = self._peers, min(plan.present)
        needed = plan.needed if plan.is_settling else plan.needed | plan.doubtful
        # If this is false, an own gradient and a reduced one count with different weights.
        is_even = plan.is_weighted or plan.earlier_holders == self._book.divisor(peers.size)
        compared, unequal = plan.compared & ~needed if is_even else plan.compared, 0
        if compared and len(plan.carriers) > 1:
            unequal = self._unequal(compared)
            self._book.found_unequal(unequal, bool(unequal & ~plan.doubtful), applied)
        if plan.has_lost_track or (unequal & ~applied and not is_even):
            self._account.notice_once(peers, reporter, _AMBIGUOUS)
        if plan.changed_early and peers.size > 1:
            self._account.notice_once(peers, reporter, _CHANGED_EARLY)
        return needed | unequal

    def _unequal(self, mask: int) -> int:
        """Collective. Returns the reduced gradients whose checksums now differ between ranks."""
        own = mask & (self._book.reduced | self._book.kept)
        with self._gradients.stream():
            sums = gradient_checksums(self._gradients.read(own, self._book.kept))
        everyone = self._peers.gather((own, sums), "changed gradients").values()
        if all(each == (own, sums) for each in everyone):
            return 0
        found: dict[int, set[int]] = {}
        for their_mask, their_sums in everyone:
            for bit, checksum in zip(bits_of(their_mask), their_sums, strict=True):
                found.setdefault(bit, set()).add(checksum)
        return sum(bit for bit, checksums in found.items() if len(checksums) > 1)

    def _prepare(self, mask: int) -> None:
        """Scale these to this rank's share, plus what it takes over from ranks that have joined."""
        book, inheritance = self._book, self._inheritance
        self._account.rescale(book.made_own(mask, self._peers.size, keep=bool(inheritance)))
        if inheritance:
            self._gradients.scale(mask, self._own_weight)
            self._gradients.add_kept(mask & book.kept, inheritance)

    def _buckets_for(self, mask: int) -> dict[int, str]:
        """Reuse each existing bucket that lies wholly in `mask`, and make new ones for the rest."""
        usual = self._account.buckets.names if self._has_buckets else {}
        whole = {bucket: name for bucket, name in usual.items() if bucket & mask == bucket}
        left = mask & ~sum(whole)
        return whole | Buckets(left, self._gradients.describe(left)).names if left else whole

    def _send(self, bucket: int, name: str, wait: bool) -> None:
        account, first = self._account, bucket & -bucket  # A bucket lies on one device.
        account.sent |= bucket
        with self._gradients.stream(first):
            arrays = self._gradients.dense(bucket)
            account.watch_transfer(bucket, arrays)
            name = f"gradients of {account.key}, from {name}"
            self._transfers.append((first, self._averaging.start_in_place(arrays, name, wait)))

    def _wait(self) -> None:
        transfers, self._transfers = self._transfers, []
        for first, finish in transfers:
            with self._gradients.stream(first):
                finish()

    def _reduce_sparse(self) -> None:
        account, gradients = self._account, self._gradients
        name = f"sparse gradients of {account.key}"
        results: list[Gradient]
        with gradients.stream():
            if account.sparse_as_dense:
                copies = list(map(gradients.dense_copy, self._sparse))
                account.watch_transfer(sum(self._sparse), copies)
                results = [*self._averaging.of_dense(copies, copies, False, name)]
            else:
                rows = [gradients.rows(bit, dims) for bit, dims in self._sparse.items()]
                account.watch_transfer(sum(self._sparse), rows)
                results = [*self._averaging.of_sparse(rows, name)]
            for (bit, dims), result in zip(self._sparse.items(), results, strict=True):
                gradients.set_sparse(bit, dims, result)


def bits_of(mask: int) -> list[int]:
    return [1 << place for place in range(mask.bit_length()) if mask >> place & 1]
