"""The methods that torch.distributed calls, under the names of all PyTorch versions from 2.8."""

from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed
from torch import Tensor
from torch.distributed import ReduceOp

from ringreduce.core.collectives.pairs import place_of_peer
from ringreduce.core.collectives.submit import ASYNC
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.job.job import Job
from ringreduce.torch import bridge
from ringreduce.torch.backend import NAME, futures, plans
from ringreduce.torch.backend.launches import launch, launch_for_two
from ringreduce.torch.backend.work import Backlog, TorchWork

_SUM, _NO_TIME = ReduceOp(ReduceOp.SUM), timedelta()
_Tensors = list[Tensor]
_Base: Any = torch.distributed.ProcessGroup  # Its methods' many overloads all arrive as one here.


class ProcessGroup(_Base):  # type: ignore[misc]
    def __init__(self, store: Any, job: Job, group: Group) -> None:
        super().__init__(group.roster.rank, group.roster.size)
        self._store, self._job, self._group = store, job, group
        self._name = self._description = ""
        self._backlog, self._calls_in_callbacks = Backlog(group.set_id), Counter[int]()

    def _run(
        self, kind: Kind, opts: Any, plan_of: Callable[..., plans.Plan], *given: Any
    ) -> TorchWork:
        name = None
        if (origin := futures.origin_of_callback()) is not None:
            self._calls_in_callbacks[origin] += 1  # That thread's calls pair up among themselves.
            name = f"call {self._calls_in_callbacks[origin]} from a callback of group {origin}"
        with self._group.refusing(kind, name):
            plan = plan_of(self._group.roster, *given)
        timeout, waits = getattr(opts, "timeout", _NO_TIME), not getattr(opts, "asyncOp", True)
        if waits and timeout <= _NO_TIME:
            launch(self._group, plan, name, 0)
            return TorchWork(self._backlog, plan.inputs, plan.outputs, None)
        ticket = launch(self._group, plan, name, ASYNC)
        work = TorchWork(self._backlog, plan.inputs, plan.outputs, ticket)
        if ticket.deliver and not any(map(bridge.is_cuda, plan.inputs)):
            self._backlog.works.append(work)
        if timeout > _NO_TIME:
            work.limit(timeout)
        return work

    def allreduce(self, tensors: _Tensors | Tensor, opts: Any = None, op: Any = None) -> TorchWork:
        return self._run(Kind.ALLREDUCE, opts, plans.allreduce, _listed(tensors), _op(op or opts))

    def reduce(self, tensors: _Tensors | Tensor, opts: Any, op: Any = None) -> TorchWork:
        given = *_listed(tensors), _op(op or opts), _root(opts)
        return self._run(Kind.ALLREDUCE, opts, plans.reduce, *given)

    def broadcast(self, tensors: _Tensors | Tensor, opts: Any = None, root: int = 0) -> TorchWork:
        given = _listed(tensors), _root(opts or root)
        return self._run(Kind.BROADCAST, opts, plans.broadcast, *given)

    def allgather(self, outputs: Any, inputs: _Tensors | Tensor, opts: Any = None) -> TorchWork:
        lists = [outputs] if isinstance(inputs, Tensor) else outputs
        return self._run(Kind.ALLGATHER, opts, plans.allgather_lists, lists, _listed(inputs))

    def allgather_coalesced(
        self, by_rank: list[_Tensors], inputs: _Tensors, opts: Any = None
    ) -> TorchWork:
        return self.allgather(list(map(list, zip(*by_rank, strict=True))), inputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> TorchWork:
        return self._run(Kind.ALLGATHER, opts, plans.allgather, [output], [tensor])

    def all_gather_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> TorchWork:
        return self._run(Kind.ALLGATHER, opts, plans.allgather, outputs, inputs)

    def reduce_scatter(self, outputs: _Tensors | Tensor, lists: Any, opts: Any = None) -> TorchWork:
        given = (outputs, lists) if isinstance(outputs, Tensor) else (*outputs, *lists)
        return self._run(Kind.REDUCESCATTER, opts, plans.reduce_scatter_list, *given, _op(opts))

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> TorchWork:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> TorchWork:
        return self._run(Kind.REDUCESCATTER, opts, plans.reduce_scatter, outputs, inputs, _op(opts))

    def gather(self, lists: Any, inputs: _Tensors | Tensor, opts: Any) -> TorchWork:
        outputs = lists if isinstance(inputs, Tensor) or not lists else lists[0]
        return self._run(Kind.ALLTOALL, opts, plans.gather, outputs, *_listed(inputs), _root(opts))

    def scatter(self, outputs: _Tensors | Tensor, lists: Any, opts: Any) -> TorchWork:
        parts = lists if isinstance(outputs, Tensor) or not lists else lists[0]
        return self._run(Kind.ALLTOALL, opts, plans.scatter, *_listed(outputs), parts, _root(opts))

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any = None) -> TorchWork:
        return self._run(Kind.ALLTOALL, opts, plans.alltoall_lists, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        expected: list[int],
        given: list[int],
        opts: Any = None,
    ) -> TorchWork:
        return self._run(Kind.ALLTOALL, opts, plans.alltoall, output, tensor, expected, given)

    def barrier(self, opts: Any = None) -> TorchWork:
        work = self._run(Kind.BARRIER, opts, lambda _: plans.Plan(Kind.BARRIER, [], []))
        self._group.gpu.wait_for_matched(self._group)
        return work

    def send(self, tensors: _Tensors, peer: int, tag: int) -> TorchWork:
        return self._with_one_rank(Kind.SEND, tensors, peer, tag)

    def recv(self, tensors: _Tensors, peer: int, tag: int) -> TorchWork:
        return self._with_one_rank(Kind.RECV, tensors, peer, tag)

    def recv_anysource(self, tensors: _Tensors, tag: int) -> TorchWork:
        return self._with_one_rank(Kind.RECV, tensors, None, tag)

    def _with_one_rank(
        self, kind: Kind, tensors: _Tensors, peer: int | None, tag: int
    ) -> TorchWork:
        group, (tensor,) = self._group, tensors
        place = place_of_peer(group, None if peer is None else group.roster.job_ranks[peer])
        return TorchWork(
            self._backlog, tensors, tensors, launch_for_two(group, kind, tensor, place, tag)
        )

    allreduce_coalesced, alltoall_base = allreduce, all_to_all_single
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def shutdown(self) -> None:
        self._job.close_private(self._group)
        self._backlog.deliver_ended()
        self._backlog.turns.close()

    def abort(self) -> None:
        self._group.abandon("the process group was aborted")
        self.shutdown()

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _listed(tensors: _Tensors | Tensor) -> _Tensors:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _op(given: Any) -> ReduceOp:
    """A program that calls the group's own methods may pass options, an op or nothing."""
    op = getattr(given, "reduceOp", given)
    return _SUM if op is None else op if type(op) is ReduceOp else ReduceOp(op)


def _root(given: Any) -> int:
    return int(getattr(given, "rootRank", given))
