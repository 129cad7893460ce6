"""The caller's side of a GPU operation: from its tensors to the engine, and back to its stream."""

from contextlib import suppress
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
from ringreduce.core.tensors.staging import Arithmetic, Staged, label_of
from ringreduce.core.terms import Terms
from ringreduce.gpu.flight import Launch
from ringreduce.gpu.forms import form_of
from ringreduce.gpu.nccl_thread import NcclThread
from ringreduce.gpu.work import Work, addresses


class GpuCall:
    def __init__(
        self, thread: NcclThread, group: Group, kind: Kind, tensors: Any, mode: int, argument: Any
    ) -> None:
        """Check and prepare the tensors. Any `argument` has been checked, and is a reduction's
        Arithmetic, a root's place in the set, or an alltoall's splits."""
        thread.flight.check()
        self._nccl_thread, self._group, self._mode = thread, group, mode
        self._staged: Staged | None = None
        self._foreign = False
        self._delivered: tuple[Any, cuda.Event] | None = None
        self._argument = argument.op if isinstance(argument, Arithmetic) else argument
        with cuda.on_device(thread.device):
            self._work = work = self._prepare(kind, tensors, argument)
            self._allocate(work)
            work.ready = cuda.record(work.stream)

    def _prepare(self, kind: Kind, tensors: Any, argument: Any) -> Work:
        stream = cuda.current_stream()
        if stream.is_capturing():
            raise ValueError("a collective cannot be captured in a CUDA graph. Call it outside.")
        grouped, in_place = bool(self._mode & GROUPED), bool(self._mode & IN_PLACE)
        arithmetic = argument if isinstance(argument, Arithmetic) else None
        root = argument if kind is Kind.BROADCAST else 0

        def work_on(arrays: list[cuda.GpuArray]) -> Work:
            layout = tuple([(array.dtype, array.shape, array.strides) for array in arrays])
            form = form_of(kind, layout, arithmetic, root, grouped, in_place)
            splits = argument if kind is Kind.ALLTOALL else []
            return Work(form, arrays, addresses(arrays), splits=splits, stream=stream)

        given = list(tensors) if grouped else [tensors]
        # The kernel does the built-in compression and the scaling. Any other is done here.
        by_hand = arithmetic if arithmetic and not is_cast(arithmetic.compression) else None
        if not by_hand and cuda.are_cupy_on(self._nccl_thread.device, given):
            work = work_on(given)
            overlaps = in_place and grouped and overlapping(work.sources, work.form.sizes)
            if work.form.contiguous and not overlaps:
                return work

        self._check_devices(given)
        self._foreign = not all(map(cuda.is_cupy, given))
        self._staged = Staged(tensors, grouped=grouped, in_place=in_place, arithmetic=by_hand)
        if by_hand:
            self._check_devices(self._staged.arrays, ", once compressed,")
            arithmetic = Arithmetic(by_hand.op)
        work = work_on(self._staged.arrays)
        work.originals = self._staged
        return work

    def _check_devices(self, tensors: list[Any], when: str = "") -> None:
        for index, tensor in enumerate(tensors):
            what = label_of(index, bool(self._mode & GROUPED)) + when
            if not is_on_gpu(tensor):
                raise ValueError(
                    f"{what} is in host memory, and others in this call are on the GPU. Make one "
                    "call for each."
                )
            if (device := cuda.device_of(tensor)) != self._nccl_thread.device:
                raise ValueError(
                    f"{what} is on GPU {device}, but this rank's collectives run on GPU "
                    f"{self._nccl_thread.device}, where its first did. Start one rank for each GPU."
                )

    def _allocate(self, work: Work) -> None:
        form, roster = work.form, self._group.roster
        if form.kind is Kind.REDUCESCATTER:
            check_has_rows(form.kind, [item.shape for item in form.items])
        if self._mode & IN_PLACE:
            work.results, work.targets = work.inputs, work.sources
        elif form.kind not in UNEVEN:
            for item, array in zip(form.items, work.inputs, strict=True):
                shape = item.shape
                if form.kind is Kind.REDUCESCATTER:
                    shape = (rows_of(roster.rank, roster.size, shape[0]), *shape[1:])
                dtype = array.dtype if item.result == item.source else item.result
                work.results.append(cuda.empty(shape, dtype))
            work.targets = addresses(work.results)

    def submit(self, name: str | None, terms: Terms) -> Any:
        """Return the result, or a Ticket if the mode is ASYNC."""
        work, group, thread = self._work, self._group, self._nccl_thread
        if self._staged:
            terms = terms.plus(self._staged.terms)
        form, terms, token = work.form, terms.plus(work.form.terms), thread.enter(work)
        try:
            ticket = group.engine.submit_on_gpu(
                form.kind, form.signature, self._mode, name, self._argument, terms, token
            )
        except ValueError:
            del thread.waiting[token]
            raise
        ticket.group = group
        if self._mode & ASYNC:
            ticket.deliver = self._deliver
            return ticket
        try:
            return self._deliver(group.finish(ticket))
        except RingReduceError:
            raise
        except BaseException:
            self._let_go(token, ticket)
            raise

    def _wait_for_launch(self, match: Ticket) -> Launch:
        work, thread = self._work, self._nccl_thread
        while not work.launched.acquire(timeout=SLICE_SECONDS):
            thread.flight.keep_deadline(thread.lane_of(self._group), match)
        work.launched.release()
        assert work.launch
        return work.launch

    def _deliver(self, match: Ticket) -> Any:
        work, flight, launch = self._work, self._nccl_thread.flight, self._wait_for_launch(match)
        with cuda.on_device(self._nccl_thread.device):
            # DLPack does not tell which stream another framework will use next.
            if self._foreign:
                flight.wait(launch.lane, match, lambda: cuda.has_fired(launch.done))
            stream = cuda.current_stream()
            flight.hand_over(launch, stream)
            if not self._staged:
                result = list(work.results) if self._mode & GROUPED else work.results[0]
            elif self._delivered:  # A second call must not write in place again.
                result, delivered = self._delivered
                stream.wait_event(delivered)
            else:
                self._delivered = self._staged.deliver(work.results), cuda.record(stream)
                result, delivered = self._delivered
                work.stream.wait_event(delivered)  # before it reuses the copies' memory
                if self._foreign:
                    delivered.synchronize()
        return (result, match.row_offsets[0]) if work.form.kind is Kind.ALLTOALL else result

    def _let_go(self, token: int, ticket: Ticket) -> None:
        """Give up an interrupted blocking call. It still takes place for the other ranks, but the
        program's later work on its tensors neither changes it nor is changed by it."""
        work, thread = self._work, self._nccl_thread
        with cuda.on_device(thread.device):
            with thread.taking:
                if unlaunched := token in thread.waiting:
                    originals = work.inputs
                    work.inputs = [array.copy() for array in originals]
                    work.sources = addresses(work.inputs)
                    if work.results is originals:
                        work.results, work.targets = work.inputs, work.sources
                    work.ready = cuda.record(work.stream)  # after the copies
            if unlaunched:
                if self._foreign:
                    work.ready.synchronize()
            elif ticket.gpu_number:
                with suppress(RingReduceError):
                    self._deliver(ticket)
