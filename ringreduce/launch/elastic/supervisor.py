"""Follows an elastic job. It tells a lost worker from a program that has failed."""

import contextlib
import functools
import math
import queue
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ringreduce.core.process.invitation import WORKER_VARIABLE
from ringreduce.launch.cluster.cluster import Cluster, offered_hosts
from ringreduce.launch.elastic.calls import WorkerCalls
from ringreduce.launch.elastic.coordinator import Coordinator, Phase, Worker
from ringreduce.launch.elastic.discovery import Discovery
from ringreduce.launch.elastic.sites import Sites
from ringreduce.launch.elastic.slots import Slot, SlotPlanner
from ringreduce.launch.elastic.spawner import WorkerSpawner
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.plan import LaunchPlan, prepare
from ringreduce.launch.rank.protocol import SECONDS_BETWEEN_SIGNS_OF_LIFE
from ringreduce.launch.request.hosts import Host, place
from ringreduce.launch.request.options import LaunchOptions
from ringreduce.launch.spawn.direct import keepers_command
from ringreduce.launch.supervise.output import Output
from ringreduce.launch.supervise.ranks import Rank, Stage, how_it_ended
from ringreduce.launch.supervise.supervisor import Outcome, Supervisor

_SECONDS_TO_OBEY = 2
_STATUSES_OF_SIGNALS = range(129, 129 + 64)  # A shell gives these for a command that was killed.


