"""The caller's side of a GPU operation: from its tensors to the engine, and back to its stream."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from ringreduce._native import Ticket
from ringreduce.core.collectives.submit import ASYNC, GROUPED, IN_PLACE, check_has_rows
from ringreduce.core.errors import RingReduceError
from ringreduce.core.groups.calls import UNEVEN, Kind, rows_of
from ringreduce.core.groups.group import SLICE_SECONDS, Group
from ringreduce.core.tensors import cuda
from ringreduce.core.tensors.arrays import overlapping
from ringreduce.core.tensors.compression import is_cast
from ringreduce.core.tensors.devices import is_on_gpu
from ringreduce.core.tensors.staging import Arithmetic, Staged, label_of, listed
from ringreduce.core.terms import Terms
from ringreduce.gpu.dispatcher import Dispatcher
from ringreduce.gpu.flight import Launch
from ringreduce.gpu.forms import form_of
from ringreduce.gpu.work import Work, addresses

_LAYOUT = attrgetter("dtype", "shape", "strides")
_HOW = attrgetter("op", "compression", "prescale", "postscale")  # A tuple is quicker to hash.
# Looking up a member of an enum is slow, and this file runs in every call.
_BROADCAST, _REDUCESCATTER, _ALLTOALL = Kind.BROADCAST, Kind.REDUCESCATTER, Kind.ALLTOALL


class GpuCall:
    _staged: Staged | None = None
    _foreign = False  # Is there a tensor of which we know only what DLPack tells?
    _delivered: tuple[Any, cuda.Event] | None = None

    def __init__(
        self,
        dispatcher: Dispatcher,
        group: Group,
        kind: Kind,
        tensors: Any,
        mode: int,
        argument: Any,
    ) -> None:
        """Check and prepare the tensors. Any `argument` has been checked, and is a reduction's
        Arithmetic, a root's place in the set, or an alltoall's splits."""
        dispatcher.make_room()
        self._dispatcher, self._group, self._mode = dispatcher, group, mode
        self._argument = argument.op if isinstance(argument, Arithmetic) else argument
        with cuda.on_device(dispatcher.device):
            stream, given = (
                _stream_outside_captures(),
                list(tensors) if mode & GROUPED else [tensors],
            )
            work = self._as_they_are(kind, given, argument, stream) or self._copied(
                kind, tensors, argument, stream
            )
            if kind is _REDUCESCATTER:
                check_has_rows(kind, [item.shape for item in work.form.items])
            if kind is _ALLTOALL:
                work.splits = argument[: group.roster.size]
            elif not mode & IN_PLACE and kind not in UNEVEN:
                self._allocate(work)
            self._work, work.ready = work, cuda.record(stream)
            work.originals = tensors, self._staged

    def _as_they_are(
        self, kind: Kind, arrays: list[Any], argument: Any, stream: cuda.Stream
    ) -> Work | None:
        """Return None unless the kernel and NCCL can take these arrays with no help."""
        is_reduction = type(argument) is Arithmetic
        if is_reduction and not is_cast(argument.compression):
            return None
        if not cuda.are_cupy_on(self._dispatcher.device, arrays):
            return None
        how = _HOW(argument) if is_reduction else None
        root = argument if kind is _BROADCAST else 0
        form = form_of(
            kind, tuple(map(_LAYOUT, arrays)), how, root, self._mode & (GROUPED | IN_PLACE)
        )
        work = Work(form, arrays, stream)
        overlaps = (
            self._mode & IN_PLACE and len(arrays) > 1 and overlapping(work.sources, form.sizes)
        )
        return work if form.contiguous and not overlaps else None

    def _copied(self, kind: Kind, tensors: Any, argument: Any, stream: cuda.Stream) -> Work:
        grouped, in_place = bool(self._mode & GROUPED), bool(self._mode & IN_PLACE)
        given = listed(tensors, grouped)
        self._check_devices(given)
        self._foreign = not all(map(cuda.is_cupy, given))
        # The kernel does the built-in compression and the scaling. Any other is done here.
        is_by_hand = type(argument) is Arithmetic and not is_cast(argument.compression)
        by_hand = argument if is_by_hand else None
        self._staged = Staged(tensors, grouped=grouped, in_place=in_place, arithmetic=by_hand)
        if by_hand:
            self._check_devices(self._staged.arrays, ", once compressed,")
            argument = Arithmetic(by_hand.op)
        work = self._as_they_are(kind, self._staged.arrays, argument, stream)
        assert work
        return work

    def _check_devices(self, tensors: Sequence[Any], when: str = "") -> None:
        for index, tensor in enumerate(tensors):
            what = label_of(index, bool(self._mode & GROUPED)) + when
            if not is_on_gpu(tensor):
                raise ValueError(
                    f"{what} is in host memory, and others in this call are on the GPU. Make one "
                    "call for each."
                )
            if (device := cuda.device_of(tensor)) != self._dispatcher.device:
                raise ValueError(
                    f"{what} is on GPU {device}, but this rank's collectives run on GPU "
                    f"{self._dispatcher.device}, where its first did. Start one rank for each GPU."
                )

    def _allocate(self, work: Work) -> None:
        roster, work.results = self._group.roster, []
        for item, array in zip(work.form.items, work.inputs, strict=True):
            shape = item.shape
            if work.form.kind is _REDUCESCATTER:
                shape = (rows_of(roster.rank, roster.size, shape[0]), *shape[1:])
            dtype = array.dtype if item.result == item.source else item.result
            work.results.append(cuda.empty(shape, dtype))
        work.targets = addresses(work.results)

    def submit(self, name: str | None, terms: Terms) -> Any:
        """Return the result, or a Ticket if the mode is ASYNC."""
        token = next(self._dispatcher.tokens)
        if self._mode & ASYNC:
            ticket = self._announce(token, name, terms)
            ticket.deliver = self._deliver
            return ticket
        try:
            return self._run(token, name, terms)
        except RingReduceError:
            raise
        except BaseException:
            self._dispatcher.sequencer.claim(0)
            self._let_go(token)
            raise

    def _announce(self, token: int, name: str | None, terms: Terms) -> Ticket:
        form, waiting = self._work.form, self._dispatcher.waiting
        if self._staged:
            terms = terms.plus(self._staged.terms)
        terms, waiting[token] = terms.plus(form.terms), self._work
        try:
            ticket = self._group.engine.submit_on_gpu(
                form.kind, form.signature, self._mode, name, self._argument, terms, token
            )
        except ValueError:
            del waiting[token]
            raise
        ticket.group = self._group
        return ticket

    def _run(self, token: int, name: str | None, terms: Terms) -> Any:
        work, group, dispatcher = self._work, self._group, self._dispatcher
        # The host will wait for such a result. On the side stream, a failure can still be raised.
        if self._foreign:
            return self._deliver(group.finish(self._announce(token, name, terms)))
        dispatcher.sequencer.claim(token)
        match = group.finish(self._announce(token, name, terms))
        with cuda.on_device(dispatcher.device):
            dispatcher.launch_here(group, match, work, token)
        if work.launch and work.launch.stream is work.stream and not self._staged:
            return self._returned(work.results, match)
        return self._deliver(match)

    def _wait_for_launch(self, match: Ticket) -> Launch:
        work, dispatcher = self._work, self._dispatcher
        while work.launch is None:
            dispatcher.sequencer.claim(0)  # A claim could hold up the NCCL thread.
            launched = threading.Lock()
            launched.acquire()
            work.launched = launched
            if work.launch is None and not launched.acquire(timeout=SLICE_SECONDS):
                dispatcher.flight.keep_deadline(dispatcher.flight.lane_of(self._group), match)
        return work.launch

    def _deliver(self, match: Ticket) -> Any:
        work, flight = self._work, self._dispatcher.flight
        with cuda.on_device(self._dispatcher.device):
            stream, launch = _stream_outside_captures(), self._wait_for_launch(match)
            # DLPack does not tell which stream another framework will use next.
            if self._foreign:
                flight.wait(launch.lane, match, lambda: cuda.has_fired(launch.done))
            flight.hand_over(launch, stream)
            if stream is work.stream and not work.held_bytes:
                launch.held.discard(work)
            is_aside = work.form.kind in UNEVEN and launch.stream is not work.stream
            if self._delivered:  # A second call must not write in place again.
                stream.wait_event(self._delivered[1])
            elif self._staged or is_aside:
                self._copy_results(stream, launch.stream if is_aside else None)
        return self._returned(self._delivered[0] if self._delivered else work.results, match)

    def _copy_results(self, stream: cuda.Stream, side_stream: cuda.Stream | None) -> None:
        """Rows that were gathered on the side stream lie in memory that only it may reuse."""
        work, staged = self._work, self._staged
        results = gathered = work.results
        if side_stream:
            results = [array.copy() for array in gathered]
        if staged:
            results = list(listed(staged.deliver(results), bool(self._mode & GROUPED)))
        copied = cuda.record(stream)
        # Each of these streams has allocated memory that the copies read.
        work.stream.wait_event(copied)
        if side_stream:
            side_stream.wait_event(copied)
        self._delivered, work.results = (results, copied), []
        if self._foreign:
            copied.synchronize()

    def _returned(self, results: list[Any], match: Ticket) -> Any:
        result = list(results) if self._mode & GROUPED else results[0]
        return (result, match.row_offsets[0]) if self._work.form.kind is _ALLTOALL else result

    def _let_go(self, token: int) -> None:
        """Give up an interrupted blocking call. It still takes place for the other ranks, but the
        program's later work on its tensors neither changes it nor is changed by it."""
        work, dispatcher = self._work, self._dispatcher
        with cuda.on_device(dispatcher.device):
            with dispatcher.taking:
                if unlaunched := token in dispatcher.waiting:
                    originals = work.inputs
                    work.inputs = [array.copy() for array in originals]
                    work.sources = addresses(work.inputs)
                    if work.results is originals:
                        work.results, work.targets = work.inputs, work.sources
                    work.ready = cuda.record(work.stream)  # after the copies
            if unlaunched:
                if self._foreign:
                    work.ready.synchronize()
            elif work.match:
                with suppress(RingReduceError):
                    self._deliver(work.match)


def _stream_outside_captures() -> cuda.Stream:
    stream = cuda.current_stream()
    if stream.is_capturing():
        raise ValueError(
            "a collective cannot be captured in a CUDA graph. Call it, and any synchronize, before "
            "or after the capture."
        )
    return stream