class ElasticSupervisor(Supervisor):
    """A keeper's number, which tags its output, is that of its worker."""

    def __init__(
        self,
        options: LaunchOptions,
        command: Sequence[str],
        environ: Mapping[str, str],
        on_report: Callable[[int, bytes], bytes] | None = None,
        output: Output | None = None,
        worker_input: bytes = b"",
    ) -> None:
        assert options.elastic
        self._prepared = prepared = prepare(options, command, environ)
        self._elastic, self._input = options.elastic, worker_input
        self._workers_spawner = spawner = WorkerSpawner(prepared.env)
        plan = LaunchPlan(spawner, Cluster([]), prepared.settings, prepared.start_timeout)
        super().__init__(plan, options, on_report, output or Output(options, options.ranks or 1))
        spawner.feeds_input = False
        self._notices: queue.SimpleQueue[str] = queue.SimpleQueue()  # Other threads add to these.
        self._sites = Sites(prepared, self._output.say)
        self._slots = SlotPlanner(self._elastic.most, self._elastic.cooldown)
        self.coordinator = Coordinator(
            self._elastic, prepared.settings, self._output.say, self._sites.address_of, self._evict
        )
        self._calls = WorkerCalls(self.coordinator)
        self._workers: dict[int, tuple[Worker, Slot]] = {}  # These still have a process.
        self._cut_off_at: dict[int, float] = {}
        self._discovery: Discovery | None = None
        self._fixed_hosts = self._listed_once()
        self._has_said_why_it_waits = False

    def _listed_once(self) -> Sequence[Host]:
        options = self._prepared.options
        if self._elastic.discovery_script:
            if options.hosts:
                raise ValueError("give either hosts or a --host-discovery-script, not both")
            return []
        ranks = self._elastic.most or options.ranks or (options.hosts and self._elastic.least)
        hosts = offered_hosts(replace(options, ranks=ranks or None), self._prepared.env)
        place(options.ranks or self._elastic.least, hosts)  # This raises if there are too few.
        return hosts

    def _start(self) -> None:
        self._spawner.callback(self._calls.close)
        if script := self._elastic.discovery_script:
            how = self._elastic.slots_per_host, self._prepared.env, self._prepared.start_timeout
            self._discovery = self._spawner.enter_context(
                Discovery(script, *how, self._notices.put)
            )

    def _is_over(self) -> bool:
        return self._outcome is not None and self._spawner.has_ended()

    def _alarms(self) -> list[int]:
        return self._calls.descriptors()

    def _keep_deadlines(self, elapsed: float) -> None:
        self._calls.take_messages(self._workers_spawner.lines)
        for number, status in self._workers_spawner.take_ended().items():
            self._forget(number, status)
        for number in [each for each, when in self._cut_off_at.items() if when <= self._clock]:
            del self._cut_off_at[number]
            self._workers_spawner.cut_off(number)
        with contextlib.suppress(queue.Empty):
            self._output.say(self._notices.get_nowait())
        super()._keep_deadlines(elapsed)

    def _watch(self, elapsed: float) -> None:
        if self._failures:
            if self._clock >= self._stop_at:
                self._stop(self._blame())
            return
        self._drop_silent_workers(elapsed)
        try:
            self.coordinator.advance(self._clock, expects_more=not self._follow_hosts())
        except LaunchError as error:
            self._stop(Outcome(1, str(error)))
        last = [self._ranks[each.number] for each in self.coordinator.members] or self._ranks
        if self.coordinator.is_over and all(each.has_ended for each in last) and not self._outcome:
            self._stop(self._final_outcome(last))

    def _final_outcome(self, last: list[Rank]) -> Outcome:
        """Once training has finished only rank 0 matters, which is the one that saves the model."""
        needed = last[:1] if self.coordinator.has_finished else last
        if all(each.has_ended_well for each in needed):
            return Outcome(0)
        if not self.coordinator.is_training:
            first = next(each for each in needed if not each.has_ended_well)
            return Outcome(
                1, f"{first} was lost outside elastic.run, where none can take its place."
            )
        lost = "; ".join(f"{each} {each.why_gone}" for each in self.coordinator.members[:8])
        return Outcome(1, f"every worker that had the state has been lost: {lost}.")

    def _follow_hosts(self) -> bool:
        """Start workers in the free slots. Return False while the first ones have yet to start."""
        listed = self._discovery.hosts if self._discovery else self._fixed_hosts
        hosts = self._sites.usable(listed, self._clock)
        self._slots.follow(hosts)
        if not self._ranks and not self._can_begin(hosts):
            return False
        alive = [pair for pair in self._workers.values() if pair[0].phase is not Phase.GONE]
        for worker, slot in alive:
            worker.must_leave = not self._slots.is_listed(slot)
        if self.coordinator.wants_workers:
            staying = [slot for worker, slot in alive if not worker.must_leave]
            in_use = {slot for _, slot in self._workers.values()}
            self._fill(self._slots.to_fill(staying, in_use, self._clock))
        return True

    def _can_begin(self, hosts: list[Host]) -> bool:
        wanted = self._prepared.options.ranks or self._elastic.least or 1
        slots, timeout = sum(host.slots for host in hosts), self._elastic.timeout
        if self._sites.is_checking or slots >= wanted:
            return not self._sites.is_checking
        shortage = f"the hosts have {slots} of the {wanted} slots that the job needs to start"
        if not self._discovery and slots >= (self._elastic.least or 1):
            return True
        if not self._discovery or self._clock >= timeout:
            waited = f", and no more came within the --elastic-timeout of {timeout:g} s"
            raise LaunchError(f"{shortage}{waited * bool(self._discovery)}.")
        if not self._has_said_why_it_waits:
            self._has_said_why_it_waits = True
            self._output.say(f"{shortage}; waiting up to {timeout:g} s for more")
        return False

    def _fill(self, slots: list[Slot]) -> None:
        first = len(self._ranks)
        for number, slot in enumerate(slots, first):
            worker = Worker(number, slot.host, functools.partial(self._calls.tell, number))
            self._ranks.append(Rank(number, title="worker"))
            self._workers[number] = worker, slot
            self.coordinator.add(worker)
        for number, slot in enumerate(slots, first):
            rank, hosts = self.coordinator.place_for(self._workers[number][0])
            cluster = self._sites.cluster_with(slot.host)
            numbers = [number, 1, rank, len(hosts), slot.place, hosts.count(slot.host)]
            address = self._sites.launchers_address if cluster.remote else "127.0.0.1"
            variables = {
                **self._prepared.briefing(cluster),
                **self._workers_spawner.lines.variables_for(address),
                WORKER_VARIABLE: f"{number} {slot.place}",
                "HOROVOD_ELASTIC": "1",
                "HOROVOD_HOSTNAME": slot.host,
            }
            command = keepers_command(cluster, slot.host, numbers)
            self._workers_spawner.add(number, command, variables, self._input)

    def _drop_silent_workers(self, elapsed: float) -> None:
        limits = self._elastic.silence, self._plan.settings.timeout
        limit = min(filter(None, limits), default=math.inf) + 2 * SECONDS_BETWEEN_SIGNS_OF_LIFE
        for number, (worker, _) in self._workers.items():
            rank = self._ranks[number]
            rank.silent_seconds += elapsed
            rank.frozen_seconds += elapsed
            if rank.has_ended or number in self._cut_off_at:
                continue
            if rank.frozen_seconds >= (
                limit if rank.host else self._plan.start_timeout or math.inf
            ):
                is_silent = rank.silent_seconds >= limit or not rank.host
                why = "has not been heard from" if is_silent else "has been stopped"
                self._lose(rank, f"{why} for {rank.frozen_seconds:.0f} s")
            elif worker.phase is Phase.GONE and not worker.why_gone:
                # Its keeper would have reported by now, unless a wrapper script runs on.
                if self._clock - worker.gone_since >= _SECONDS_TO_OBEY:
                    self._lose(rank, "has died")
            elif worker.must_leave and worker.phase is Phase.STARTING:
                self._lose(rank, "was not needed, since its slot is no longer listed")

    def _note_status(self, rank: Rank, status: int) -> None:
        """A status that the program has reported is its own doing, unless it never got to train."""
        worker = self._workers[rank.number][0]
        if worker.has_state and rank.number not in self._cut_off_at:
            super()._note_status(rank, status)

    def _take_end(self, rank: Rank, status: int, was_stopped: bool) -> None:
        worker = self._workers[rank.number][0]
        if self._outcome:
            super()._take_end(rank, status, was_stopped)
        elif status > 0 and status not in _STATUSES_OF_SIGNALS and rank.stage is not Stage.JOINED:
            self._note_status(rank, status)
        if self._outcome or rank.failure:
            return
        if status or was_stopped or rank.stage is Stage.JOINED:
            rank.has_ended_well = False
            self._lose(rank, how_it_ended(status))
        else:
            self.coordinator.remove(worker, "has exited", has_left_in_order=True)
            self._slots.lose(self._workers[rank.number][1], self._clock)

    def _lose(self, rank: Rank, why: str) -> None:
        worker, coordinator = self._workers[rank.number][0], self.coordinator
        # The line for the next job names those that it has lost, but there may be no next job.
        if not worker.why_gone and not coordinator.will_report(worker):
            self._output.say(f"{worker} {why}")
        coordinator.remove(worker, why)
        self._evict(worker)

    def _evict(self, worker: Worker) -> None:
        if worker.number in self._workers and worker.number not in self._cut_off_at:
            self._ranks[worker.number].has_ended = True
            self._slots.lose(self._workers[worker.number][1], self._clock)
            self._calls.hang_up(worker.number)
            self._workers_spawner.end(worker.number)
            self._cut_off_at[worker.number] = self._clock + _SECONDS_TO_OBEY

    def _forget(self, number: int, status: int) -> None:
        rank = self._ranks[number]
        if not rank.has_ended and not self._outcome:
            self._lose(rank, f"was cut off, since its connection {how_it_ended(status)}")
        rank.has_ended, rank.stderr_tail = True, rank.stderr_tail * bool(rank.failure)
        self._calls.hang_up(number)
        self._cut_off_at.pop(number, None)
        del self._workers[number]

    def _conclude(self) -> Outcome:
        assert self._outcome
        return self._outcome
